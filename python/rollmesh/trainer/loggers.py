"""Sends metrics to TensorBoard and Weights & Biases, and spans to a Perfetto timeline."""

import contextlib
import hashlib
import importlib.util
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rollmesh._engine import core
from rollmesh.config.recipe import Recipe
from rollmesh.errors import InputError, secrets
from rollmesh.system import files
from rollmesh.trainer import run_files
from rollmesh.trainer.callbacks import Callback, Metrics, RunState
from rollmesh.trainer.ownership import OwnedFiles
from rollmesh.user_code.callables import find_secrets

Log = Callable[[int, Mapping[str, float]], None]


def check_loggers(recipe: Recipe) -> None:
    for name in recipe.loggers:
        if not importlib.util.find_spec(name):
            raise InputError(f"`loggers` names {name}, which is missing. Run `pip install {name}`.")


class MetricsLogger(Callback):
    """Passes the finite numbers of each step and each evaluation to `write`."""

    def __init__(self, write: Log) -> None:
        self._write = write

    def on_step_end(self, state: RunState, metrics: Metrics, samples: list[dict[str, Any]]) -> None:
        self._log(state.step, {key: value for key, value in metrics.items() if key != "step"})

    def on_evaluate(self, state: RunState, metrics: Metrics) -> None:
        self._log(state.step, {f"eval/{key}": value for key, value in metrics.items()})

    def _log(self, step: int, metrics: Metrics) -> None:
        numbers = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
        self._write(step, {key: value for key, value in numbers.items() if math.isfinite(value)})


@contextlib.contextmanager
def open_loggers(recipe: Recipe, resumed_step: int) -> Iterator[list[Callback]]:
    openers = {"tensorboard": _open_tensorboard, "wandb": _open_wandb}
    with contextlib.ExitStack() as stack:
        yield [
            MetricsLogger(stack.enter_context(openers[name](recipe, resumed_step)))
            for name in set(recipe.loggers)
        ]


@contextlib.contextmanager
def _open_tensorboard(recipe: Recipe, resumed_step: int) -> Iterator[Log]:
    """Yields a function that appends metrics to a new TensorBoard event file.

    Torch's `SummaryWriter` is not used, since its thread would report a full disk with a traceback.
    """
    events: Any = importlib.import_module("tensorboard.compat.proto.event_pb2")
    records: Any = importlib.import_module("tensorboard.summary.writer.record_writer")
    folder = recipe.output / "tensorboard"
    folder.mkdir(exist_ok=True)
    # TensorBoard reads a folder's files in the order of their names.
    path = folder / f"events.out.tfevents.{time.time():.6f}.{files.new_tag()}"

    def write(**fields: object) -> None:
        with files.writing(path), path.open("ab") as file:
            event = events.Event(wall_time=time.time(), **fields)
            records.RecordWriter(file).write(event.SerializeToString())

    def log(step: int, metrics: Mapping[str, float]) -> None:
        values = [{"tag": key, "simple_value": value} for key, value in metrics.items()]
        write(step=step, summary={"value": values})

    write(file_version="brain.Event:2")
    # This event makes TensorBoard hide what earlier starts logged from that step on.
    write(step=resumed_step + 1, session_log={"status": events.SessionLog.START})
    yield log


@contextlib.contextmanager
def _open_wandb(recipe: Recipe, resumed_step: int) -> Iterator[Log]:
    import wandb

    # The same folder gives the same id, so that a resumed run continues its curves.
    identity = hashlib.sha256(f"{recipe.output} {recipe.output.stat().st_ino}".encode())
    # wandb stores and uploads the command line, so the secrets are taken out of that.
    known = find_secrets(recipe)
    arguments, sys.argv = sys.argv, [known.hide(secrets.hide_setting(each)) for each in sys.argv]
    try:
        run = wandb.init(
            dir=recipe.output,
            name=recipe.output.name,
            id=identity.hexdigest()[:16],
            resume="allow",
            config=secrets.redact(recipe.model_dump(mode="json")),
            allow_val_change=True,
            # wandb's links, such as latest-run, would replace those of the user's other runs.
            settings=wandb.Settings(symlink=False),
        )
    except wandb.Error as error:
        raise InputError(f"wandb did not start: {error} Or set WANDB_MODE=offline.") from None
    finally:
        sys.argv = arguments
    with run:
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({"step": step, **metrics})


class TraceWriter:
    """Writes trace.json as the run goes. Perfetto can open the file even if the run is killed."""

    def __init__(self, owned: OwnedFiles, pool: core.WorkerPool) -> None:
        self.trace = core.Trace()
        pool.trace_into(self.trace)
        names = ["controller", *(f"worker {rank}" for rank in range(pool.size))]
        self._owned = owned
        lanes = (
            {"ph": "M", "pid": 0, "tid": lane, "name": "thread_name", "args": {"name": name}}
            for lane, name in enumerate(names)
        )
        owned.append(run_files.TRACE, "[" + ",\n".join(map(json.dumps, lanes)))

    def flush(self) -> None:
        lines = []
        for span in self.trace.take():
            times = {
                "ts": round(span.start * 1e6, 1),
                "dur": round((span.end - span.start) * 1e6, 1),
            }
            event = {"ph": "X", "pid": 0, "tid": span.lane, "name": span.name, **times}
            lines.append(f",\n{json.dumps(event)}")
        self._owned.append(run_files.TRACE, "".join(lines))

    def close(self) -> None:
        self.flush()
        self._owned.append(run_files.TRACE, "]\n")
