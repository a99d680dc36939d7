"""Times a split Stable Diffusion server beside diffusers in one process, and prints a table.

The weights are random, which does not change the time.
"""

import argparse
import io
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import diffusers
import httpx
import torch
import transformers

import workload
from server_process import started

SIZE, STEPS, CLIENTS = 128, 20, 4


def make_pipeline() -> diffusers.StableDiffusionPipeline:
    """Builds a random Stable Diffusion 1.5, with the UNet at 1/5 width and the rest at 1/4."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.MODEL, model_max_length=77)
    text = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=192,
        intermediate_size=768,
        num_attention_heads=3,
        bos_token_id=1,
        eos_token_id=2,
    )
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=(32, 64, 128, 128),
            layers_per_block=2,
        ).eval(),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        tokenizer=tokenizer,
        unet=diffusers.UNet2DConditionModel(
            SIZE // 8, block_out_channels=(64, 128, 256, 256), cross_attention_dim=192
        ).eval(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args().rounds
    pipeline = make_pipeline()
    pipeline.set_progress_bar_config(disable=True)

    def alone(seed: int) -> None:
        image = pipeline(
            "a fox", num_inference_steps=STEPS, generator=torch.Generator().manual_seed(seed)
        ).images[0]
        image.save(io.BytesIO(), "PNG", compress_level=1)

    def served(seed: int) -> None:
        client.post(
            "/v1/images/generations", json={"prompt": "a fox", "steps": STEPS, "seed": seed}
        ).raise_for_status()

    def busy_seconds() -> tuple[float, float]:
        found = re.search(
            r'busy_seconds_total\{stage="denoiser"\} (\S+)', client.get("/metrics").text
        )
        return float(found[1]), time.perf_counter()

    with tempfile.TemporaryDirectory() as folder:
        pipeline.save_pretrained(folder)
        with (
            started(
                sys.executable, "-m", "rollmesh", "serve", folder, "--device=cpu", "--dtype=float32"
            ) as url,
            httpx.Client(base_url=url, timeout=600) as client,
        ):
            times: dict[object, list[float]] = {alone: [], served: []}
            for seed in range(1 + rounds):
                for run, own in times.items():
                    start = time.perf_counter()
                    run(seed)
                    own.append(time.perf_counter() - start)
            with ThreadPoolExecutor(CLIENTS) as pool:
                answers = pool.map(served, range(rounds + CLIENTS))
                # Measure from the first response to the last one at which all clients are still
                # busy.
                first, *_, last = [
                    busy_seconds() for _ in zip(range(rounds), answers, strict=False)
                ]
    whole, split = (statistics.median(own[1:]) for own in times.values())
    print("| diffusers, s | Three stages over HTTP, s | Cost | Denoiser busy |\n|---|---|---|---|")
    print(
        f"| {whole:.2f} | {split:.2f} | {split / whole - 1:+.1%} | "
        f"{(last[0] - first[0]) / (last[1] - first[1]):.1%} |"
    )


if __name__ == "__main__":
    main()
