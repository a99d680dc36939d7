"""The `rollmesh` command."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

import rollmesh
from rollmesh.json_lines import to_json

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the file's."),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(rollmesh.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Post-train Hugging Face language models."""


def _run(
    command: Callable[[Path, Sequence[str]], dict[str, object]],
    recipe: Path,
    overrides: list[str] | None,
) -> None:
    try:
        # Whatever a reward function prints is progress; stdout holds the result alone.
        with contextlib.redirect_stdout(sys.stderr):
            result = command(recipe, overrides or [])
    except rollmesh.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise typer.Exit(1) from None
    print(to_json(result))


@app.command()
def train(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Train the recipe's model, and save it with its logs in `output`."""
    _run(rollmesh.train, recipe, overrides)


@app.command("eval")
def evaluate(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Sample and score `data.eval`. Nothing is trained or written."""
    _run(rollmesh.evaluate, recipe, overrides)


def main() -> None:
    app(prog_name="rollmesh")
