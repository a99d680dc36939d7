"""Downloads a split of a hub data set, as local files for Rollmesh's own readers.

`datasets` decides which files make up the split. CSV and JSON files are downloaded unconverted,
because `datasets` would guess their types, turning `007` into 7 and `NA` into null. Other formats
are read from its Arrow cache.
"""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub

from rollmesh.data.sources.paths import read_index
from rollmesh.data.sources.text import MAX_FILE_BYTES, split_ending
from rollmesh.errors import InputError, first_line

_TEXT_BUILDERS = ("csv", "json")
# Rollmesh's readers give the same rows whatever these options of `datasets` are set to.
_HARMLESS_OPTIONS = {"sep", "delimiter", "features", "chunksize", "on_mixed_types"}


def fetch_split(name: str, subset: str | None, split: str, notes: list[str]) -> dict[Path, str]:
    """Returns the split's local files, each with the name that error messages use for it.

    `name` is a hub data set, or a local folder that only `datasets` can read.
    """
    # Offline, `datasets` finds only data that it has converted, so keep our own list of downloads.
    key = hashlib.sha256(json.dumps([name, subset, split]).encode()).hexdigest()
    record = Path(huggingface_hub.constants.HF_ASSETS_CACHE, "rollmesh", f"{key}.json")
    builder = None
    try:
        try:
            builder = datasets.load_dataset_builder(name, subset)
        except ConnectionError:
            if not _load_file_list(record):
                raise
        if (builder is None or not builder.config.data_files) and (
            files := _load_file_list(record)
        ):
            return files
        files = dict(map(_download, _list_text_files(builder, split)))
        if files and all(path.stat().st_size <= MAX_FILE_BYTES for path in files):
            _save_file_list(record, files)
            return files
        table = datasets.load_dataset(name, subset, split=split, keep_in_memory=False)
    except Exception as error:  # datasets raises many kinds
        raise InputError(
            f"{name} is no file, and split `{split}` of it does not load as a data set "
            f"({first_line(error)}). Check the name, `data.subset` and the split."
        ) from None
    if table.info.builder_name in _TEXT_BUILDERS:
        notes.append(
            f"{name} was converted by `datasets`, which guesses types, so that 007 may be 7. To "
            "have the values as they are written, name the files."
        )
    shards = [Path(each["filename"]) for each in table.cache_files]
    return {
        path: f"{name}, split {split}" + (f", shard {index}" if len(shards) > 1 else "")
        for index, path in enumerate(shards)
    }


def _list_text_files(builder: Any, split: str) -> list[str]:
    """Returns the split's URLs if they are CSV or JSON on the hub with default options, else []."""
    config = builder.config
    if builder.name not in _TEXT_BUILDERS or not config.data_files:
        return []
    common = {field.name for field in dataclasses.fields(datasets.BuilderConfig)}
    options = {field.name for field in dataclasses.fields(config)} - common - _HARMLESS_OPTIONS
    plain = type(config)()
    has_options = any(getattr(config, name) != getattr(plain, name) for name in options)
    # `datasets` turns label names into numbers
    has_labels = "ClassLabel" in repr(builder.info.features)
    addresses = [str(address) for address in config.data_files.get(split, [])]
    are_ours = all(
        each.startswith("hf://datasets/") and split_ending(Path(each))[1] for each in addresses
    )
    return addresses if are_ours and not has_options and not has_labels else []


def _download(address: str) -> tuple[Path, str]:
    endpoint = datasets.config.HF_ENDPOINT
    file: Any = huggingface_hub.HfFileSystem(endpoint=endpoint).resolve_path(address)
    path = huggingface_hub.hf_hub_download(
        file.repo_id,
        file.path_in_repo,
        repo_type="dataset",
        revision=file.revision,
        endpoint=endpoint,
    )
    return Path(path), f"{file.repo_id}/{file.path_in_repo}"


def _save_file_list(record: Path, files: dict[Path, str]) -> None:
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({str(path): name for path, name in files.items()}))
    except OSError:  # the list is needed only offline, so a read-only cache is no error
        return


def _load_file_list(record: Path) -> dict[Path, str]:
    files = {Path(path): str(name) for path, name in read_index(record).items()}
    return files if all(path.is_file() for path in files) else {}
