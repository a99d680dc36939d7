"""The interface between the training loop and an algorithm."""

import abc
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from rollmesh._engine import core
from rollmesh.config.recipe import Recipe
from rollmesh.data.rows import Row, RowDataset
from rollmesh.models.companions import check_companion
from rollmesh.planning.job import Job
from rollmesh.trainer import engine_settings
from rollmesh.trainer.checkpoints import CheckpointState
from rollmesh.trainer.ownership import OwnedFiles
from rollmesh.trainer.trainable_model import TrainableModel

T = TypeVar("T", bound=Row)
Batches = Iterator[tuple[int, list[T]]]  # each batch with its number, from 1
Observe = Callable[[core.StepRecord], None]
CRITIC = "critic"


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    samples: list[dict[str, Any]]  # the held-out completions, if the algorithm samples any


class Algorithm(abc.ABC, Generic[T]):
    """The data, models and steps of one kind of training, as the training loop sees them.

    The constructor reads and checks the data and makes the plan, but loads no weights.
    """

    main_metric: str  # the evaluation metric that the run's result reports

    def __init__(self, job: Job, recipe: Recipe) -> None:
        self.job = job
        self.recipe = recipe
        job.open_others(recipe)
        self._fit_companions()
        # The trained models by their subfolder in a checkpoint: "" for the policy, or CRITIC.
        self.trainables: dict[str, TrainableModel] = {}
        # With `max_staleness` and no agent, `load` sets this to the sampler, whose older weights
        # are saved in checkpoints too.
        self.stale_sampler: core.WeightReplica | None = None
        self.swapped_rows: dict[int, list[int]] = {}  # as in `CheckpointState`

    def _fit_companions(self) -> None:
        job, recipe = self.job, self.recipe
        adds_tokens = bool(recipe.chat_template or recipe.eos_token)
        for key, other in job.others.items():
            vocab, may_lack = job.tokenizer.get_vocab(), adds_tokens and key == "reference"
            check_companion(key, other, job.pretrained, vocab, may_lack=may_lack)
        if reference := job.others.get("reference"):
            # A sample's banned ids and sampling masks are laid out for the policy's logits.
            size, own = job.tokenizer.vocabulary, reference.model.vocabulary
            if own < size or (own > size and recipe.is_online):
                reference.resize_vocabulary(size)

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
        `batches` with the reference model."""

    @abc.abstractmethod
    def load(self, steps: int, checkpoint: Path | None, state: CheckpointState) -> None: ...

    @abc.abstractmethod
    def load_for_evaluation(self, check: Callable[[], None]) -> None: ...

    @abc.abstractmethod
    def train(
        self, steps: range, batches: Batches[T], hooks: core.ExecutionHooks, observe: Observe
    ) -> None: ...

    @abc.abstractmethod
    def evaluate(self, hooks: core.ExecutionHooks) -> Evaluation: ...

    def move_sampler(self) -> None:
        """Gives generation the placement that the job's plan now has. A stale sampler's weights are
        lost. Only an algorithm that samples can be asked to."""
        raise NotImplementedError

    def finish_step(
        self, record: core.StepRecord, last_batch: int, *, is_last: bool
    ) -> dict[str, float]:
        """Returns the step's metrics: the engine's, and any of the algorithm's own."""
        return dict(record.metrics)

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
            engine_settings.optimizer_config(
                recipe.optimizer, lr, steps, recipe.batch.updates_per_step
            ),
            scalar_head=is_critic or recipe.algorithm == "reward",
        )
        if checkpoint:
            trainable.resume(
                checkpoint / name, state.critic_updates if is_critic else state.updates
            )
        else:
            trainable.start()
        return trainable
