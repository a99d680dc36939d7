"""Translates the arguments of the `rollmesh` command into calls, and prints their results."""

import os
from pathlib import Path
from typing import Annotated

import typer

from rollmesh.cli.export_command import export
from rollmesh.cli.serve_command import serve
from rollmesh.config.recipe import Recipe
from rollmesh.config.recipe_file import load_recipe
from rollmesh.errors import InputError, exit_on_errors, printable
from rollmesh.system import files, run_files, streams
from rollmesh.system.json_lines import to_json, to_json_lines
from rollmesh.system.version import __version__
from rollmesh.trainer.report.page import write_report
from rollmesh.trainer.trainer import Trainer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the file's."),
]
# Unknown flags reach the override parser, whose error shows how to write `--steps 3` as a setting.
_FLAGS_AS_OVERRIDES = {"ignore_unknown_options": True}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Post-train and serve Hugging Face models."""


def _print_result(result: dict[str, object]) -> None:
    if result:  # under torchrun or srun, only rank 0 has a result
        print(to_json(result))


@app.command(context_settings=_FLAGS_AS_OVERRIDES)
def train(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Train the recipe's model, or resume if `output` holds a checkpoint."""
    with exit_on_errors() as secrets:
        trainer = Trainer.from_recipe(recipe, overrides or [])
        secrets.add(trainer.recipe.model_dump(mode="json"))
        result = trainer.train()
    _print_result(result)


@app.command("eval", context_settings=_FLAGS_AS_OVERRIDES)
def evaluate(
    recipe: RecipePath,
    overrides: Overrides = None,
    samples: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the completions to a new file, as JSON lines."),
    ] = None,
) -> None:
    """Evaluate on `data.eval`. Nothing is trained, and the run's folder stays as it is."""
    with exit_on_errors() as secrets:
        trainer = Trainer.from_recipe(recipe, overrides or [])
        secrets.add(trainer.recipe.model_dump(mode="json"))
        if samples:
            _check_samples_file(samples, trainer.recipe)
        result = trainer.evaluate()
        if samples and result:
            files.write_whole(samples, to_json_lines(trainer.eval_samples))
    _print_result(result)


def _check_samples_file(path: Path, recipe: Recipe) -> None:
    if not recipe.is_online:
        raise InputError(f"{recipe.algorithm} samples no completions. Remove --samples.")
    if os.path.lexists(path):
        raise InputError(f"--samples is {path}, which exists. Choose another file.")
    if not path.parent.is_dir():
        raise InputError(f"--samples is {path}, but there is no folder {path.parent}. Create it.")


@app.command(context_settings=_FLAGS_AS_OVERRIDES)
def data(
    recipe: RecipePath,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show of each source.")] = 3,
) -> None:
    """Show a few rows as the model sees them, and count those that are dropped."""
    with exit_on_errors() as secrets:
        settings = load_recipe(recipe, overrides or [])
        secrets.add(settings.model_dump(mode="json"))
        from rollmesh.trainer.preview import preview_data

        text = preview_data(settings, rows)
    print(text)


@app.command()
def plan(
    recipe: RecipePath,
    overrides: Overrides = None,
    cluster: Annotated[
        str | None,
        typer.Option(
            help="A cluster such as 16x8xH100, or a cluster file. The default is this machine."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    html: Annotated[Path | None, typer.Option(help="Write a timeline to this file.")] = None,
    sample: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="STEPS",
            help="First measure this many real steps on this machine, and keep nothing of them. "
            "Otherwise no weight is loaded.",
        ),
    ] = 0,
) -> None:
    """Show where each call would run, its predicted time and memory, and the run's total time."""
    with exit_on_errors() as secrets:
        settings = load_recipe(recipe, overrides or [], to_plan=not sample)
        secrets.add(settings.model_dump(mode="json"))
        from rollmesh.planning.plan_summary import write_table
        from rollmesh.trainer.dry_run import run_plan

        result = run_plan(settings, cluster, html, sample)
    print(to_json(result) if as_json else printable(write_table(result)))


@app.command()
def simulate(
    runs: Annotated[
        Path, typer.Argument(metavar="RUNS.csv", help="A table with a row for each run.")
    ],
) -> None:
    """Print the rows with the time and memory that the planner's cost model predicts for each."""
    with exit_on_errors():
        from rollmesh.planning import simulation

        table = simulation.simulate(runs)
    print(table, end="")


@app.command()
def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="The folders of one or more runs.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            help="The page to write. The default is report.html in the run's folder, or in "
            "the working folder for several runs."
        ),
    ] = None,
) -> None:
    """Write one self-contained HTML page, and print its path."""
    path = output or (runs[0] if len(runs) == 1 else Path()) / run_files.REPORT
    with exit_on_errors():
        write_report(runs, path)
    print(printable(str(path)))


app.command()(export)
app.command()(serve)


def main() -> None:
    streams.protect_output()
    app(prog_name="rollmesh")
