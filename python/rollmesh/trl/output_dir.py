"""Keeps Rollmesh's runs in TRL's `output_dir`, with the `checkpoint-N` names that scripts expect.

Each call of `train` that does not resume gets a folder `run-N`, so it overwrites no earlier run.
"""

import os
import re
import shutil
from pathlib import Path

from rollmesh.errors import InputError
from rollmesh.system import run_files

_RUN = re.compile(r"run-(\d+)")
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


def _list_runs(output_dir: Path) -> dict[int, Path]:
    matches = (_RUN.fullmatch(path.name) for path in output_dir.glob("run-*"))
    return dict(sorted((int(match[1]), output_dir / match[0]) for match in matches if match))


def name_new_run(output_dir: Path) -> Path:
    return output_dir / f"run-{max(_list_runs(output_dir), default=0) + 1}"


def open_run(
    output_dir: Path, resume: str | os.PathLike[str] | bool | None, *, has_best: bool
) -> Path:
    """Returns the folder to train in, for TRL's `resume_from_checkpoint`.

    A run that goes back to an earlier checkpoint, or to another `output_dir`, is a copy. With
    `has_best`, that also gets the checkpoints before its own, since one of them may be the best.
    """
    if not resume:
        return name_new_run(output_dir)
    if resume is True or str(resume).lower() == "true":  # a command line gives text
        if saved := [
            run for run in _list_runs(output_dir).values() if run_files.list_checkpoints(run)
        ]:
            return saved[-1]
        raise InputError(
            f"{output_dir} has no checkpoint of Rollmesh's. Remove `resume_from_checkpoint`."
        )
    checkpoint = Path(resume).resolve()
    run = checkpoint.parent.parent
    if checkpoint not in (checkpoints := run_files.list_checkpoints(run)):
        raise InputError(
            f"`resume_from_checkpoint` is {resume}, which is no checkpoint of Rollmesh's. To start "
            "from the weights of one of TRL's, give it as `model`."
        )
    if checkpoint == checkpoints[-1] and run.parent == output_dir.resolve():
        return output_dir / run.name
    kept = checkpoints[: checkpoints.index(checkpoint) + 1] if has_best else [checkpoint]
    left_out = {run / run_files.MODEL, run / run_files.ADAPTER, *checkpoints} - set(kept)
    return shutil.copytree(
        run,
        name_new_run(output_dir),
        ignore=lambda folder, names: [name for name in names if Path(folder, name) in left_out],
    )


def link_checkpoint(output_dir: Path, step: int, checkpoint: Path) -> Path:
    """Returns `checkpoint-N`, now a link to `checkpoint`. If a folder has that name, it stays, and
    `checkpoint` is returned."""
    link = output_dir / f"checkpoint-{step}"
    if _is_own_link(link):
        link.unlink()
    if os.path.lexists(link):
        return checkpoint
    link.symlink_to(os.path.relpath(checkpoint, output_dir), target_is_directory=True)
    return link


def unlink_pruned(output_dir: Path) -> None:
    for link in output_dir.glob("checkpoint-*"):
        if _is_own_link(link) and not link.exists():
            link.unlink()


def copy_model(source: Path, target: Path) -> None:
    """Replaces the model in `target` as `save_pretrained` would, so no old shard is left."""
    if any(source.glob(_WEIGHT_FILES[0])):
        for old in [path for pattern in _WEIGHT_FILES for path in target.glob(pattern)]:
            old.unlink()
    shutil.copytree(source, target, dirs_exist_ok=True)


def _is_own_link(path: Path) -> bool:
    return path.is_symlink() and _RUN.fullmatch(path.readlink().parts[0]) is not None
