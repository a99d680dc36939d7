"""SFT, DPO and reward modelling, which train on the answers that the rows hold."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rollmesh._engine import core
from rollmesh.config.recipe import Recipe
from rollmesh.data.examples import Example, load_examples
from rollmesh.data.images.reader import Image
from rollmesh.data.rows import RowDataset
from rollmesh.errors import InputError
from rollmesh.models.companions import has_same_tower
from rollmesh.planning.clusters import ClusterSpec
from rollmesh.planning.job import Job, ResumedChoices
from rollmesh.planning.step_description import SequenceLengths
from rollmesh.planning.workloads import plan_offline
from rollmesh.system import run_files
from rollmesh.system.json_lines import read_log, to_json_lines
from rollmesh.trainer import engine_settings
from rollmesh.trainer.algorithms.base import Algorithm, Batches, Evaluation, Observe
from rollmesh.trainer.checkpoints import CheckpointState
from rollmesh.trainer.eval_metrics import summarise_losses, summarise_parts
from rollmesh.trainer.ownership import OwnedFiles

# Scoring sends this many rows at a time for each data-parallel replica. That keeps the replicas
# busy, and still lets the progress bar move.
_ROWS_PER_REPLICA = 32


class OfflineAlgorithm(Algorithm[Example]):
    main_metric = "loss"
    _replica: core.WeightReplica

    def __init__(
        self,
        recipe: Recipe,
        place: core.WorkerPool | ClusterSpec,
        earlier: ResumedChoices | None,
        *,
        trains: bool,
    ) -> None:
        super().__init__(Job(recipe, place, earlier, trains=trains), recipe)
        job = self.job
        self._scalar_head = recipe.algorithm == "reward"
        if self._scalar_head and not core.with_scalar_head(job.pretrained.model).transformers_class:
            raise InputError(
                f"transformers has no sequence classifier for {job.pretrained.config.model_type}, "
                "so it could not load the reward model. Start from a model of another family."
            )
        likelihood = "dft" if recipe.loss.kind == "dft" else "likelihood"
        kind = {"sft": likelihood, "dpo": "preference", "reward": "ranking"}[recipe.algorithm]
        self._loss_config = engine_settings.loss_config(job, kind)
        self._reference: dict[tuple[str, int], list[float]] = {}  # keyed by split and row number
        self._data = load_examples(recipe, job.tokenizer, job.max_positions, trains=trains)
        self._check_reference_tower()
        longest = max(each.longest for each in self._data.values())
        has_pairs = recipe.algorithm != "sft"
        # The planner takes one prompt length and one answer length. Choose them so that a sequence
        # has `longest` tokens, and a prompt with two answers as many as the largest pair.
        answer = (
            max(each.largest for each in self._data.values()) - longest
            if has_pairs
            else longest - 1
        )
        first = next(iter(self._data.values()))
        # The 1 is added because the planner leaves out an answer's last token.
        sizes = SequenceLengths(longest - answer, first.mean_prompt, answer + 1, first.mean_answer)
        job.tower.reserve_for(self._data.values(), recipe.batch.rows)
        plan_offline(job, recipe, sizes, trains=trains)

    @property
    def data(self) -> dict[str, RowDataset[Example]]:
        return dict(self._data)

    def prepare(
        self, files: OwnedFiles, batches: Batches[Example], check: Callable[[], None]
    ) -> None:
        """Scores each pair that DPO will use with the reference model, once for the whole run."""
        self.job.load_tower()
        if self.recipe.algorithm != "dpo":
            return
        log = run_files.REFERENCE
        wanted = {key: self._list_used(key, batches) for key in self._data}
        fingerprints = {key: data.fingerprint[:16] for key, data in self._data.items()}
        entries = [
            entry
            for entry in read_log(files.folder / log)
            if entry["data"] in fingerprints.values()
        ]
        files.write(log, to_json_lines(entries))
        known = {(entry["data"], entry["row"]): entry["logprobs"] for entry in entries}
        missing = {
            (fingerprints[key], row.number): row
            for key in self._data
            for row in wanted[key]
            if (fingerprints[key], row.number) not in known
        }
        for chunk in self._score_reference(missing, check):
            new = (
                {"data": data, "row": row, "logprobs": sums} for (data, row), sums in chunk.items()
            )
            files.append(log, to_json_lines(new))
            known |= chunk
        self._reference = {
            (key, row.number): known[fingerprints[key], row.number]
            for key in self._data
            for row in wanted[key]
        }

    def load(self, steps: int, checkpoint: Path | None, state: CheckpointState) -> None:
        trainable = self._load_trainable("", steps, checkpoint, state)
        if "eval" in self._data:
            self._replica = self.job.open_replica("score", trainable.engine_model)

    def load_for_evaluation(self, check: Callable[[], None]) -> None:
        job = self.job
        if self._scalar_head and not job.pretrained.model.scalar_head:
            raise InputError(
                f"model {job.settings.model} has no scalar head. Give a trained reward model."
            )
        job.load_tower()
        if self.recipe.algorithm == "dpo":
            rows = {("eval", row.number): row for row in self._data["eval"].rows}
            for chunk in self._score_reference(rows, check):
                self._reference |= chunk
        self._replica = job.open_replica(
            "score", job.load_frozen("score", "policy", job.pretrained)
        )

    def train(
        self,
        steps: range,
        batches: Batches[Example],
        hooks: core.ExecutionHooks,
        observe: Observe,
    ) -> None:
        def next_batch() -> core.Batch | None:
            number, rows = next(batches, (0, []))
            groups = self._list_groups("train", rows)
            if self.recipe.algorithm != "sft":
                _weigh_pairs(groups, self.recipe.loss.micro_batch_rows)
            return self.job.tower.make_batch(number, groups, _list_images(rows)) if rows else None

        callbacks = core.RunCallbacks(next_batch, hooks)
        core.run_offline(
            self.policy.engine_model,
            self._loss_config,
            engine_settings.update_schedule(self.recipe.batch),
            callbacks,
            observe,
        )

    def evaluate(self, hooks: core.ExecutionHooks) -> Evaluation:
        data = self._data["eval"]
        if self.recipe.algorithm != "sft":
            _weigh_pairs(self._list_groups("eval", data.rows), None)
        losses: dict[int, list[core.GroupLoss]] = {}
        with self.job.progress.bar("evaluating", len(data.rows)) as advance:
            for rows in data.batches(self._count_scored_rows("score")):
                groups = self.job.tower.encode(self._list_groups("eval", rows), _list_images(rows))
                measured = iter(
                    core.measure_losses(
                        self._replica,
                        core.Distribution(),
                        self._loss_config,
                        groups,
                        None,
                        hooks.poll,
                    )
                )
                losses |= {row.number: [next(measured) for _ in row.groups] for row in rows}
                advance(len(rows))
        self._replica.release()
        metrics = summarise_parts(
            losses,
            data.list_parts(),
            lambda rows: summarise_losses(itertools.chain(*rows)) | {"rows": len(rows)},
        )
        return Evaluation(metrics, [])

    def _check_reference_tower(self) -> None:
        """The reference gets the features that the policy's tower makes of an image."""
        data = next((each for each in self._data.values() if each.largest_image), None)
        reference = self.job.others.get("reference")
        if data and reference and not has_same_tower(reference, self.job.pretrained):
            raise InputError(
                f"{data.name} has images, but reference {reference.name} does not have the model's "
                "vision tower. Choose a reference that does, or train on text."
            )

    def _count_scored_rows(self, call: str) -> int:
        """Returns how many rows a call scores at a time."""
        rows = _ROWS_PER_REPLICA * self.job.plan.calls[call].mesh.shape.dp
        # The plan has room for the image features of a step's rows.
        return min(rows, self.recipe.batch.rows) if self.job.tower.is_loaded else rows

    def _list_used(self, key: str, batches: Batches[Example]) -> list[Example]:
        data = self._data[key]
        if key == "eval":
            return data.rows
        # A run that goes on beyond two epochs is taken to use every row.
        enough = itertools.islice(batches, 2 * data.count_batches(self.recipe.batch.rows))
        first = [row for _, batch in enough for row in batch]
        return first if next(batches, None) is None else data.rows

    def _score_reference(
        self, rows: dict[tuple[str, int], Example], check: Callable[[], None]
    ) -> Iterator[dict[tuple[str, int], list[float]]]:
        if not rows:
            return
        job = self.job
        job.progress.say(f"scoring {len(rows):,} pairs with the reference model")
        model = job.load_frozen("reference", "reference", job.reference)
        replica = job.open_replica("reference", model)
        keys, size = list(rows), self._count_scored_rows("reference")
        with job.progress.bar("scoring", len(keys)) as advance:
            for chunk in (keys[first : first + size] for first in range(0, len(keys), size)):
                pairs = [rows[key] for key in chunk]
                groups = job.tower.encode([row.groups[0] for row in pairs], _list_images(pairs))
                scores = core.score(replica, core.Distribution(), groups, check)
                yield {
                    key: [math.fsum(answer) for answer in pair]
                    for key, pair in zip(chunk, scores, strict=True)
                }
                advance(len(chunk))
        model.unload()

    def _list_groups(self, key: str, rows: Iterable[Example]) -> list[core.Group]:
        groups = []
        for row in rows:
            if sums := self._reference.get((key, row.number)):
                for sample, total in zip(row.groups[0].samples, sums, strict=True):
                    sample.reference_sum = total
            groups += row.groups
        return groups


def _weigh_pairs(pairs: list[core.Group], micro_batch_rows: int | None) -> None:
    """Gives each micro-batch of the pairs the same weight in their loss, whatever its size."""
    size = micro_batch_rows or max(1, len(pairs))
    parts = [pairs[first : first + size] for first in range(0, len(pairs), size)]
    for part in parts:
        chosen_tokens = sum(sum(pair.samples[0].mask) for pair in part)
        for sample in (sample for pair in part for sample in pair.samples):
            sample.weight = len(pairs) / (len(parts) * len(part))
            sample.mean_chosen_tokens = chosen_tokens / len(part)


def _list_images(rows: Iterable[Example]) -> list[Image]:
    return [image for row in rows for image in row.images]
