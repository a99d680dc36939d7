"""Checks that a step's time and memory grow no faster than the job needs.

Each case runs a job at its usual size, and then with one of its sizes multiplied by ten. The models
are small, so that the costs of attention and of the engine's own bookkeeping stand out.
"""

import argparse
import contextlib
import json
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

import rollmesh
from compare import print_table
from scaling_jobs import Job

T = TypeVar("T")

# The dense model has four of SmolLM2-135M's layers.
DENSE = Job(layers=4, hidden=576, intermediate=1536, heads=9, kv_heads=3, vocabulary=4096)
EXPERTS = Job(experts=16)
AGENTS = Job(rows=2, answer=16, turns=4)
IMAGES = Job(prompt=16, answer=16, images=1)
CASES = {
    "dense-rows": (DENSE, {"rows": 40}),
    "dense-prompt": (DENSE, {"prompt": 1000}),
    "dense-answer": (DENSE, {"answer": 640}),
    "experts-rows": (EXPERTS, {"rows": 40}),
    "experts-count": (EXPERTS, {"experts": 160}),
    "agents-episodes": (AGENTS, {"rows": 20}),
    "agents-turns": (AGENTS, {"turns": 40}),
    "images-rows": (IMAGES, {"rows": 40}),
    "images-count": (IMAGES, {"images": 10}),
    "images-pixels": (IMAGES, {"image_size": (1280, 512)}),
}
USUAL_STEPS_FACTOR = 3  # short steps vary more, so more of them are timed


class Cost(NamedTuple):
    seconds: float
    peak_gib: float


def read_peak_gib() -> float:
    """Returns the sum of the peaks of this process and its descendants.

    A descendant's shared pages count in proportion, since an agent's processes are forks.
    """
    own, total = psutil.Process(), 0
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error, OSError, IndexError):  # it may have ended
            status = Path(f"/proc/{process.pid}/status").read_text()
            memory = process.memory_full_info()
            total += 1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0])
            total -= 0 if process == own else memory.rss - memory.pss
    return total / 2**30


class Meter(rollmesh.Callback):
    """Times each step after the first. Unlike `step_seconds`, that includes writing its logs."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.peak_gib = self._began = 0.0

    def on_step_end(self, state: rollmesh.RunState, metrics: Any, samples: Any) -> None:
        if state.step > 1:
            self.seconds.append(time.perf_counter() - self._began)
        if metrics.get("failed_rewards"):
            sys.exit("an episode or a reward has failed, so the step has done less than its job")
        if state.step == state.steps:
            self.peak_gib = read_peak_gib()
            print(json.dumps(metrics), file=sys.stderr)
        self._began = time.perf_counter()


def train(recipe: Path, overrides: list[str]) -> Cost:
    """The time is a mean. A minimum would favour short steps, which can fall entirely into a moment
    when the machine is otherwise idle."""
    meter = Meter()
    rollmesh.Trainer.from_recipe(recipe, overrides, callbacks=meter).train()
    return Cost(statistics.mean(meter.seconds), meter.peak_gib)


def call_in_new_process(function: Callable[..., T], *args: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(function, *args).result()


def measure(job: Job, steps: int, overrides: list[str]) -> Cost:
    with tempfile.TemporaryDirectory() as name:
        recipe, own = job.write(Path(name), 1 + steps)
        return call_in_new_process(train, recipe, own + overrides)


def compare_sizes(case: str, steps: int, overrides: list[str]) -> str:
    """Each case runs the usual job anew, so that both sizes see the same background load."""
    job, changes = CASES[case]
    larger = job._replace(**changes)
    usual = measure(job, USUAL_STEPS_FACTOR * steps, overrides)
    large = measure(larger, steps, overrides)
    return (
        f"`{case}` | {usual.seconds:.2f} | {large.seconds:.2f} | "
        f"{large.seconds / usual.seconds:.1f}x | {larger.multiply_adds / job.multiply_adds:.1f}x | "
        f"{usual.peak_gib:.2f} | {large.peak_gib - usual.peak_gib:.2f} | {larger.gib - job.gib:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="key=value")
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=[*dict.fromkeys(case.partition("-")[0] for case in CASES), *CASES],
        default=CASES,
        metavar="CASE",
        help="any of %(choices)s",
    )
    parser.add_argument("--steps", type=int, default=2, help="the timed steps of a large job")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    # The imports take longer than most of the runs, so the runs share them.
    multiprocessing.set_forkserver_preload(
        ["rollmesh.trainer.training_loop", "transformers.modeling_utils"]
    )
    print_table(
        "Case | Usual seconds | Large seconds | Growth in time | Growth in FLOPs | "
        "Usual peak GiB | Added GiB | Added GiB that the job needs",
        (
            compare_sizes(case, args.steps, args.overrides)
            for case in CASES
            if case.startswith(tuple(args.cases))
        ),
    )


if __name__ == "__main__":
    main()
