"""Episodes of an environment, whose instances live in the processes of a pool."""

import itertools
from collections.abc import Mapping

from rollmesh.config.functions import EnvironmentConfig
from rollmesh.data.columns import match_name
from rollmesh.data.prompts import PromptDataset
from rollmesh.errors import InputError
from rollmesh.user_code.pool import ProcessPool
from rollmesh.user_code.process import PoolTask
from rollmesh.user_code.protocol import EpisodeRequest, Failure, Interrupted, Observation, Score

# An episode is replayed at most this many times, since other episodes may keep crashing its
# process.
_MOST_REPLAYS = 64


class Environments:
    def __init__(self, settings: EnvironmentConfig, pool: ProcessPool) -> None:
        """`pool` must have been opened with the environment's class as its only function."""
        self.settings = settings
        self.pool = pool
        self.numbers = itertools.count()
        (self._reset,) = pool.signatures()

    def check(self, data: PromptDataset) -> None:
        """Refuses a class whose `reset` needs a column that these rows lack."""
        columns = list(dict.fromkeys([*data.rows[0].values, *data.columns]))
        for name in self._reset.required:
            if not match_name(columns, name):
                raise InputError(
                    f"environment {self.settings.function}: `reset` takes `{name}`, but "
                    f"{data.name} has {', '.join(columns)}. Rename it, or add the column."
                )

    def begin(self, values: Mapping[str, object]) -> "Episode":
        spellings = {name: match_name(values, name) for name in self._reset.names}
        named = {name: values[column] for name, column in spellings.items() if column}
        return Episode(self, {**values, **named})


class Episode:
    """One sample's episode, which starts with `reset`. After a failure, it is done and has no
    reward.

    If its process is lost, possibly through another episode, its calls so far are replayed on a new
    instance. It continues only if the replay gives the same observations.
    """

    def __init__(self, environments: Environments, columns: dict[str, object]) -> None:
        self._environments = environments
        self._columns = columns
        self._turns: list[str] = []
        self._observations: list[Observation] = []  # from `reset`, and from a `step` for each turn
        self._interrupted_calls: set[int] = set()  # calls that were running when a process was lost
        self._replays = 0
        self._failure: Failure | None = None
        self._task: PoolTask | None = None  # the call under way
        # `_number` identifies the instance, and `_position` the call under way.
        self._number = self._position = 0
        self._submit(0)

    @property
    def outcome(self) -> Score | Failure:
        scores = [seen.score for seen in self._observations if seen.score]
        rewards = [score.value for score in scores if score.value is not None]
        extras = {key: value for score in scores for key, value in score.extras.items()}
        return self._failure or Score(sum(rewards) if rewards else None, extras)

    def step(self, text: str) -> None:
        if not self._failure:
            self._turns.append(text)
            self._submit(len(self._turns))

    def poll(self) -> Observation | None:
        """Returns the newest call's observation, or None while that call is running."""
        while self._task and (result := self._task.result) is not None:
            self._task = None
            if isinstance(result, Observation):
                self._observe(result)
            elif isinstance(result, Interrupted):
                self._replay(result)
            elif isinstance(result, Failure):
                self._failure = result
        if self._failure:
            return Observation(is_done=True)
        return None if self._task else self._observations[-1]

    def close(self) -> None:
        request = EpisodeRequest(self._number, "close")
        self._environments.pool.submit(PoolTask(request, self._environments.settings.timeout))

    def _submit(self, position: int) -> None:
        """Submits one call of the episode: `reset` at position 0, or `step` for turn `position`."""
        settings = self._environments.settings
        if position == 0:
            self._number = next(self._environments.numbers)
            request = EpisodeRequest(self._number, "reset", "", self._columns, settings.args)
        else:
            request = EpisodeRequest(self._number, "step", self._turns[position - 1])
        self._position = position
        self._task = self._environments.pool.submit(
            PoolTask(request, settings.timeout, runs_alone=position in self._interrupted_calls)
        )

    def _observe(self, seen: Observation) -> None:
        if self._position == len(self._observations):
            self._observations.append(seen)
            return
        before = self._observations[self._position]
        if (seen.text, seen.is_done) == (before.text, before.is_done):
            self._observations[self._position] = seen
            self._submit(self._position + 1)
        else:
            self._failure = Failure("lost its process, and went differently when played again.")

    def _replay(self, interruption: Interrupted) -> None:
        if interruption.was_running:
            self._interrupted_calls.add(self._position)
        self._replays += 1
        if self._replays > _MOST_REPLAYS:
            self._failure = Failure(f"lost its process {self._replays} times.")
        else:
            self._submit(0)
