"""What a pipeline of Python stages is made of."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class Request:
    """One request's stay in one stage."""

    def __init__(self, inputs: Mapping[str, Any], reports: Sequence[Any] = ()) -> None:
        self.inputs = inputs
        """Tensors and bytes from the stage before, and plain values from all stages before."""
        self.reports = list(reports)
        """What has been reported of it. A stage that `resumes` also gets those of lost replicas."""
        self.state: Any = None
        """The stage's own, between steps."""
        self.outputs: dict[str, Any] | None = None

    def report(self, value: Any) -> None:
        """A JSON value, which a task shows as its `progress`."""
        self.reports.append(value)

    def finish(self, **outputs: Any) -> None:
        """Tensors, bytes and JSON values, for the next stage or the client."""
        self.outputs = outputs


class Stage:
    """Every process makes one, so whatever is costly belongs in `load`."""

    batch = 1
    """The most requests in one step."""
    resumes = False
    """Whether a replayed request goes on from its `reports`."""

    def load(self, device: "torch.device", dtype: "torch.dtype") -> None:
        """Runs once on each of this stage's replicas."""

    def step(self, requests: Sequence[Request]) -> None:
        """Advances each request. Others join and leave between steps, so keep them short.

        An `InputError` refuses a request, and any other exception fails it. If there were several,
        each is first tried again alone, with no `state`.
        """
        raise NotImplementedError

    def can_batch(self, first: Request, other: Request) -> bool:
        """Whether they can be in one step."""
        return True

    def cancel(self, request: Request) -> None:
        """It leaves, or starts again, without having finished."""


@dataclasses.dataclass(frozen=True)
class Pipeline:
    stages: Mapping[str, Stage]
    """In order."""
    prepare: Callable[[dict[str, Any]], Mapping[str, Any]] = dict
    """Turns a task's JSON into the first stage's inputs, or raises `InputError`."""
    makes_images: bool = False
    """Whether it turns a `prompt`, a `size` and a `seed` into a PNG `file`, for OpenAI's route."""
