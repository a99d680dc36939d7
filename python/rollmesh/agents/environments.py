"""Episodes of an environment, whose instances live in a pool."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Mapping

from rollmesh.config.functions import EnvironmentConfig
from rollmesh.data.columns import match_name
from rollmesh.data.prompts import PromptDataset
from rollmesh.errors import InputError
from rollmesh.user_code.pool import Pool, PoolTask
from rollmesh.user_code.protocol import (
    EnvironmentTraits,
    EpisodeRequest,
    Failure,
    Interrupted,
    Observation,
    Result,
    Score,
    ToolResult,
)

_DESCRIBE_SECONDS = 600
# An episode is replayed at most this many times, since other episodes may keep crashing its
# process.
_MOST_REPLAYS = 64


class Environments:
    def __init__(self, settings: EnvironmentConfig, pool: Pool) -> None:
        """`pool` must have been opened with the environment's class as its only function."""
        self.settings = settings
        self.pool = pool
        (self._reset,) = pool.signatures()
        # Instances are known by number. Describing the environment may make the first one.
        self._new_numbers = itertools.count(1)
        self._idle_numbers = [0]
        request = EpisodeRequest(0, "describe", args=settings.args, style=settings.style)
        traits = pool.run(PoolTask(request, _DESCRIBE_SECONDS))
        if isinstance(traits, Failure):
            raise InputError(f"environment {settings.function} {traits.text}")
        assert isinstance(traits, EnvironmentTraits)
        self.traits = traits

    @property
    def has_steps(self) -> bool:
        return self.traits.style == "steps"

    def check(self, data: PromptDataset) -> None:
        """Refuses a class whose `reset` needs a column that these rows lack."""
        columns = list(dict.fromkeys([*data.rows[0].values, *data.columns]))
        for name in self._reset.required:
            if not match_name(columns, name):
                raise InputError(
                    f"environment {self.settings.function}: `reset` takes `{name}`, but "
                    f"{data.name} has {', '.join(columns)}. Rename it, or add the column."
                )

    def begin(self, values: Mapping[str, object], group: str) -> "Episode":
        """Starts an episode on a row's `values`. In an environment of tools, the global random
        generators give `reset` numbers that depend only on the name `group`."""
        spellings = {name: match_name(values, name) for name in self._reset.names}
        named = {name: values[column] for name, column in spellings.items() if column}
        reset = EpisodeRequest(
            0,
            "reset",
            arguments={**values, **named},
            args=self.settings.args,
            style=self.traits.style,
            seed=None if self.has_steps else random.Random(group).getrandbits(32),
        )
        return Episode(self, reset)

    def take_instance(self) -> int:
        return self._idle_numbers.pop() if self._idle_numbers else next(self._new_numbers)

    def release_instance(self, number: int, *, has_failed: bool) -> None:
        """Keeps a sound instance of an environment of tools for reuse, and closes any other."""
        if self.has_steps or has_failed:
            self.pool.submit(PoolTask(EpisodeRequest(number, "close"), self.settings.timeout))
        else:
            self._idle_numbers.append(number)


class Episode:
    """One sample's episode, whose calls start with `reset` and run one at a time. After a failure,
    it is done and has no reward. An exception in a tool is no such failure, but the tool's result.

    If its process is lost, possibly through another episode, its calls so far are replayed on a new
    instance. It continues only if the replay gives the same results.
    """

    def __init__(self, environments: Environments, reset: EpisodeRequest) -> None:
        self._environments = environments
        self._requests = [reset]  # `_submit` fills in the instance's number
        self._results: list[Observation | ToolResult | Failure] = []  # one for each request so far
        self._interrupted_calls: set[int] = set()  # calls that were running when a process was lost
        self._replays = 0
        self._failure: Failure | None = None
        self._task: PoolTask | None = None  # the call under way
        # `_number` identifies the instance, and `_position` the call under way.
        self._number = self._position = 0
        self._submit(0)

    @property
    def instance(self) -> object:
        return self._environments.pool.find_instance(self._number)

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @property
    def outcome(self) -> Score | Failure:
        scores = [seen.score for seen in self._list_observations() if seen.score]
        rewards = [score.value for score in scores if score.value is not None]
        extras = {key: value for score in scores for key, value in score.extras.items()}
        return self._failure or Score(sum(rewards) if rewards else None, extras)

    def step(self, text: str) -> None:
        self._add(EpisodeRequest(0, "step", text))

    def call_tool(self, name: str, arguments: dict[str, object]) -> Callable[[], Result | None]:
        """Returns a function that gives the call's result, or None while the episode is busy."""
        position = len(self._requests)
        self._add(EpisodeRequest(0, "tool", name, arguments))
        return lambda: (self._failure or self._results[position]) if self.poll() else None

    def finish(self) -> None:
        """Asks an environment of tools for its reward. It must follow the last turn."""
        if self._environments.traits.has_reward and not self._environments.has_steps:
            self._add(EpisodeRequest(0, "get_reward"))

    def poll(self) -> Observation | None:
        """Returns the newest observation, or None while a call is running."""
        while self._task and (result := self._task.result) is not None:
            is_tool, self._task = self._requests[self._position].method == "tool", None
            if isinstance(result, Interrupted):
                self._replay(result)
            elif isinstance(result, Failure) and not (is_tool and result.message is not None):
                self._failure = result
            elif isinstance(result, Observation | ToolResult | Failure):
                self._record(result)
        if self._failure:
            return Observation(is_done=True)
        return None if self._task else self._list_observations()[-1]

    def wait(self, seconds: float) -> bool:
        """Returns whether all calls have ended, after waiting up to `seconds` if they have not."""
        if not self.poll():
            self._environments.pool.poll(seconds)
        return self.poll() is not None

    def release(self) -> None:
        self._environments.release_instance(self._number, has_failed=self.has_failed)

    def _list_observations(self) -> list[Observation]:
        return [each for each in self._results if isinstance(each, Observation)]

    def _add(self, request: EpisodeRequest) -> None:
        if not self._failure:
            self._requests.append(request)
            if not self._task:
                self._submit(len(self._requests) - 1)

    def _submit(self, position: int) -> None:
        if position == 0:
            self._number = self._environments.take_instance()
        request = dataclasses.replace(self._requests[position], episode=self._number)
        runs_alone = position in self._interrupted_calls or request.seed is not None
        self._position = position
        self._task = self._environments.pool.submit(
            PoolTask(request, self._environments.settings.timeout, runs_alone)
        )

    def _record(self, result: Observation | ToolResult | Failure) -> None:
        position = self._position
        if position == len(self._results):
            self._results.append(result)
        elif _as_seen(result) == _as_seen(self._results[position]):
            self._results[position] = result
        else:
            self._failure = Failure("lost its process, and went differently when played again.")
            return
        if position + 1 < len(self._requests):
            self._submit(position + 1)

    def _replay(self, interruption: Interrupted) -> None:
        if interruption.was_running:
            self._interrupted_calls.add(self._position)
        self._replays += 1
        if self._replays > _MOST_REPLAYS:
            self._failure = Failure(f"lost its process {self._replays} times.")
        else:
            self._submit(0)


def _as_seen(result: Observation | ToolResult | Failure) -> tuple[str, bool]:
    """Returns the part of a result that steers the conversation."""
    return result.text, isinstance(result, Observation) and result.is_done
