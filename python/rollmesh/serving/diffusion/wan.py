"""Builds the text-to-video and image-to-video pipelines of Wan 2.1."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from rollmesh.serving.diffusion import base, media
from rollmesh.serving.diffusion.protocol import ImageToVideoRequest, VideoRequest
from rollmesh.serving.diffusion.repository import DiffusersRepository
from rollmesh.serving.errors import ApiError, parse_body
from rollmesh.stages.pipeline import Pipeline, Request

_PROMPT_TOKENS = 512
_DEFAULT_SIZE = (832, 480)


class _Encoder(base.Encoder):
    components: ClassVar = {"tokenizer", "text_encoder"}

    def encode(self, prompts: list[str], negatives: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        cond, uncond = self.pipeline.encode_prompt(
            prompts, negatives, max_sequence_length=_PROMPT_TOKENS, device=self.device
        )
        return cond, uncond


class _ImageEncoder(_Encoder):
    components: ClassVar = _Encoder.components | {"image_processor", "image_encoder", "vae"}

    def extra_outputs(self, request: Request) -> dict[str, Any]:
        inputs, pipeline = request.inputs, self.pipeline
        image = media.read_image(inputs["image"])
        sizes = {"height": inputs["height"], "width": inputs["width"]}
        pixels = pipeline.video_processor.preprocess(image, **sizes).to(self.device, torch.float32)
        _, condition = pipeline.prepare_latents(
            pixels,
            1,
            inputs["shape"][1],
            **sizes,
            num_frames=inputs["frames"],
            dtype=torch.float32,
            device=self.device,
        )
        image_outputs = (
            {"image_embeds": pipeline.encode_image(image, self.device).to(self.dtype)}
            if pipeline.image_encoder
            else {}
        )
        return {"condition": condition, **image_outputs}


class _Denoiser(base.Denoiser):
    components: ClassVar = {"transformer", "scheduler"}

    def sample_noise(
        self, shape: list[int], scheduler: Any, generator: torch.Generator
    ) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(self.device)

    def predict(self, requests: Sequence[Request]) -> tuple[torch.Tensor, torch.Tensor | None]:
        given = requests[0].inputs
        latents = torch.cat([request.state.latents for request in requests])
        if "condition" in given:
            latents = torch.cat([latents, base.stack(requests, "condition")], dim=1)

        # The two guidance passes run one after the other and not as one batch, because a video's
        # activations are large.
        def predict_with(embedding: str) -> torch.Tensor:
            noise: torch.Tensor = self.pipeline.transformer(
                hidden_states=latents.to(self.dtype),
                timestep=torch.stack([request.state.timestep for request in requests]),
                encoder_hidden_states=base.stack(requests, embedding),
                encoder_hidden_states_image=base.stack(requests, "image_embeds")
                if "image_embeds" in given
                else None,
                return_dict=False,
            )[0]
            return noise

        return predict_with("cond"), predict_with("uncond") if base.is_guided(requests[0]) else None


class _Decoder(base.DiffusionStage):
    components: ClassVar = {"vae"}

    def step(self, requests: Sequence[Request]) -> None:
        vae = self.pipeline.vae
        mean, deviation = (
            torch.tensor(values, device=self.device).view(1, -1, 1, 1, 1)
            for values in (vae.config.latents_mean, vae.config.latents_std)
        )
        for request in requests:
            # Dividing by the reciprocal, instead of multiplying, rounds exactly as diffusers does.
            video = vae.decode(
                request.inputs["latents"].float() / (1 / deviation) + mean, return_dict=False
            )[0]
            frames = self.pipeline.video_processor.postprocess_video(video, output_type="np")[0]
            request.finish(
                file=media.write_mp4(frames, request.inputs["fps"]),
                media_type="video/mp4",
                seed=request.inputs["seed"],
            )


def open_wan(repository: DiffusersRepository, max_pixels: int) -> Pipeline:
    if repository.index.get("boundary_ratio") or repository.index.get("expand_timesteps"):
        raise repository.unsupported("Wan 2.2")
    transformer, vae = (
        repository.read_config(f"{part}/config.json") for part in ("transformer", "vae")
    )
    if transformer.get("pos_embed_seq_len"):
        raise repository.unsupported("a video between two frames")
    spatial_scale, temporal_scale = (
        vae.get("scale_factor_spatial") or 8,
        vae.get("scale_factor_temporal") or 4,
    )
    has_image = repository.index["_class_name"] == "WanImageToVideoPipeline"

    def prepare(fields: dict[str, Any]) -> dict[str, Any]:
        body = parse_body(ImageToVideoRequest if has_image else VideoRequest, fields)
        if (body.frames - 1) % temporal_scale:
            raise ApiError(
                400,
                f"`frames` must be one more than a multiple of {temporal_scale}, such as 81.",
                param="frames",
            )
        inputs = body.to_inputs(
            _DEFAULT_SIZE, spatial_scale * transformer["patch_size"][1], max_pixels
        )
        inputs["shape"] = [
            1,
            vae["z_dim"],
            1 + body.frames // temporal_scale,
            inputs["height"] // spatial_scale,
            inputs["width"] // spatial_scale,
        ]
        if isinstance(body, ImageToVideoRequest):
            inputs["image"] = media.check_image(body.image, max_pixels)
        return inputs

    stages = {
        "encoder": _ImageEncoder if has_image else _Encoder,
        "denoiser": _Denoiser,
        "decoder": _Decoder,
    }
    return Pipeline({name: stage(repository) for name, stage in stages.items()}, prepare)
