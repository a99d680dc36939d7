"""Times recipes under each placement that two workers allow, and as one worker with all cores."""

import contextlib
import json
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollmesh.config.recipe_file import load_recipe
from rollmesh.distributed.launch import Workers, open_workers
from rollmesh.system.json_lines import read_log
from rollmesh.trainer.training_loop import run_training

ALONE = "one worker"
# The layouts of `train` and `generate`. The planner chooses everything else. Recomputing, sharding
# and an idle worker are left out, since they only add work to one of these or take a core from it.
LAYOUTS = {
    "dp 2": ({"dp": 2}, {"dp": 2}),
    "tp 2": ({"tp": 2}, {"tp": 2}),
    "pp 2": ({"pp": 2}, {"pp": 2}),
    "apart": ({"workers": [0]}, {"workers": [1]}),
}
PLACEMENTS_HEADER = " | ".join(
    ["Recipe", "One worker", *LAYOUTS, "Chosen for two workers", "Its loss", "Loss of one worker"]
)
# A placement that takes this many times as long as a chosen one is not slower merely by chance.
CLEARLY_SLOWER = 1.1


def run(recipe: Path, workers: Workers, placement: object, steps: int) -> tuple[list[float], Any]:
    """Returns the times of `steps` steps after the first, and the placement that they ran under."""
    # Under `max_staleness`, nothing is generated during the last steps, so they are not timed.
    total = 1 + steps + load_recipe(recipe).max_staleness
    with tempfile.TemporaryDirectory() as name:
        overrides = [f"output={name}", f"steps={total}", f"workers={workers.pool.size}"]
        # `auto` drops the recipe's own placement, into which the new one would be merged.
        overrides += ["placement=auto", f"placement={json.dumps(placement)}"]
        settings = load_recipe(recipe, overrides)
        run_training(settings, workers, saves=False)
        seconds = [step["step_seconds"] for step in read_log(Path(name, "metrics.jsonl"))]
        return seconds[1 : 1 + steps], json.loads(Path(name, "plan.json").read_text())["placement"]


def name_layout(placement: Mapping[str, Mapping[str, Any]]) -> str:
    """Returns the key of `LAYOUTS` that a plan follows, or else a description of its own."""
    calls = [placement[name] for name in ("train", "generate") if name in placement]
    if {tuple(call["workers"]) for call in calls} == {(0,), (1,)}:
        return "apart"
    names = (
        next((f"{axis} 2" for axis in ("dp", "tp", "pp") if call[axis] == 2), "one of two")
        for call in calls
    )
    return " and ".join(dict.fromkeys(names))


class Comparison:
    """One recipe's steps under each placement. A step has the same rows and seed under all of them,
    and its shortest time counts."""

    def __init__(self, recipe: Path, one: Workers, two: Workers, steps: int) -> None:
        self._recipe, self._steps = recipe, steps
        times, placement = run(recipe, two, "auto", steps)
        self._chosen = name_layout(placement)
        self._times = {self._chosen: [times]}
        # The planner's own plan stands for the layout that it has chosen.
        self._setups: dict[str, tuple[Workers, object]] = {
            ALONE: (one, "auto"),
            self._chosen: (two, "auto"),
        }
        for name, (train, generate) in LAYOUTS.items():
            if "generate" in placement:
                self._setups.setdefault(name, (two, {"train": train, "generate": generate}))
            elif name != "apart":
                self._setups.setdefault(name, (two, {"train": train}))

    def measure(self, rounds: int) -> None:
        """After the first round, only the placements that could change a loss take turns."""
        for number in range(rounds):
            for name in self._list_contenders() if number else self._setups:
                if len(times := self._times.setdefault(name, [])) <= number:
                    times.append(run(self._recipe, *self._setups[name], self._steps)[0])

    def describe(self) -> str:
        seconds = self._find_seconds()
        cells = [f"{seconds[name]:.2f}" if name in seconds else "" for name in (ALONE, *LAYOUTS)]
        own = "" if self._chosen in LAYOUTS else f", {seconds[self._chosen]:.2f}"
        losses = (
            f"{seconds[chosen] / min(seconds[name] for name in field) - 1:.0%}"
            for chosen, field in self._list_fields().items()
        )
        return " | ".join([self._recipe.stem, *cells, self._chosen + own, *losses])

    def _find_seconds(self) -> dict[str, float]:
        return {
            name: statistics.fmean(map(min, zip(*runs, strict=True)))
            for name, runs in self._times.items()
        }

    def _list_fields(self) -> dict[str, list[str]]:
        """Returns what `workers: 2` and `workers: auto` choose, each with what it must match."""
        names = list(self._setups)
        return {self._chosen: [name for name in names if name != ALONE], ALONE: names}

    def _list_contenders(self) -> list[str]:
        seconds, names = self._find_seconds(), set()
        for chosen, field in self._list_fields().items():
            limit = CLEARLY_SLOWER * min(seconds[name] for name in field)
            if len(close := {chosen, *(name for name in field if seconds[name] < limit)}) > 1:
                names |= close
        return sorted(names)


def compare_placements(recipes: Sequence[Path], steps: int, rounds: int) -> Iterator[str]:
    """Yields a row of the table for each recipe. The workers start only once."""
    with contextlib.ExitStack() as stack:
        one, two = (
            Workers(stack.enter_context(open_workers(settings, None)).pool)
            for settings in (
                load_recipe(recipes[0], [f"workers={count}", "placement=auto"]) for count in (1, 2)
            )
        )
        for recipe in recipes:
            comparison = Comparison(recipe, one, two, steps)
            comparison.measure(rounds)
            yield comparison.describe()
