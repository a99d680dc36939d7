"""The interface between the training loop and an algorithm."""

import abc
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from rollmesh._engine import core
from rollmesh.config.recipe import Recipe
from rollmesh.data.rows import RowDataset
from rollmesh.planning.job import Job
from rollmesh.trainer import engine_settings
from rollmesh.trainer.checkpoints import CheckpointState
from rollmesh.trainer.ownership import OwnedFiles
from rollmesh.trainer.trainable_model import TrainableModel

T = TypeVar("T")
Batches = Iterator[tuple[int, list[T]]]  # each batch with its number, from 1
Observe = Callable[[core.StepRecord], None]
CRITIC = "critic"


class Algorithm(abc.ABC, Generic[T]):
    """The data, models and steps of one kind of training, as the training loop sees them.

    The constructor reads and checks the data and makes the plan, but loads no weights.
    """

    main_metric: str  # the evaluation metric that the run's result reports

    def __init__(self, job: Job, recipe: Recipe) -> None:
        self.job = job
        self.recipe = recipe
        # The trained models by their subfolder in a checkpoint: "" for the policy, or CRITIC.
        self.trainables: dict[str, TrainableModel] = {}
        # With `max_staleness`, `load` sets this to the sampler, whose older weights are saved in
        # checkpoints too.
        self.stale_sampler: core.WeightReplica | None = None

    @property
    def policy(self) -> TrainableModel:
        return self.trainables[""]

    @property
    @abc.abstractmethod
    def data(self) -> dict[str, RowDataset[T]]:
        """The splits `train` and `eval`, or the one of them that the run reads."""

    @abc.abstractmethod
    def prepare(self, files: OwnedFiles, batches: Batches[T], check: Callable[[], None]) -> None:
        """Does the work that must come before the trained models take their memory, such as scoring
        `batches` with the starting model."""

    @abc.abstractmethod
    def load(self, steps: int, checkpoint: Path | None, state: CheckpointState) -> None: ...

    @abc.abstractmethod
    def load_for_evaluation(self) -> None: ...

    @abc.abstractmethod
    def train(
        self, steps: range, batches: Batches[T], hooks: core.ExecutionHooks, observe: Observe
    ) -> None: ...

    @abc.abstractmethod
    def evaluate(self, hooks: core.ExecutionHooks) -> dict[str, Any]: ...

    def finish_step(
        self, record: core.StepRecord, last_batch: int, *, is_last: bool
    ) -> dict[str, float]:
        """Returns the step's metrics that the engine does not compute."""
        return {}

    def describe_samples(self, record: core.StepRecord) -> Iterable[dict[str, object]]:
        """Returns the step's lines for samples.jsonl."""
        return ()

    def source_files(self) -> list[Path]:
        """Returns the files of the user's code that the run calls."""
        return []

    def _load_trainable(
        self, name: str, steps: int, checkpoint: Path | None, state: CheckpointState
    ) -> TrainableModel:
        is_critic = name == CRITIC
        recipe = self.recipe
        lr = recipe.critic.lr if is_critic else recipe.optimizer.lr
        trainable = self.trainables[name] = TrainableModel(
            self.job,
            "train_critic" if is_critic else "train",
            engine_settings.optimizer_config(recipe.optimizer, lr, steps),
            scalar_head=is_critic or recipe.algorithm == "reward",
        )
        if checkpoint:
            trainable.resume(
                checkpoint / name, state.critic_updates if is_critic else state.updates
            )
        else:
            trainable.start()
        return trainable
