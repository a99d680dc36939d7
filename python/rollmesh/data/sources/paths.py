"""Lists the files in a folder or matching a glob pattern, and filters out what is not data."""

import fnmatch
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rollmesh.config.paths import has_wildcard
from rollmesh.data.sources.text import split_ending
from rollmesh.errors import InputError

# These files are obviously not data, so they are skipped without a warning.
_NEVER_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_(infos?|dict))(\.(md|txt|rst|json))?|\.git.*|\.cache|\.ds_store"
    r"|__pycache__|_success",
    re.IGNORECASE,
)
_HIDDEN = (".", "__", "~$")  # "~$" starts the name of Excel's lock files
_DESCRIBING_STEMS = ("config", "info", "manifest", "meta", "metadata", "schema", "state", "stats")
_RUN_MARKS = ("rollmesh.json", "plan.json")
_RUN_OUTPUT = (
    *_RUN_MARKS, "adapter", "checkpoints", "eval.jsonl", "metrics.jsonl", "model",
    "reference.jsonl", "samples.jsonl", "tensorboard", "trace.json", "wandb",
)  # fmt: skip
_MAX_INDEX_BYTES = 2**24
_NAMES_SHOWN = 10


def is_pattern(name: str) -> bool:
    return has_wildcard(name) and not os.path.lexists(name)


def match_pattern(folder: Path, pattern: str) -> list[Path]:
    """Returns the sorted paths under `folder` that match a glob pattern.

    A path component that exists literally, such as a folder `x[v2]`, is not treated as a pattern.
    As in a shell, `*` does not match hidden names.
    """
    parts = Path(re.sub(r"\*\*(?=[^/*])", "**/*", pattern)).parts
    return sorted(set(_match(folder, parts)), key=str)


def _match(folder: Path, parts: Sequence[str]) -> Iterator[Path]:
    if not parts:
        yield folder
    elif parts[0] == "**":
        # `**` matches only files. A matched folder's files would otherwise be read twice.
        for inner in _walk_folders(folder, set()):
            yield from (path for path in _match(inner, parts[1:] or ["*"]) if not path.is_dir())
    elif os.path.lexists(folder / parts[0]):
        yield from _match(folder / parts[0], parts[1:])
    else:
        for path in _list(folder):
            is_hidden = path.name.startswith(".") and not parts[0].startswith(".")
            if not is_hidden and fnmatch.fnmatchcase(path.name, parts[0]):
                yield from _match(path, parts[1:])


def _list(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Make it readable.") from None


def _walk_folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yields the folder and its subfolders, each only once even if symlinks lead to it."""
    if not folder.is_dir() or (real := folder.resolve()) in seen:
        return
    seen.add(real)
    yield folder
    for path in _list(folder):
        if is_searched(path):
            yield from _walk_folders(path, seen)


def is_searched(path: Path) -> bool:
    return not path.name.startswith(_HIDDEN) and not is_run_output(path)


def list_folder(folder: Path, notes: list[str]) -> list[Path]:
    """Returns all files under the folder, and the subfolders that it skipped, sorted by name."""
    found: list[Path] = []
    for inner in _walk_folders(folder, set()):
        entries = [path for path in _list(inner) if not path.is_dir() or not is_searched(path)]
        if shards := list_saved_shards(inner):
            # An earlier `save_to_disk` may have left shards that are not part of the data set.
            strays = {path for path in entries if is_data(path) and not path.match("cache-*.arrow")}
            note_passed_over(folder, strays - set(shards), "not in the saved data set", notes)
        found += shards or entries
    return sorted(found, key=str)


def list_saved_shards(folder: Path) -> list[Path]:
    """Returns the shards that `save_to_disk` wrote into this folder, or [] if it wrote none."""
    try:
        listed = read_index(folder / "state.json")["_data_files"]
        return [folder / each["filename"] for each in listed]
    except (KeyError, TypeError):
        return []


def read_index(path: Path) -> dict[str, Any]:
    """Reads a small JSON object from a file. Returns {} if it is missing, large or malformed."""
    try:
        is_small = path.is_file() and path.stat().st_size < _MAX_INDEX_BYTES
        content = json.loads(path.read_bytes()) if is_small else None
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def is_run_output(path: Path) -> bool:
    """Returns whether a Rollmesh run wrote this path.

    A run's logs contain prompts too. If they were read as data, the data would change on resuming.
    """
    return path.name in _RUN_OUTPUT and any(
        "format_version" in read_index(path.parent / mark) for mark in _RUN_MARKS
    )


def is_data(path: Path) -> bool:
    """Returns whether a file found in a folder or by a pattern looks like a data file."""
    stem, ending = split_ending(path)
    describes = ending == ".json" and stem.lower() in _DESCRIBING_STEMS
    return bool(ending) and not describes and not _NEVER_DATA.fullmatch(path.name)


def keep_data(paths: Sequence[Path], place: Path | str, notes: list[str]) -> list[Path]:
    """Returns the data files among `paths`, and reports the others in `notes`."""
    kept = [path for path in paths if is_data(path) and is_searched(path)]
    # A .txt file counts as data only if there are no files of another data format.
    kept = [path for path in kept if split_ending(path)[1] != ".txt"] or kept
    others = [path for path in set(paths) - set(kept) if not _NEVER_DATA.fullmatch(path.name)]
    note_passed_over(place, others, "not data, hidden, or the output of a run", notes)
    return kept


def note_passed_over(
    place: Path | str, paths: Iterable[Path], reason: str, notes: list[str]
) -> None:
    if names := show_names(place, paths):
        notes.append(f"{place}: passed over {names} ({reason}). To read a file, name it.")


def show_names(place: Path | str, paths: Iterable[Path]) -> str:
    """Joins the first few paths for a message, relative to the folder or pattern `place`."""
    names = sorted(
        os.path.relpath(path, os.path.commonpath([place, path.parent])) for path in paths
    )
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
