"""The interface through which a run calls users' rewards, tools and environments."""

import abc
import dataclasses
import math
import time
from pathlib import Path
from typing import Any

from rollmesh.errors.secrets import KnownSecrets
from rollmesh.user_code.protocol import (
    CallRequest,
    EpisodeRequest,
    Failure,
    Result,
    Scores,
    Signature,
)


@dataclasses.dataclass(eq=False)
class PoolTask:
    request: CallRequest | EpisodeRequest
    timeout: float
    # Whether no other task may run beside this one, so that a crash can be attributed to it, or so
    # that it has the global random generators to itself.
    runs_alone: bool = False
    submitted: float = dataclasses.field(default_factory=time.monotonic)
    deadline: float = math.inf
    result: Result | None = None


class Pool(abc.ABC):
    """Runs functions of one kind.

    Tasks are started, finished and timed out only while the owner calls `submit` or `poll`.
    """

    def __init__(self, secrets: KnownSecrets | None) -> None:
        """`secrets` are hidden in the errors that the functions raise and in what they log."""
        self.source_files: set[Path] = set()  # the user's modules; complete after `signatures`
        self._secrets = secrets or KnownSecrets()

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def signatures(self) -> list[Signature]:
        """Returns each function's signature, after waiting for the functions to load."""

    @abc.abstractmethod
    def submit(self, task: PoolTask) -> PoolTask:
        """Starts or queues the task, and returns it."""

    @abc.abstractmethod
    def poll(self, seconds: float) -> None:
        """Handles results and time-outs, after waiting up to `seconds` for a result."""

    def run(self, task: PoolTask) -> Result:
        self.submit(task)
        while task.result is None:
            self.poll(1)
        return task.result

    def find_instance(self, episode: int) -> object:
        """Returns an episode's instance of the environment, or None if this process has none."""
        return None

    def _hide_secrets(self, result: Result) -> Result:
        hide = self._secrets.hide

        def hide_inside(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: hide_inside(inner) for key, inner in value.items()}
            if isinstance(value, list | tuple):
                return list(map(hide_inside, value))
            return hide(str(value)) if isinstance(value, str | bytes) else value

        if isinstance(result, Failure):
            message = result.message and hide(result.message)
            return dataclasses.replace(result, text=hide(result.text), message=message)
        if isinstance(result, Scores):
            result.log.columns = hide_inside(result.log.columns)
        return result
