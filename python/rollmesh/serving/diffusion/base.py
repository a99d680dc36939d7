"""Defines the base classes of the stages that all diffusion models share."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from rollmesh.serving.diffusion.repository import DiffusersRepository
from rollmesh.stages.pipeline import Request, Stage


class DiffusionStage(Stage):
    """A stage that loads only the named `components` of a diffusers pipeline."""

    components: ClassVar[set[str]]

    def __init__(self, repository: DiffusersRepository) -> None:
        self.repository = repository

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        # The VAE stays in float32, because lower precision visibly degrades the image.
        dtypes = {"default": dtype, "vae": torch.float32, "image_encoder": torch.float32}
        self.pipeline = self.repository.load(self.components, device, dtypes)


class Encoder(DiffusionStage):
    """Encodes each request's prompt as `cond`, and its negative prompt as `uncond`."""

    def step(self, requests: Sequence[Request]) -> None:
        prompts, negatives = (
            [each.inputs[key] for each in requests] for key in ("prompt", "negative_prompt")
        )
        for request, cond, uncond in zip(requests, *self.encode(prompts, negatives), strict=True):
            request.finish(cond=cond[None], uncond=uncond[None], **self.extra_outputs(request))

    def encode(self, prompts: list[str], negatives: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError

    def extra_outputs(self, request: Request) -> dict[str, Any]:
        """Returns further values to pass to the next stage, beside the prompt embeddings."""
        return {}


@dataclasses.dataclass
class DenoisingState:
    """One request's progress through denoising.

    Each request has its own scheduler, so the requests of a batch can be at different timesteps.
    """

    scheduler: Any
    generator: torch.Generator
    latents: torch.Tensor
    step_index: int = 0

    @property
    def timestep(self) -> torch.Tensor:
        timestep: torch.Tensor = self.scheduler.timesteps[self.step_index]
        return timestep

    def advance(self, noise: torch.Tensor) -> None:
        is_random = "generator" in inspect.signature(self.scheduler.step).parameters
        extra = {"generator": self.generator} if is_random else {}
        self.latents = self.scheduler.step(
            noise, self.timestep, self.latents, **extra, return_dict=False
        )[0]
        self.step_index += 1


class Denoiser(DiffusionStage):
    """Runs one denoising step per `step` call, with classifier-free guidance."""

    def can_batch(self, first: Request, other: Request) -> bool:
        return bool(first.inputs["shape"] == other.inputs["shape"]) and is_guided(
            first
        ) == is_guided(other)

    def step(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.state = request.state or self._init_state(request)
        cond, uncond = self.predict(requests)
        for index, request in enumerate(requests):
            noise = cond[index : index + 1]
            if uncond is not None:
                uncond_noise = uncond[index : index + 1]
                noise = uncond_noise + request.inputs["guidance_scale"] * (noise - uncond_noise)
            state: DenoisingState = request.state
            state.advance(noise)
            steps = len(state.scheduler.timesteps)
            request.report({"step": state.step_index, "steps": steps})
            if state.step_index == steps:
                request.finish(latents=state.latents)

    def _init_state(self, request: Request) -> DenoisingState:
        scheduler = type(self.pipeline.scheduler).from_config(self.pipeline.scheduler.config)
        scheduler.set_timesteps(request.inputs["steps"], device=self.device)
        # The generator is on the CPU, so that a seed gives the same noise on every device.
        generator = torch.Generator().manual_seed(request.inputs["seed"])
        return DenoisingState(
            scheduler, generator, self.sample_noise(request.inputs["shape"], scheduler, generator)
        )

    def sample_noise(
        self, shape: list[int], scheduler: Any, generator: torch.Generator
    ) -> torch.Tensor:
        raise NotImplementedError

    def predict(self, requests: Sequence[Request]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the noise predicted for the prompts, and for the negative prompts.

        The second tensor is None if the requests use no guidance.
        """
        raise NotImplementedError


def is_guided(request: Request) -> bool:
    return bool(request.inputs["guidance_scale"] > 1)


def stack(requests: Sequence[Request], name: str) -> torch.Tensor:
    """Concatenates the requests' input tensors called `name` along the batch dimension."""
    return torch.cat([request.inputs[name] for request in requests])
