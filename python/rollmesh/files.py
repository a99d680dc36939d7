"""Writing that a crash cannot leave half done."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(f".{path.name}.{ending}")


def remove_folder(path: Path) -> None:
    """It loses its name first, so that what is left of it is never taken for whole."""
    doomed = _beside(path, "removed")
    shutil.rmtree(doomed, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path.rename(doomed))


def remove_leftovers(folder: Path) -> None:
    for path in (*folder.glob(".*.partial"), *folder.glob(".*.removed")):
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which then replaces `path`."""
    partial = _beside(path, "partial")
    partial.mkdir(parents=True)
    try:
        yield partial
        for each in (*partial.rglob("*"), partial):
            sync(each)
        remove_folder(path)
        partial.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_whole(path: Path, text: str) -> None:
    partial = _beside(path, "partial")
    try:
        partial.write_text(text, encoding="utf-8")
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
