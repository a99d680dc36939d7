"""`Sample`, which the methods of `Policy` take and return, and its conversion for the engine."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from rollmesh._engine import core
from rollmesh.errors import InputError


@dataclass
class Sample:
    """A prompt and one completion, from `Policy.sample` or `Policy.encode`."""

    prompt_ids: list[int]
    completion_ids: list[int]
    mask: list[bool]
    """Which of the completion's tokens enter the loss."""
    text: str = ""
    logprobs: list[float] | None = None
    """The sampler's log-probabilities, or None if the completion came from `Policy.encode`."""
    finish: Literal["stop", "length"] = "stop"
    advantage: float | Sequence[float] | torch.Tensor | None = None
    """You set this before `Policy.train`: one number, or one for each token of the completion."""
    _sampled: core.Sample | None = field(default=None, repr=False, compare=False)
    # The engine's prompt if it has images. It keeps their features alive on the workers.
    _image_prompt: core.Prompt | None = field(default=None, repr=False, compare=False)


def is_sampled(sample: Sample) -> bool:
    """Whether the sample came from the sampler, and its tokens are unchanged since."""
    return sample._sampled is not None and sample._sampled.tokens == sample.completion_ids


def from_group(group: core.Group, texts: Sequence[str]) -> list[Sample]:
    return [
        Sample(
            group.prompt.tokens,
            each.tokens,
            each.mask,
            text,
            each.log_probs,
            "stop" if each.finish == core.FinishReason.stop else "length",
            _sampled=each,
            _image_prompt=group.prompt if group.prompt.images else None,
        )
        for each, text in zip(group.samples, texts, strict=True)
    ]


def to_engine(sample: Sample, *, as_sampled: bool) -> core.Sample:
    """Converts a `Sample` for the engine. `as_sampled` keeps the sampler's log-probabilities."""
    own = (
        sample._sampled.copy()
        if as_sampled and sample._sampled
        else core.Sample(sample.completion_ids, [])
    )
    own.mask = [bool(counts) for counts in sample.mask]
    own.reward = 0  # the engine leaves out a sample that has no reward
    return own


def set_advantage(
    own: core.Sample, advantage: float | Sequence[float] | torch.Tensor | None
) -> None:
    if advantage is None:
        raise InputError("this loss needs each sample's `advantage`. Set it.")
    values = torch.as_tensor(advantage, dtype=torch.float64)
    if not values.isfinite().all() or values.shape not in ((), (len(own.tokens),)):
        raise InputError(
            f"an `advantage` is {str(advantage)[:80]}. Give a finite number, or one for each of "
            f"the completion's {len(own.tokens)} tokens."
        )
    if values.ndim:
        own.advantages = values.tolist()
    else:
        own.advantage = values.item()


def to_groups(
    samples: Sequence[Sample], own: Sequence[core.Sample], size: int | None = None
) -> list[core.Group]:
    """Groups consecutive samples that have the same prompt. With `size`, a group also ends at each
    multiple of that many samples."""

    def key(index: int) -> tuple[object, int]:
        return identify_prompt(samples[index]), index // size if size else 0

    runs = (list(indices) for _, indices in itertools.groupby(range(len(samples)), key))
    return [core.Group(make_prompt(samples[run[0]]), [own[at] for at in run]) for run in runs]


def identify_prompt(sample: Sample) -> object:
    """Returns a value that is equal for two samples if they have the same tokens and images."""
    spans = sample._image_prompt.images if sample._image_prompt else []
    return sample.prompt_ids, [span.key for span in spans]


def make_prompt(sample: Sample) -> core.Prompt:
    if not sample._image_prompt:
        return core.Prompt(0, sample.prompt_ids)
    if sample._image_prompt.tokens != sample.prompt_ids:
        raise InputError(
            "a sample's `prompt_ids` have changed, but its prompt has images. Make a new sample "
            "with `encode`."
        )
    return sample._image_prompt
