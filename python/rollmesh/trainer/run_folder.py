"""Writes a run's files in `output`, and decides whether a new start may resume from them."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from rollmesh.config.placement import PlacementConfig
from rollmesh.config.recipe import Recipe
from rollmesh.config.recipe_file import dump_recipe
from rollmesh.distributed.logs import LogFolder
from rollmesh.errors import InputError
from rollmesh.models.model_files import PROCESSOR_FILES, SMALL_FILES
from rollmesh.models.run_models import find_model
from rollmesh.planning.job import Job, ResumedChoices
from rollmesh.planning.measurements import StepWork, find_measurements
from rollmesh.planning.plan_summary import describe_plan, read_placement
from rollmesh.system import run_files
from rollmesh.system.json_lines import read_log, to_json_lines
from rollmesh.system.progress import Progress
from rollmesh.trainer import checkpoints, format_1, run_inputs, run_settings
from rollmesh.trainer.algorithms.base import Algorithm, Evaluation
from rollmesh.trainer.ownership import FORMAT_VERSION, ForeignFileError, OwnedFiles
from rollmesh.trainer.report.page import check_page_path, write_report

# The files that `from_pretrained` reads. One that the run did not write would change or replace the
# saved model.
_MODEL_FILES = (
    *SMALL_FILES,
    *PROCESSOR_FILES,
    "model*.safetensors*",
    "adapter_config.json",
    "adapter_model.*",
)
_LINE_START = re.compile(rb'\{"step": (\d+)[,}]')


class _RunRecord(BaseModel):
    """What the manifest holds about the run."""

    recipe: dict[str, Any]
    inputs: run_inputs.RunInputs
    workers: int
    placement: PlacementConfig | None
    planned_work: StepWork | None = None  # as in `ResumedChoices`
    code: list[run_inputs.CodeVersion] = []
    # The step and the dtype of the results, once they are completely written.
    model: tuple[int, str] | None = None
    # The step at which the latest start ended by itself. A run that is being extended has none.
    final_step: int | None = None


class RunFolder:
    """A run's `output` folder. As a context manager, it locks the folder against other runs."""

    def __init__(self, recipe: Recipe) -> None:
        self.path = recipe.output
        # The folders that the run writes at its end. `begin` drops model/ for a quantised base.
        self.results = [run_files.MODEL, run_files.ADAPTER] if recipe.lora else [run_files.MODEL]
        self._dtype = recipe.save_dtype
        self._recipe = recipe
        self._progress = Progress()
        self._earlier: _RunRecord | None = None

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}. Choose another `output`.") from None
        try:
            self._claim()
        except BaseException:
            os.close(self._lock)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.files.close(run_files.WORKER_LOGS)
        with contextlib.suppress(OSError):
            self.path.rmdir()  # succeeds only if the run has written nothing
        os.close(self._lock)

    @property
    def worker_logs(self) -> LogFolder:
        return LogFolder(
            self.path / run_files.WORKER_LOGS,
            lambda name, data: self.files.append(f"{run_files.WORKER_LOGS}/{name}", data),
        )

    def read_earlier_choices(self, workers: int) -> ResumedChoices | None:
        """Returns what the earlier start chose, or None for a new run.

        The placement is kept unless the user has asked for another. Newly measured speeds could
        lead to another plan, which would round differently.
        """
        if not (record := self._earlier):
            return None
        keeps_plan = record.workers == workers and run_settings.asks_for_same_plan(
            Recipe.model_validate(record.recipe), self._recipe
        )
        inputs, train = record.inputs, record.placement and record.placement.train
        return ResumedChoices(
            record.placement if keeps_plan else None,
            inputs.dtype,
            inputs.started,
            inputs.commits,
            inputs.model_impl,
            inputs.sequence_limit,
            record.planned_work,
            find_measurements(self.path),
            tp=(train and train.tp) or 1,
        )

    def begin(
        self,
        algorithm: Algorithm[Any],
        state: checkpoints.CheckpointState,
        steps: int,
        forecast: Mapping[str, Any],
        *,
        is_restart: bool,
    ) -> None:
        """Refuses changed inputs, and records the inputs, the plan and the recipe. The run is about
        to go from `state` to step `steps`. `forecast` has further sections for plan.json."""
        job, earlier, step = algorithm.job, self._earlier, state.step
        if job.pretrained.quantization:  # a merged float model would be several times its size
            self.results, self._dtype = [run_files.ADAPTER], "float32"
        inputs = run_inputs.read_inputs(algorithm)
        changes = run_inputs.compare_inputs(earlier.inputs, inputs, self._recipe) if earlier else []
        if not changes and state.data_fingerprint != algorithm.data["train"].fingerprint:
            self._check_changed_tokens(state)
        if changes and (step or is_restart):
            raise self._refusal(changes)
        # An earlier start that recorded no models was of format 1.
        if earlier and not earlier.inputs.models and self._recipe.lora:
            format_1.check_base(job, self.path, scalar_head=self._recipe.algorithm == "reward")
        code = run_inputs.read_code(algorithm, step + 1)
        self._record = _RunRecord(
            recipe=run_settings.to_store(self._recipe),
            inputs=inputs,
            workers=job.workers,
            placement=read_placement(job.plan),
            planned_work=job.planned_work,
            code=run_inputs.add_version(earlier.code if earlier else [], code),
            # A step beyond the checkpoint is trained again, and may get other weights.
            model=earlier.model if earlier and earlier.model and earlier.model[0] <= step else None,
        )
        if step < steps or not self.has_results(self.model_step or steps):
            self._require_results()

        if changes:
            self._progress.say(f"{'; '.join(changes)}. No step was saved, so the run starts again.")
            self.files.remove(run_files.REFERENCE)
        if step and earlier and (edited := run_inputs.list_edited(earlier.code, code)):
            self._progress.warn(
                f"the code in {', '.join(edited)} has changed since the run last started. It "
                f"applies from step {step + 1}, as {run_files.MANIFEST} records."
            )
        self._store_record()
        self.files.remove_leftovers()
        if earlier and not earlier.inputs.models:
            format_1.remove_leftovers(self.path)
        self.write_unless_edited(run_files.PLAN, _format_plan(job, forecast))
        recipe = dump_recipe(self._recipe, continues_adapter=bool(job.pretrained.adapter))
        self.write_unless_edited(run_files.RECIPE, recipe)

    def update_plan(self, job: Job, forecast: Mapping[str, Any]) -> None:
        """Renews plan.json, unless the user has edited it. The run does not depend on that file, so
        a full disk is left for the next log or checkpoint to report."""
        with contextlib.suppress(OSError, ForeignFileError):
            self.files.write(run_files.PLAN, _format_plan(job, forecast))

    def record_placement(self, job: Job) -> None:
        """Makes the job's present placement the one that the run resumes with."""
        self._record.placement = read_placement(job.plan)
        self._store_record()

    def _check_changed_tokens(self, state: checkpoints.CheckpointState) -> None:
        """Handles training data whose tokens have changed although no recorded input has. It warns
        for a run of format 1 with unchanged files, and refuses otherwise."""
        newest = self.checkpoints.path(state.step)
        if state.format_version == 1 and format_1.has_same_files(self._recipe, newest):
            self._progress.warn(
                "this version of Rollmesh turns the rows of `data.train` into other tokens than "
                f"the run had up to step {state.step}. `rollmesh data` shows the new ones."
            )
            return
        hint = "" if self._recipe.lora else f" With `model={newest}`, it has these weights."
        raise InputError(
            f"{self.path} holds a run to resume, but the prompts of `data.train` have changed, or "
            "the way in which Rollmesh turns them into tokens has. Undo that, or start a run with "
            f"another `output`.{hint}"
        )

    def _refusal(self, changes: Iterable[str]) -> InputError:
        return InputError(
            f"{self.path} holds a run to resume, but {'; '.join(changes)}. Undo that, or choose "
            "another `output`."
        )

    def rewind(self, step: int) -> None:
        """Cuts the logs back to `step`, so that each step appears once."""
        for name in run_files.STEP_LOGS:
            if (self.path / name).exists():
                self.files.cut(name, _measure_log(self.path / name, step) if step else 0)
            elif name in (run_files.SAMPLES, run_files.METRICS):
                if step:
                    self._progress.warn(
                        f"{self.path / name} is gone. It begins at step {step + 1}."
                    )
                self.files.write(name, "")

    def add_step(
        self, samples: Iterable[Mapping[str, object]], metrics: Mapping[str, float]
    ) -> None:
        self.files.append(run_files.SAMPLES, to_json_lines(samples))
        self.files.append(run_files.METRICS, to_json_lines([metrics]))

    def add_evaluation(self, step: int, result: Evaluation) -> None:
        if result.samples:
            lines = to_json_lines({"step": step, **each} for each in result.samples)
            self.files.append(run_files.EVAL_SAMPLES, lines)
        self.files.append(run_files.EVALUATIONS, to_json_lines([{"step": step, **result.metrics}]))

    def evaluations(self) -> dict[int, dict[str, Any]]:
        return {entry["step"]: entry for entry in read_log(self.path / run_files.EVALUATIONS)}

    @property
    def model_step(self) -> int | None:
        """The step that the results have been written for, if they are still there."""
        names = (name for folder in self.results for name in self.files.listed(folder))
        is_whole = all((self.path / name).exists() for name in names)
        return self._record.model[0] if self._record.model and is_whole else None

    def has_results(self, step: int) -> bool:
        return self.model_step == step and self._record.model == (step, self._dtype)

    def write_results(
        self, job: Job, step: int, fill: Mapping[str, Callable[[Path], None]]
    ) -> None:
        """Writes the `results`, unless they are up to date. `fill` has the function that writes
        each."""
        if self.has_results(step):
            for name in (name for folder in self.results for name in self.files.listed(folder)):
                if not self.files.owns(name):
                    self._progress.warn(
                        f"{self.path / name} has been changed since the run wrote it, and stays "
                        "as it is. To get the run's own back, move it away and repeat the command."
                    )
            return
        # Merging reads the base weights again.
        if self._recipe.lora and run_files.MODEL in self.results:
            now = run_inputs.read_model(job, self._recipe.model)
            if changes := list(run_inputs.compare_models(self._record.inputs.models[0], now)):
                raise self._refusal(changes)
        self._require_results()
        self._record.model = None
        self._store_record()
        for name in self.results:
            with self.files.write_folder(name) as folder:
                fill[name](folder)
        self._record.model = (step, self._dtype)
        self._store_record()

    def record_end(self, step: int) -> None:
        self._record.final_step = step
        self._store_record()

    def write_report(self) -> None:
        if next(read_log(self.path / run_files.METRICS), None):
            try:
                write_report([self.path], self.path / run_files.REPORT)
            except ForeignFileError as error:
                self._progress.warn(str(error))

    def write_unless_edited(self, name: str, text: str) -> bool:
        """Writes a file that only describes the run, unless the user has edited it. Returns whether
        it wrote the file."""
        if self.files.is_foreign(name):
            self._progress.warn(
                f"{self.path / name} is not as the run wrote it, so the run leaves it alone. Move "
                "it away to have it kept up to date."
            )
            return False
        self.files.write(name, text)
        return True

    def _store_record(self) -> None:
        self.files.record = self._record.model_dump(mode="json")
        self.files.save()

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another run is using {self.path}. Choose another `output`."
            ) from None
        if not os.access(self.path, os.W_OK):
            raise InputError(f"{self.path} cannot be written to. Choose another `output`.")
        self.files = OwnedFiles(self.path)
        self.checkpoints = checkpoints.CheckpointManager(self.files)
        if not self.files.has_manifest:
            self._adopt_format_1()
        self._refuse_own_model_as_input()
        for name in (*self.results, run_files.CHECKPOINTS, *self._recipe.loggers):
            if os.path.lexists(path := self.path / name) and not path.is_dir():
                kind = "a link that leads to no folder" if path.is_symlink() else "a file"
                raise InputError(
                    f"{path} is {kind}, and the run needs a folder there. Move it away, or choose "
                    "another `output`."
                )
        if not self.files.record:
            self._require_free_names()
            return
        self.files.require([*run_files.STEP_LOGS, run_files.REFERENCE])
        result = run_files.MODEL if self.files.listed(run_files.MODEL) else run_files.ADAPTER
        has_result = any((self.path / name).exists() for name in self.files.listed(result))
        if has_result and not self.checkpoints.exist():
            raise InputError(
                f"{self.path} already holds {result}, and no checkpoint to resume from. Choose "
                "another `output`, or move it away."
            )
        logs = (read_log(self.path / name) for name in (run_files.METRICS, run_files.REFERENCE))
        if self.checkpoints.exist() or any(next(log, None) for log in logs):
            self._earlier = record = _RunRecord.model_validate(self.files.record)
            resolved = {
                "dtype": record.inputs.dtype,
                "model_impl": record.inputs.model_impl,
                "revision": record.inputs.commits.get(self._recipe.model),
            }
            earlier = Recipe.model_validate(record.recipe)
            if changes := run_settings.list_changes(earlier, self._recipe, resolved):
                raise self._refusal(changes)

    def _adopt_format_1(self) -> None:
        if old := format_1.read_run(self.path):
            format_1.adopt_files(self.files, old.recipe)
            self.files.record = _RunRecord(
                recipe=run_settings.to_store(old.recipe),
                inputs=old.inputs,
                workers=old.workers,
                placement=old.placement,
            ).model_dump(mode="json")

    def _require_free_names(self) -> None:
        """Refuses a new run if the folder already has a file under a name that the run will
        write."""
        taken = self.path.glob(run_files.ANY_CHECKPOINT)
        self.files.require(
            [*run_files.LISTED, *(f"{run_files.CHECKPOINTS}/{path.name}" for path in taken)]
        )
        self._require_results()
        check_page_path(self.path / run_files.REPORT, "Choose another `output`, or move it away.")

    def _require_results(self) -> None:
        for folder in self.results:
            found = (path for name in _MODEL_FILES for path in (self.path / folder).glob(name))
            names = [str(path.relative_to(self.path)) for path in found]
            self.files.require([*names, *self.files.listed(folder)])

    def _refuse_own_model_as_input(self) -> None:
        recipe, folder = self._recipe, self.path.resolve()
        models = [
            ("model", recipe.model),
            *recipe.other_models.items(),
            *(("reward.model", each.model) for each in recipe.reward),
        ]
        for key, name in models:
            written = (folder / each for each in (*self.results, run_files.CHECKPOINTS))
            path = Path(find_model(name)).resolve() if name and os.path.isabs(name) else None
            if path and any(path.is_relative_to(each.resolve()) for each in written):
                raise InputError(
                    f"`{key}` is {name}, which is where a run in {self.path} saves its own. Choose "
                    "another `output`."
                )


def _format_plan(job: Job, forecast: Mapping[str, Any]) -> str:
    plan = {"format_version": FORMAT_VERSION, **describe_plan(job), **forecast}
    return json.dumps(plan, indent=2) + "\n"


def _measure_log(path: Path, step: int) -> int:
    """Returns the bytes in the log's lines up to `step`. It stops early at a damaged line."""
    size = 0
    with path.open("rb") as log:
        for line in log:
            start = _LINE_START.match(line)
            if not start or int(start[1]) > step or not line.endswith(b"\n"):
                break
            size += len(line)
    return size
