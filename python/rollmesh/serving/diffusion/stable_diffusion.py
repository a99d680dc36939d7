"""Builds the text-to-image pipeline of Stable Diffusion 1 and 2."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from rollmesh.serving.diffusion import base, media
from rollmesh.serving.diffusion.protocol import ImageRequest
from rollmesh.serving.diffusion.repository import DiffusersRepository
from rollmesh.serving.errors import parse_body
from rollmesh.stages.pipeline import Pipeline, Request


class _Encoder(base.Encoder):
    components: ClassVar = {"tokenizer", "text_encoder"}

    def encode(self, prompts: list[str], negatives: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        # 1 and True are `num_images_per_prompt` and `do_classifier_free_guidance`.
        cond, uncond = self.pipeline.encode_prompt(prompts, self.device, 1, True, negatives)
        return cond, uncond

    def extra_outputs(self, request: Request) -> dict[str, Any]:
        """If the text encoder truncates the prompt, returns what it read as `revised_prompt`."""
        tokenizer = self.pipeline.tokenizer
        ids = tokenizer(request.inputs["prompt"]).input_ids
        kept = ids[: tokenizer.model_max_length - 1]
        is_truncated = len(ids) > tokenizer.model_max_length
        return {
            "revised_prompt": tokenizer.decode(kept, skip_special_tokens=True)
            if is_truncated
            else None
        }


class _Denoiser(base.Denoiser):
    components: ClassVar = {"unet", "scheduler"}

    def sample_noise(
        self, shape: list[int], scheduler: Any, generator: torch.Generator
    ) -> torch.Tensor:
        noise = torch.randn(shape, generator=generator, dtype=self.dtype).to(self.device)
        return noise.mul_(scheduler.init_noise_sigma)

    def predict(self, requests: Sequence[Request]) -> tuple[torch.Tensor, torch.Tensor | None]:
        states = [request.state for request in requests]
        latents = torch.cat(
            [each.scheduler.scale_model_input(each.latents, each.timestep) for each in states]
        )
        timesteps = torch.stack([each.timestep for each in states])
        embeddings = ["uncond", "cond"] if base.is_guided(requests[0]) else ["cond"]
        noise = self.pipeline.unet(
            torch.cat([latents] * len(embeddings)),
            timesteps.repeat(len(embeddings)),
            encoder_hidden_states=torch.cat([base.stack(requests, name) for name in embeddings]),
            return_dict=False,
        )[0].chunk(len(embeddings))
        return noise[-1], noise[0] if len(embeddings) > 1 else None


class _Decoder(base.DiffusionStage):
    components: ClassVar = {"vae", "safety_checker", "feature_extractor"}

    def can_batch(self, first: Request, other: Request) -> bool:
        return bool(first.inputs["shape"] == other.inputs["shape"])

    def step(self, requests: Sequence[Request]) -> None:
        pipeline = self.pipeline
        latents = base.stack(requests, "latents").float() / pipeline.vae.config.scaling_factor
        pixels, flags = pipeline.run_safety_checker(
            pipeline.vae.decode(latents, return_dict=False)[0], self.device, self.dtype
        )
        flags = flags or [False] * len(requests)
        images = pipeline.image_processor.postprocess(
            pixels, do_denormalize=[not flag for flag in flags]
        )
        for request, image, flag in zip(requests, images, flags, strict=True):
            echoed = {key: request.inputs[key] for key in ("seed", "revised_prompt")}
            request.finish(
                file=media.write_png(image),
                media_type="image/png",
                is_filtered=bool(flag),
                **echoed,
            )


def open_stable_diffusion(repository: DiffusersRepository, max_pixels: int) -> Pipeline:
    unet, vae = (repository.read_config(f"{part}/config.json") for part in ("unet", "vae"))
    if unet.get("time_cond_proj_dim"):
        raise repository.unsupported("guidance that is distilled into the UNet")
    scale = 2 ** (len(vae["block_out_channels"]) - 1)
    sizes = unet["sample_size"]
    height, width = [sizes] * 2 if isinstance(sizes, int) else sizes

    def prepare(fields: dict[str, Any]) -> dict[str, Any]:
        inputs = parse_body(ImageRequest, fields).to_inputs(
            (width * scale, height * scale), 8, max_pixels
        )
        return inputs | {
            "shape": [1, unet["in_channels"], inputs["height"] // scale, inputs["width"] // scale]
        }

    stages = {"encoder": _Encoder, "denoiser": _Denoiser, "decoder": _Decoder}
    return Pipeline(
        {name: stage(repository) for name, stage in stages.items()}, prepare, makes_images=True
    )
