"""Sends metrics to TensorBoard and Weights & Biases, and spans to a Perfetto timeline."""

import contextlib
import hashlib
import importlib.util
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.recipe import Recipe

Log = Callable[[int, Mapping[str, float]], None]


def check_loggers(recipe: Recipe) -> None:
    for name in recipe.loggers:
        if not importlib.util.find_spec(name):
            raise InputError(f"`loggers` names {name}, which is missing. Run `pip install {name}`.")


@contextlib.contextmanager
def open_loggers(
    recipe: Recipe, resumed_step: int
) -> Iterator[Callable[[int, Mapping[str, object]], None]]:
    openers = {"tensorboard": _open_tensorboard, "wandb": _open_wandb}
    with contextlib.ExitStack() as stack:
        logs = [
            stack.enter_context(openers[name](recipe, resumed_step)) for name in set(recipe.loggers)
        ]

        def log(step: int, metrics: Mapping[str, object]) -> None:
            numbers = {
                key: value
                for key, value in metrics.items()
                if key != "step" and isinstance(value, int | float) and math.isfinite(value)
            }
            for each in logs:
                each(step, numbers)

        yield log


@contextlib.contextmanager
def _open_tensorboard(recipe: Recipe, resumed_step: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(recipe.output / "tensorboard", purge_step=resumed_step + 1) as writer:

        def log(step: int, metrics: Mapping[str, float]) -> None:
            for key, value in metrics.items():
                writer.add_scalar(key, value, step)

        yield log


@contextlib.contextmanager
def _open_wandb(recipe: Recipe, resumed_step: int) -> Iterator[Log]:
    import wandb

    # The same folder gives the same id, so that a resumed run continues its curves.
    identity = hashlib.sha256(f"{recipe.output} {recipe.output.stat().st_ino}".encode())
    try:
        run = wandb.init(
            dir=recipe.output,
            name=recipe.output.name,
            id=identity.hexdigest()[:16],
            resume="allow",
            config=recipe.model_dump(mode="json"),
            allow_val_change=True,
        )
    except wandb.Error as error:
        raise InputError(f"wandb did not start: {error} Or set WANDB_MODE=offline.") from None
    with run:
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({"step": step, **metrics})


class Timeline:
    """trace.json, written as the run goes. Perfetto opens it even if the run is killed."""

    def __init__(self, path: Path, pool: core.Pool) -> None:
        self.trace = core.Trace()
        pool.trace_into(self.trace)
        names = ["controller", *(f"worker {rank}" for rank in range(pool.size))]
        self._file = path.open("w", encoding="utf-8")
        lanes = (
            {"ph": "M", "pid": 0, "tid": lane, "name": "thread_name", "args": {"name": name}}
            for lane, name in enumerate(names)
        )
        self._file.write("[" + ",\n".join(map(json.dumps, lanes)))

    def flush(self) -> None:
        for span in self.trace.take():
            times = {
                "ts": round(span.start * 1e6, 1),
                "dur": round((span.end - span.start) * 1e6, 1),
            }
            event = {"ph": "X", "pid": 0, "tid": span.lane, "name": span.name, **times}
            self._file.write(f",\n{json.dumps(event)}")
        self._file.flush()

    def close(self) -> None:
        with self._file:
            self.flush()
            self._file.write("]\n")
