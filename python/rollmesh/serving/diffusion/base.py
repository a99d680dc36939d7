"""What the stages of all diffusion models have in common."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from rollmesh.serving.diffusion.repository import DiffusersRepository
from rollmesh.stages.pipeline import Request, Stage


class DiffusionStage(Stage):
    """Some components of a diffusers pipeline."""

    components: ClassVar[set[str]]

    def __init__(self, repository: DiffusersRepository) -> None:
        self.repository = repository

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        # In fewer bits, a VAE shows in the picture.
        dtypes = {"default": dtype, "vae": torch.float32, "image_encoder": torch.float32}
        self.pipeline = self.repository.load(self.components, device, dtypes)


class Encoder(DiffusionStage):
    def step(self, requests: Sequence[Request]) -> None:
        prompts, negatives = (
            [each.inputs[key] for each in requests] for key in ("prompt", "negative_prompt")
        )
        for request, cond, uncond in zip(requests, *self.encode(prompts, negatives), strict=True):
            request.finish(cond=cond[None], uncond=uncond[None], **self.describe_more(request))

    def encode(self, prompts: list[str], negatives: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError

    def describe_more(self, request: Request) -> dict[str, Any]:
        return {}


@dataclasses.dataclass
class DenoisingState:
    """One request's way from noise. Each has a scheduler, so they can be at different steps."""

    scheduler: Any
    generator: torch.Generator
    latents: torch.Tensor
    done: int = 0

    @property
    def time(self) -> torch.Tensor:
        time: torch.Tensor = self.scheduler.timesteps[self.done]
        return time

    def advance(self, noise: torch.Tensor) -> None:
        is_random = "generator" in inspect.signature(self.scheduler.step).parameters
        extra = {"generator": self.generator} if is_random else {}
        self.latents = self.scheduler.step(
            noise, self.time, self.latents, **extra, return_dict=False
        )[0]
        self.done += 1


class Denoiser(DiffusionStage):
    def can_batch(self, first: Request, other: Request) -> bool:
        return bool(first.inputs["shape"] == other.inputs["shape"]) and is_guided(
            first
        ) == is_guided(other)

    def step(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.state = request.state or self._begin(request)
        cond, uncond = self.predict(requests)
        for index, request in enumerate(requests):
            noise = cond[index : index + 1]
            if uncond is not None:
                away = uncond[index : index + 1]
                noise = away + request.inputs["guidance_scale"] * (noise - away)
            state: DenoisingState = request.state
            state.advance(noise)
            steps = len(state.scheduler.timesteps)
            request.report({"step": state.done, "steps": steps})
            if state.done == steps:
                request.finish(latents=state.latents)

    def _begin(self, request: Request) -> DenoisingState:
        scheduler = type(self.pipeline.scheduler).from_config(self.pipeline.scheduler.config)
        scheduler.set_timesteps(request.inputs["steps"], device=self.device)
        # On the CPU, so that a seed means the same on every device.
        generator = torch.Generator().manual_seed(request.inputs["seed"])
        return DenoisingState(
            scheduler, generator, self.sample_noise(request.inputs["shape"], scheduler, generator)
        )

    def sample_noise(
        self, shape: list[int], scheduler: Any, generator: torch.Generator
    ) -> torch.Tensor:
        raise NotImplementedError

    def predict(self, requests: Sequence[Request]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The noise under the prompts and, with guidance, under the negative ones."""
        raise NotImplementedError


def is_guided(request: Request) -> bool:
    return bool(request.inputs["guidance_scale"] > 1)


def stack(requests: Sequence[Request], name: str) -> torch.Tensor:
    return torch.cat([request.inputs[name] for request in requests])
