"""Checksums, and writing that a crash cannot leave half done."""

import contextlib
import functools
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from rollmesh.errors import InputError

# It finds damage and edits at the speed of memory. It is no defence against forgery.
Hash = xxhash.xxh3_128

# A folder counts as a model, an adapter or a checkpoint only while it has these.
_MARKERS = ("config.json", "adapter_config.json", "state.json")
_CHUNK_BYTES = 2**20


def stamp(path: Path) -> str:
    """It changes whenever the file does, and also when the file is copied."""
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def hash_start(path: Path, size: int) -> Hash:
    """Of the file's first `size` bytes."""
    state = Hash()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(min(size, _CHUNK_BYTES)):
            state.update(chunk)
            size -= len(chunk)
    return state


def checksum(path: Path) -> str:
    """A process reads a file once, as long as the file stays as it is."""
    return _checksum(path, stamp(path))


@functools.lru_cache(maxsize=4096)
def _checksum(path: Path, _stamp: str) -> str:
    return hash_start(path, path.stat().st_size).hexdigest()


def seal(content: Mapping[str, Any]) -> str:
    """JSON that holds its own checksum."""
    own = Hash(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return json.dumps({**content, "checksum": own}, indent=2) + "\n"


def is_sealed(content: Mapping[str, Any]) -> bool:
    """Whether parsed JSON is still what `seal` wrote."""
    rest = {key: value for key, value in content.items() if key != "checksum"}
    return bool(json.loads(seal(rest))["checksum"] == content.get("checksum"))


def list_files(folder: Path) -> list[str]:
    """At any depth, relative to the folder. Links are listed, and not followed."""
    return sorted(
        str(path.relative_to(folder))
        for path in folder.rglob("*")
        if path.is_symlink() or not path.is_dir()
    )


def is_marker(name: str) -> bool:
    return Path(name).name in _MARKERS


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """A write that fails raises an OSError that names a file. Python's own name none, and the
    libraries that are written in Rust raise a plain Exception."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise
    except Exception as error:
        found = re.search(r"\(os error (\d+)\)", str(error))
        if isinstance(error, InputError) or not found:
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from None


def new_tag() -> str:
    return uuid.uuid4().hex[:16]


def partial_path(path: Path, tag: str) -> Path:
    """Where `path` is put together. With a tag from `new_tag`, no other program has that name."""
    return path.with_name(f".{path.name}.{tag}.partial")


def write_whole(path: Path, content: str | bytes, tag: str | None = None) -> None:
    partial = partial_path(path, tag or new_tag())
    try:
        with writing(path):
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            sync(partial)
            partial.replace(path)
            sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def staging(path: Path, tag: str) -> Iterator[Path]:
    """Yields an empty folder for `publish`. If `path` exists, it is inside that, since a link or a
    mount may lead to another disk."""
    partial = partial_path(path / "new" if path.is_dir() else path, tag)
    try:
        with writing(path):
            partial.mkdir(parents=True)
            yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def sync_folder(folder: Path) -> None:
    for each in (*folder.rglob("*"), folder):
        sync(each)


def publish(partial: Path, path: Path) -> None:
    """Gives a folder that is on the disk its name. Into a folder that exists, the files move one by
    one, and those that make it look whole go last."""
    if not path.is_dir():
        partial.rename(path)
        sync(path.parent)
        return
    for name in sorted(list_files(partial), key=is_marker):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (partial / name).replace(path / name)
        sync((path / name).parent)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which then becomes `path`. That must be absent or empty."""

    def refuse_if_taken(own: Path | None) -> None:
        if os.path.lexists(path) and (not path.is_dir() or set(path.iterdir()) - {own}):
            raise InputError(f"{path} already holds something. Choose another folder.")

    refuse_if_taken(None)
    with staging(path, new_tag()) as partial:
        yield partial
        sync_folder(partial)
        refuse_if_taken(partial)
        publish(partial, path)
