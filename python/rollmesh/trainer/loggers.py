"""Sends metrics and samples to TensorBoard and Weights & Biases, and spans to a timeline."""

import contextlib
import hashlib
import html
import importlib.util
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rollmesh._engine import core
from rollmesh.config.recipe import Recipe
from rollmesh.errors import InputError, secrets
from rollmesh.system import files, run_files
from rollmesh.trainer.callbacks import Callback, Metrics, RunState
from rollmesh.trainer.ownership import OwnedFiles
from rollmesh.trainer.sample_tables import LoggedSample, pick_groups, to_cells
from rollmesh.user_code.callables import find_secrets

_TABLE_GROUPS = 4
_TABLE_SAMPLES_PER_GROUP = 4
_SECONDS_BETWEEN_TABLES = 60


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[str | float | None]]


Log = Callable[[int, Mapping[str, float | Table]], None]


def check_loggers(recipe: Recipe) -> None:
    for name in recipe.loggers:
        if not importlib.util.find_spec(name):
            raise InputError(f"`loggers` names {name}, which is missing. Run `pip install {name}`.")


class MetricsLogger(Callback):
    """Passes `write` the finite numbers of each step and each evaluation, and tables of samples.

    Every evaluation has a table, as do the first step and the last. Other steps have one a minute.
    """

    def __init__(self, write: Log, clock: Callable[[], float] = time.monotonic) -> None:
        self._write = write
        self._clock = clock
        self._next_table_at = -math.inf

    def on_step_end(self, state: RunState, metrics: Metrics, samples: list[dict[str, Any]]) -> None:
        is_table_due = self._clock() >= self._next_table_at or state.step == state.steps
        if is_table_due:
            self._next_table_at = self._clock() + _SECONDS_BETWEEN_TABLES
        self._log(state.step, "", metrics, samples if is_table_due else [])

    def on_evaluate(self, state: RunState, metrics: Metrics) -> None:
        self._log(state.step, "eval/", metrics, state.eval_samples)

    def _log(
        self, step: int, prefix: str, metrics: Metrics, samples: Sequence[LoggedSample]
    ) -> None:
        values: dict[str, float | Table] = {
            prefix + key: value
            for key, value in metrics.items()
            if key != "step" and isinstance(value, int | float) and math.isfinite(value)
        }
        if samples:
            values[f"{prefix}completions"] = _make_table(samples)
        self._write(step, values)


def _make_table(samples: Sequence[LoggedSample]) -> Table:
    groups = pick_groups(samples, _TABLE_GROUPS, _TABLE_SAMPLES_PER_GROUP)
    rows = [to_cells(sample) for group in groups for sample in group]
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = [key for key in keys if any(row.get(key) is not None for row in rows)]
    return Table(columns, [[row.get(key) for key in columns] for row in rows])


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
    """Yields a function that appends values to a new TensorBoard event file.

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

    def encode(value: float | Table) -> dict[str, object]:
        if not isinstance(value, Table):
            return {"simple_value": value}
        return {
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": "DT_STRING", "string_val": [_to_html(value).encode()]},
        }

    def log(step: int, values: Mapping[str, float | Table]) -> None:
        entries = [{"tag": key, **encode(value)} for key, value in values.items()]
        write(step=step, summary={"value": entries})

    write(file_version="brain.Event:2")
    # This event makes TensorBoard hide what earlier starts logged from that step on.
    write(step=resumed_step + 1, session_log={"status": events.SessionLog.START})
    yield log


def _to_html(table: Table) -> str:
    """TensorBoard renders text as Markdown, except inside a block of HTML such as this table."""

    def escape(cell: str | float | None) -> str:
        text = "" if cell is None else cell if isinstance(cell, str) else f"{cell:.4g}"
        return html.escape(text).expandtabs(4).replace("  ", "&nbsp; ").replace("\n", "<br>")

    def write_row(tag: str, cells: Sequence[str | float | None]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(write_row("td", row) for row in table.rows)
    return f"<table><thead>{write_row('th', table.columns)}</thead><tbody>{body}</tbody></table>"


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

    def encode(value: float | Table) -> object:
        return wandb.Table([*value.columns], value.rows) if isinstance(value, Table) else value

    def log(step: int, values: Mapping[str, float | Table]) -> None:
        sent = {
            key: encode(value)
            for key, value in values.items()
            if recipe.upload_samples or not isinstance(value, Table)
        }
        run.log({"step": step, **sent})

    with run:
        run.define_metric("*", step_metric="step")
        yield log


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
