"""Lists the files under a folder or a pattern, and sets aside those that are not data."""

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

# Nobody takes these for data, so they are passed over without a word.
_NEVER_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_(infos?|dict))(\.(md|txt|rst|json))?|\.git.*|\.cache|\.ds_store"
    r"|__pycache__|_success",
    re.IGNORECASE,
)
_HIDDEN = (".", "__", "~$")  # the last is a spreadsheet's lock file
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
    """In the order of their names. A part of the pattern that exists as it is written, such as
    a folder `x[v2]`, is not a pattern. As in a shell, `*` matches no hidden name."""
    parts = Path(re.sub(r"\*\*(?=[^/*])", "**/*", pattern)).parts
    return sorted(set(_match(folder, parts)), key=str)


def _match(folder: Path, parts: Sequence[str]) -> Iterator[Path]:
    if not parts:
        yield folder
    elif parts[0] == "**":
        # Folders are left out of the matches, since the files in them are matches too.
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
    """The folder and those under it, each once, however links lead there."""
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
    """All files under it, and the folders that are not searched, in the order of their names."""
    found: list[Path] = []
    for inner in _walk_folders(folder, set()):
        entries = [path for path in _list(inner) if not path.is_dir() or not is_searched(path)]
        if shards := list_saved_shards(inner):
            # An earlier save may have left shards of its own.
            strays = {path for path in entries if is_data(path) and not path.match("cache-*.arrow")}
            note_passed_over(folder, strays - set(shards), "not in the saved data set", notes)
        found += shards or entries
    return sorted(found, key=str)


def list_saved_shards(folder: Path) -> list[Path]:
    """The files of a data set that `save_to_disk` wrote into this folder, if it did."""
    try:
        listed = read_index(folder / "state.json")["_data_files"]
        return [folder / each["filename"] for each in listed]
    except (KeyError, TypeError):
        return []


def read_index(path: Path) -> dict[str, Any]:
    """A small JSON file that describes its folder. Empty if the file is anything else."""
    try:
        is_small = path.is_file() and path.stat().st_size < _MAX_INDEX_BYTES
        content = json.loads(path.read_bytes()) if is_small else None
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def is_run_output(path: Path) -> bool:
    """A run's logs hold prompts too, and would change its data between one start and the next."""
    return path.name in _RUN_OUTPUT and any(
        "format_version" in read_index(path.parent / mark) for mark in _RUN_MARKS
    )


def is_data(path: Path) -> bool:
    """Whether a file that was found, and not named, is one to read."""
    stem, ending = split_ending(path)
    describes = ending == ".json" and stem.lower() in _DESCRIBING_STEMS
    return bool(ending) and not describes and not _NEVER_DATA.fullmatch(path.name)


def keep_data(paths: Sequence[Path], place: Path | str, notes: list[str]) -> list[Path]:
    """The data files among those found. The others are named in `notes`."""
    kept = [path for path in paths if is_data(path) and is_searched(path)]
    # Beside tables, a .txt file is a note.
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
    """Relative to the folder, or to the part of the pattern before its first wildcard."""
    names = sorted(
        os.path.relpath(path, os.path.commonpath([place, path.parent])) for path in paths
    )
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
