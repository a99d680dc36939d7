"""A sample's own environment. It keeps state, so it lives here, and each call has a thread."""

import asyncio
import inspect
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rollmesh.dataset import Dataset
from rollmesh.errors import InputError
from rollmesh.functions.loading import load_function, users_traceback
from rollmesh.functions.messages import Failure, Score
from rollmesh.functions.results import read_score, read_text
from rollmesh.recipe import Environment


class Observation(NamedTuple):
    text: str = ""
    is_done: bool = False


class Environments:
    def __init__(self, settings: Environment) -> None:
        self.settings = settings
        self.make = load_function("environment", settings.function)
        self.changed = threading.Event()  # a call has ended
        # One loop for all coroutines, since clients and semaphores bind to it.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def check(self, data: Dataset) -> None:
        """Refuses a class whose `reset` needs a column that these rows lack."""
        reset = inspect.getattr_static(self.make, "reset", None)
        if not inspect.isfunction(reset):
            return
        for each in list(inspect.signature(reset).parameters.values())[1:]:
            is_named = each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
            if is_named and each.default is each.empty and each.name not in data.columns:
                raise InputError(
                    f"environment {self.settings.function}: `reset` takes `{each.name}`, but "
                    f"{data.name} has {', '.join(data.columns)}. Rename it, or add the column."
                )

    def call(self, function: Callable[..., Any], *arguments: object, **named: object) -> Any:
        result = function(*arguments, **named)
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, self._loop).result()
        return result

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)


class Episode:
    """It begins with `reset`. After a failure, it is done and has no reward."""

    def __init__(self, environments: Environments, columns: Mapping[str, object]) -> None:
        self._environments = environments
        self._instance: Any = None
        self._observation: Observation | None = None
        self._rewards: list[float] = []
        self._extras: dict[str, float] = {}
        self._failure: Failure | None = None
        self._start(lambda: self._reset(columns))

    @property
    def outcome(self) -> Score | Failure:
        return self._failure or Score(
            math.fsum(self._rewards) if self._rewards else None, self._extras
        )

    def step(self, text: str) -> None:
        if not self._failure:
            self._start(lambda: self._step(text))

    def poll(self) -> Observation | None:
        """What the newest call gave, once it has ended. A thread that is late is left behind."""
        if not self._observation and time.monotonic() > self._deadline:
            self._failure = Failure(f"took over {self._environments.settings.timeout:g} s.")
        return Observation(is_done=True) if self._failure else self._observation

    def close(self) -> None:
        if hasattr(self._instance, "close"):
            self._start(lambda: self._environments.call(self._instance.close))

    def _start(self, call: Callable[[], Observation]) -> None:
        def run() -> None:
            try:
                self._observation = call()
            except InputError as error:
                self._failure = Failure(str(error))
            except (Exception, SystemExit) as error:
                self._failure = Failure(f"raised:\n{users_traceback(error)}")
            self._environments.changed.set()

        self._observation = None
        self._deadline = time.monotonic() + self._environments.settings.timeout
        threading.Thread(target=run, daemon=True).start()

    def _reset(self, columns: Mapping[str, object]) -> Observation:
        environments = self._environments
        self._instance = environments.call(environments.make, **environments.settings.args)
        parameters = inspect.signature(self._instance.reset).parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        taken = {name: value for name, value in columns.items() if takes_any or name in parameters}
        result = environments.call(self._instance.reset, **taken)
        return Observation(_read_observation(result[0] if isinstance(result, tuple) else result))

    def _step(self, text: str) -> Observation:
        result = self._environments.call(self._instance.step, text)
        if not isinstance(result, tuple) or len(result) not in (3, 4, 5):
            raise InputError(
                f"returned {repr(result)[:200]} from `step`. Return (observation, reward, done)."
            )
        score = read_score(result[1])
        self._extras |= score.extras
        if score.value is not None:
            self._rewards.append(score.value)
        is_cut_short = len(result) == 5 and result[3]  # Gymnasium's form
        return Observation(_read_observation(result[0]), bool(result[2] or is_cut_short))


def _read_observation(value: object) -> str:
    return "" if value is None else read_text(value)
