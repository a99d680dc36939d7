"""Defines the public classes with which a user writes a pipeline of stages to serve."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class Request:
    """A request as one stage sees it. Each stage gets a new `Request` object."""

    def __init__(self, inputs: Mapping[str, Any], reports: Sequence[Any] = ()) -> None:
        self.inputs = inputs
        """The previous stage's tensors and bytes, and the JSON values of all earlier stages."""
        self.reports = list(reports)
        """The values passed to `report` so far.

        If the stage sets `resumes`, they include those from a replica that was lost while it had
        this request.
        """
        self.state: Any = None
        """Whatever the stage wants to keep for this request between steps."""
        self.outputs: dict[str, Any] | None = None

    def report(self, value: Any) -> None:
        """Sends a JSON value to the client, which sees it as its task's `progress`."""
        self.reports.append(value)

    def finish(self, **outputs: Any) -> None:
        """Ends this stage's work on the request.

        `outputs` are tensors, bytes and JSON values. They go to the next stage, or from the last
        stage to the client.
        """
        self.outputs = outputs


class Stage:
    """One stage of a pipeline. Subclass it, and implement `step`.

    The server and every worker construct all the stages, so costly setup belongs in `load`.
    """

    batch = 1
    """The maximum number of requests in one call of `step`."""
    resumes = False
    """Whether a request that is replayed after a replica's loss keeps its earlier `reports`."""

    def load(self, device: "torch.device", dtype: "torch.dtype") -> None:
        """Loads the stage's model. It is called once on each replica of this stage."""

    def step(self, requests: Sequence[Request]) -> None:
        """Advances each request, and calls `finish` on those that are done.

        Requests join and leave the batch only between steps, so keep a step short. Raising
        `InputError` rejects a request as invalid, and any other exception fails it. If the batch
        had several requests, each is first retried alone with its `state` reset.
        """
        raise NotImplementedError

    def can_batch(self, first: Request, other: Request) -> bool:
        """Returns whether two requests may be passed to the same call of `step`."""
        return True

    def cancel(self, request: Request) -> None:
        """Cleans up after an unfinished request that is cancelled, has failed or restarts."""


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The stages that each request passes through, and how a request enters the first one."""

    stages: Mapping[str, Stage]
    """The stages by name, in the order in which they run."""
    prepare: Callable[[dict[str, Any]], Mapping[str, Any]] = dict
    """Turns a task's JSON into the first stage's inputs, or raises `InputError`."""
    makes_images: bool = False
    """Whether to serve OpenAI's `/v1/images/generations` route too.

    The pipeline must then turn a `prompt`, a `size` and a `seed` into a PNG output named `file`.
    """
