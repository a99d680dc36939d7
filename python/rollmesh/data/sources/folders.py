"""Assigns a folder's files to splits, following the conventions of `datasets`."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollmesh.data.sources import paths
from rollmesh.data.sources.text import split_ending
from rollmesh.errors import InputError, first_line

Splits = dict[str, list[Path]]
# Files whose names indicate no split are stored under this key in `Splits`.
UNNAMED = ""

_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "heldout", "holdout"], "test"),
}
_SHARD = re.compile(r"(?P<name>.+)-\d{5}-of-(?P<count>\d{5})")
# These keys of a data set card's config only select files. Others, like `field`, affect parsing.
_PLAIN_KEYS = {"config_name", "data_files", "data_dir", "default", "description", "version"}


def list_splits(folder: Path, subset: str | None, notes: list[str]) -> Splits | None:
    """Returns the folder's files by split, or None if only `datasets` can read the folder.

    `datasets` is needed for zip archives, and if the data set card (README.md) sets parsing options
    or lists files of other formats.
    """
    config = _choose_config(folder, subset)
    if config and config.keys() - _PLAIN_KEYS - {"sep", "delimiter"}:
        return None
    base = folder / str(config.get("data_dir") or "") if config else _find_subset(folder, subset)
    found = paths.list_folder(base, notes)
    if config and config.get("data_files"):
        splits = _match_card(base, config["data_files"], folder)
        listed = {path for files in splits.values() for path in files}
        if not all(split_ending(path)[1] for path in listed):
            return None
        others = set(filter(paths.is_data, found)) - listed
        paths.note_passed_over(
            folder, others, "README.md does not list them for this subset", notes
        )
        return splits
    if not (files := paths.keep_data(found, folder, notes)):
        if any(path.suffix == ".zip" for path in found):
            notes.clear()
            return None
        only = f", only {paths.show_names(folder, found)}" if found else ""
        raise InputError(
            f"{folder} holds no data file{only}. Save the rows as JSON Lines, CSV or Parquet."
        )
    is_saved = (base / "dataset_dict.json").is_file()
    splits = collections.defaultdict(list)
    for path in files:
        inner = path.relative_to(base)
        splits[inner.parts[0] if is_saved and inner.parent.name else name_split(inner)].append(path)
    return dict(splits)


def name_split(path: Path) -> str:
    """Returns the split that a path's words indicate. `path` is relative to the data set."""
    stem = split_ending(path)[0]
    if path.parent == Path("data") and (shard := _SHARD.match(stem)):
        return shard["name"]
    of_folder, of_file = _find_split_word(str(path.parent)), _find_split_word(stem)
    is_only_split_word = stem.lower().rstrip("-._ 0123456789") in _SPLIT_OF_WORD
    return of_file if not of_folder or (of_folder == "train" and is_only_split_word) else of_folder


def _find_split_word(name: str) -> str:
    """Returns the split of the last split word in `name`, so `unit_test_train` is "train"."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    joined = re.sub(r"(held|hold)[-_ ]out", r"\1out", parted)
    words = re.findall(r"[^\W\d_]+", re.sub(r"(train|test|valid|val|dev|eval)set", r"\1", joined))
    return next(
        (_SPLIT_OF_WORD[word] for word in reversed(words) if word in _SPLIT_OF_WORD), UNNAMED
    )


def choose_split(splits: Splits, split: str, folder: Path) -> list[Path]:
    everything = sorted({path for files in splits.values() for path in files}, key=str)
    usual = _SPLIT_OF_WORD.get(split)

    def has_split_name(path: Path) -> bool:
        stem = split_ending(path)[0]
        shard = _SHARD.match(stem)
        is_in_its_folder = path.parent != folder and path.parent.name == split
        return is_in_its_folder or split == (shard["name"] if shard else stem)

    # Files with no split in their name are training data. If the folder has only such files, they
    # also serve as the validation or test split.
    is_one_split = splits.keys() == {UNNAMED}
    if files := (
        splits.get(split)
        or list(filter(has_split_name, everything))
        or splits.get(usual or split)
        or (everything if split == "all" or (is_one_split and usual) else None)
        or (everything if paths.list_saved_shards(folder) else None)
        or (splits.get(UNNAMED) if split == "train" else None)
    ):
        return files
    known = ", ".join(sorted({name or "train" for name in splits}))
    raise InputError(
        f"{folder} has no split `{split}`, only {known}. Set `data.train_split` or "
        "`data.eval_split`, or name the files."
    )


def note_irregular_files(files: Sequence[Path], folder: Path, notes: list[str]) -> None:
    """Adds warnings about missing shards, and about files that may be copies of each other."""
    sets = collections.defaultdict(list)
    for path in files:
        stem = split_ending(path)[0]
        shard = _SHARD.match(stem)
        sets[path.parent, *((shard["name"], int(shard["count"])) if shard else (stem, 1))].append(
            path
        )
    for (_, _, count), members in sets.items():
        names = paths.show_names(folder, members)
        if len(members) < count:
            notes.append(f"{folder} has only {len(members)} of {count} shards: {names}.")
        elif len(members) > count:
            notes.append(f"{folder}: {names} are all read. If some are copies, name the others.")


def _find_subset(folder: Path, subset: str | None) -> Path:
    if subset and (folder / subset).is_dir():
        return folder / subset
    is_saved = (folder / "dataset_dict.json").is_file() or paths.list_saved_shards(folder)
    if subset in (None, "default") or is_saved:
        return folder
    raise InputError(f"{folder} has no subset `{subset}`. Correct `data.subset`, or remove it.")


def _choose_config(folder: Path, subset: str | None) -> dict[str, Any] | None:
    """Returns the subset's entry under `configs` in the YAML header of README.md, if any."""
    card = folder / "README.md"
    if not card.is_file() or b"configs:" not in card.read_bytes():
        return None
    from huggingface_hub import metadata_load

    try:
        listed = (metadata_load(card) or {}).get("configs") or []
        configs: dict[str, dict[str, Any]] = {each["config_name"]: each for each in listed}
    except Exception as error:  # bad YAML, a bad encoding or an unexpected structure
        raise InputError(
            f"{card}: `configs` cannot be read ({first_line(error)}). Correct it."
        ) from None
    if not configs:
        return None
    defaults = [name for name in configs if configs[name].get("default") or name == "default"]
    chosen = subset or next(iter(configs if len(configs) == 1 else defaults), None)
    if chosen not in configs:
        raise InputError(
            f"{folder} has the subsets {', '.join(map(str, configs))}. Set `data.subset` to one."
        )
    return configs[chosen]


def _match_card(base: Path, data_files: Any, folder: Path) -> Splits:
    """Expands a card's `data_files`: a pattern, a list of them, or `split` and `path` entries."""
    splits: Splits = {}
    for entry in data_files if isinstance(data_files, list) else [data_files]:
        split, patterns = (
            (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        )
        for pattern in patterns if isinstance(patterns, list) else [patterns]:
            matches = paths.match_pattern(base, str(pattern))
            # A split may not have been downloaded. That is an error only if the recipe asks for it.
            if files := [
                path for path in matches if not path.is_dir() and path.name != "README.md"
            ]:
                splits.setdefault(str(split), []).extend(files)
    if not splits:
        raise InputError(f"{folder} has none of the files that its README.md lists. Add them.")
    return splits
