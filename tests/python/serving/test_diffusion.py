"""Served diffusion pipelines, against diffusers."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import av
import diffusers
import numpy
import openai
import pytest
import torch
import transformers
from PIL import Image

import rollmesh
import tiny
from rollmesh.serving.diffusion.media import write_mp4, write_png
from rollmesh.serving.diffusion.repository import DiffusersRepository
from servers import serving, until

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def make_stable():
    torch.manual_seed(0)
    tokenizer = tiny.make_tokenizer()
    tokenizer.model_max_length = 24
    blocks = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    text = transformers.CLIPTextConfig(
        vocab_size=tiny.VOCABULARY, bos_token_id=1, eos_token_id=2, pad_token_id=0, **SIZES
    )
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            **blocks,
        ).eval(),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        tokenizer=tokenizer,
        unet=diffusers.UNet2DConditionModel(
            sample_size=16,
            cross_attention_dim=16,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            **blocks,
        ).eval(),
        # This scheduler samples noise at every step.
        scheduler=diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def make_wan(has_image):
    torch.manual_seed(0)
    parts = {
        "tokenizer": tiny.make_tokenizer(),
        "text_encoder": transformers.UMT5EncoderModel(
            transformers.UMT5Config(
                vocab_size=tiny.VOCABULARY, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2
            )
        ).eval(),
        "vae": diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1] * 4, num_res_blocks=1).eval(),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        "transformer": diffusers.WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=12,
            text_dim=16,
            ffn_dim=32,
            num_layers=2,
            rope_max_seq_len=32,
            **{"in_channels": 36, "image_dim": 16, "added_kv_proj_dim": 24} if has_image else {},
        ).eval(),
    }
    if not has_image:
        return diffusers.WanPipeline(**parts)
    return diffusers.WanImageToVideoPipeline(
        image_encoder=transformers.CLIPVisionModel(
            transformers.CLIPVisionConfig(image_size=16, patch_size=4, **SIZES)
        ).eval(),
        image_processor=transformers.CLIPImageProcessor(crop_size=16, size=16),
        **parts,
    )


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def read_png(text):
    return numpy.array(Image.open(io.BytesIO(base64.b64decode(text))), int)


def read_mp4(data):
    with av.open(io.BytesIO(data)) as file:
        return numpy.array(
            [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)], int
        )


@pytest.fixture(scope="module")
def stable(tmp_path_factory):
    pipeline, folder = make_stable(), tmp_path_factory.mktemp("stable")
    pipeline.save_pretrained(folder)
    with serving(
        folder, "--stages=encoder=1:batch=4,denoiser=1:batch=3", "--max-pixels=4096"
    ) as server:
        yield server, pipeline


def test_stable_diffusion_matches_diffusers_among_concurrent_requests(stable):
    server, pipeline = stable
    asks = [
        ("a fox", "", 32, 32, 6, 7.5),
        ("a dog", "blur", 32, 32, 9, 3),
        ("a cat", "", 48, 24, 4, 7.5),
        ("owls", "", 32, 32, 5, 1),
    ]

    def generate(ask):
        prompt, negative, width, height, steps, guidance = ask
        extra = {
            "seed": 11,
            "steps": steps,
            "negative_prompt": negative,
            "guidance_scale": guidance,
        }
        return server.client.images.generate(
            prompt=prompt, n=2, size=f"{width}x{height}", extra_body=extra
        ).data

    with ThreadPoolExecutor(len(asks)) as pool:
        results = pool.map(generate, asks)
    for (prompt, negative, width, height, steps, guidance), images in zip(
        asks, results, strict=True
    ):
        for index, image in enumerate(images):
            expected = pipeline(
                prompt,
                height,
                width,
                steps,
                guidance_scale=guidance,
                negative_prompt=negative,
                generator=seeded(11 + index),
            ).images[0]
            difference = abs(read_png(image.b64_json) - numpy.array(expected))
            assert difference.max() <= 1
            assert difference.mean() < 0.01
    assert abs(read_png(images[0].b64_json) - read_png(images[1].b64_json)).mean() > 5


def test_a_task_shows_progress_and_can_be_cancelled_or_replayed(stable):
    server, _ = stable
    ask = {"prompt": "a fox " * 9, "seed": 1, "steps": 200}
    expected = server.result(task := server.submit(**ask))
    assert expected.headers["content-type"] == "image/png"
    assert server.task(task)["progress"] == {"step": 200, "steps": 200}
    assert server.task(task)["result"]["revised_prompt"] == ask["prompt"][:22]

    task = server.submit(**ask | {"steps": 500, "size": "64x64"})
    until(lambda: server.task(task)["progress"])
    assert server.cancel(task)["status"] == "cancelled"
    until(lambda: server.metric("running_requests") == 0, seconds=2)

    task = server.submit(**ask)
    until(lambda: server.task(task)["progress"])
    server.kill_workers()
    assert server.result(task).content == expected.content
    assert server.metric("replays_total") > 0


@pytest.mark.parametrize(
    ("size", "words"),
    [("30x32", "multiples of 8"), ("128x128", "--max-pixels"), ("big", "WIDTHxHEIGHT")],
)
def test_a_size_that_cannot_be_made_is_refused(stable, size, words):
    with pytest.raises(openai.BadRequestError, match=words):
        stable[0].client.images.generate(prompt="a", size=size)


@pytest.mark.parametrize("has_image", [False, True])
def test_wan_matches_diffusers(tmp_path, has_image):
    pipeline = make_wan(has_image)
    pipeline.save_pretrained(tmp_path)
    image = Image.fromarray(numpy.random.default_rng(0).integers(0, 255, (40, 50, 3), numpy.uint8))
    ask = {"prompt": "a fox", "negative_prompt": "blur", "num_frames": 9, "num_inference_steps": 4}
    given = {"image": base64.b64encode(write_png(image)).decode()} if has_image else {}
    with serving(tmp_path) as server:
        response = server.result(server.submit(size="48x32", seed=3, **ask, **given))
        refusal = server.http.post("/v1/tasks", json=ask | {"image": "http://127.0.0.1/a.png"})
    assert refusal.json()["error"]["param"] == "image"
    frames = pipeline(
        width=48, height=32, generator=seeded(3), **ask, **{"image": image} if has_image else {}
    ).frames[0]
    assert response.headers["content-type"] == "video/mp4"
    assert read_mp4(response.content).shape == (9, 32, 48, 3)
    assert response.content == write_mp4(frames, 16)


def test_a_component_that_names_kernels_on_the_hub_is_refused(tmp_path):
    make_stable().save_pretrained(tmp_path)
    path = tmp_path / "text_encoder/config.json"

    def load(kernel):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"attn_implementation": kernel}))
        repository = DiffusersRepository(str(tmp_path))
        return repository.load({"text_encoder"}, torch.device("cpu"), torch.float32)

    assert load("sdpa").text_encoder is not None
    with pytest.raises(rollmesh.InputError, match=r"text_encoder/config\.json names the kernel"):
        load("someone/kernel")
