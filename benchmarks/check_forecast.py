"""Runs varied recipes, and compares each run's forecasts with its real time. With --placements, it
compares the placements that Rollmesh chooses with the alternatives instead."""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import rollmesh
from compare import print_table
from forecast_placements import PLACEMENTS_HEADER, compare_placements
from forecast_recipes import RECIPES, write_inputs, write_recipe
from rollmesh.config.recipe_file import load_recipe
from rollmesh.trainer.dry_run import run_plan

# These have the steps of grpo, so comparing their placements would show nothing new.
LIKE_GRPO = ("evaluation", "checkpoints", "two-workers")


class Forecasts(rollmesh.Callback):
    """Notes the forecast of the whole run's time, before the first step and after each."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.totals: list[float] = []

    def on_train_begin(self, state: rollmesh.RunState) -> None:
        self.totals.append(time.monotonic() - self.started + state.seconds_left)

    def on_step_end(self, state: rollmesh.RunState, *_: object) -> None:
        self.on_train_begin(state)


def train(recipe: Path, *overrides: str) -> tuple[float, list[float]]:
    """Returns the run's real time and its forecasts."""
    with tempfile.TemporaryDirectory() as output:
        forecasts = Forecasts()
        rollmesh.Trainer.from_recipe(
            recipe, [f"output={output}", *overrides], callbacks=forecasts
        ).train()
        return time.monotonic() - forecasts.started, forecasts.totals


def check_total(recipe: Path, *, samples: bool) -> str:
    planned = run_plan(load_recipe(recipe), None, None, 3)["run"]["seconds"] if samples else None
    seconds, totals = train(recipe)
    cells = (
        f"{each:.1f} ({each / seconds - 1:+.0%})"
        for each in (totals[0], *[planned] * samples, totals[3])
    )
    return " | ".join([recipe.stem, str(len(totals) - 1), *cells, f"{seconds:.1f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help=f"any of {', '.join(RECIPES)}")
    parser.add_argument("--sample", action="store_true", help="also run `rollmesh plan --sample 3`")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the rows of a batch")
    parser.add_argument("--placements", action="store_true")
    parser.add_argument("--steps", type=int, default=3, help="to time in a run of --placements")
    parser.add_argument("--rounds", type=int, default=2, help="the most runs of one placement")
    parser.add_argument("--verbose", action="store_true", help="show what the runs print")
    args = parser.parse_args()
    if unknown := set(args.recipes) - set(RECIPES):
        parser.error(f"there is no recipe {', '.join(sorted(unknown))}")
    names = args.recipes or [
        each for each in RECIPES if not (args.placements and each in LIKE_GRPO)
    ]
    quiet = contextlib.nullcontext() if args.verbose else contextlib.redirect_stderr(io.StringIO())
    with tempfile.TemporaryDirectory() as name, quiet:
        folder = Path(name)
        write_inputs(folder)
        recipes = [write_recipe(folder, each, args.scale) for each in names]
        if args.placements:
            print_table(PLACEMENTS_HEADER, compare_placements(recipes, args.steps, args.rounds))
            return
        train(write_recipe(folder, "grpo", args.scale), "steps=1")  # so no recipe pays for imports
        sampled = "From a sample, s | " * args.sample
        print_table(
            f"Recipe | Steps | Before the first step, s | {sampled}After three steps, s | Real, s",
            (check_total(each, samples=args.sample) for each in recipes),
        )


if __name__ == "__main__":
    main()
