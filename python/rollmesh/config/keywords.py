"""Reads settings from a program's keyword arguments. Paths are relative to the working folder."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeGuard

from rollmesh.config.fields import Section, Tree
from rollmesh.config.objects import DataSource, InMemoryRows
from rollmesh.config.paths import anchor_paths
from rollmesh.config.recipe import Recipe, Settings, brings_rows
from rollmesh.config.validation import validate
from rollmesh.errors import InputError

# The keywords that stand for keys of the `data` section.
_DATA_KEYWORDS = {"train": "train_data", "eval": "eval_data"}


def read_settings(keywords: Mapping[str, Any], caller: str) -> Settings:
    """Validates keyword arguments as `Settings`. Errors start with `caller`, such as "Policy"."""
    return validate(Settings, _read_tree(keywords, caller), caller)


def read_recipe(keywords: Mapping[str, Any], caller: str) -> Recipe:
    """Validates keyword arguments as a `Recipe`.

    The keywords `train_data` and `eval_data` stand for `data.train` and `data.eval`.
    """
    keywords = dict(keywords)
    data = keywords.get("data")
    data = _list_set_fields(data) if isinstance(data, Section) else {} if data is None else data
    if not isinstance(data, Mapping):
        raise InputError(
            f"{caller}: `data` holds settings such as `columns`, but it is a "
            f"{type(data).__name__}. Give the rows as `train_data`."
        )
    keywords["data"] = data = dict(data)
    for key, keyword in _DATA_KEYWORDS.items():
        given = [each for each in (keywords.pop(keyword, None), data.get(key)) if each is not None]
        if len(given) > 1:
            raise InputError(f"{caller}: `{keyword}` and `data.{key}` are both set. Remove one.")
        if given:
            data[key] = read_data_sources(given[0], keyword, caller)
    if not data.get("train") and not brings_rows(keywords.get("agent")):
        raise InputError(f"{caller}: `train_data` is required. Give it the rows to train on.")
    return validate(Recipe, _read_tree(keywords, caller), caller)


def read_data_sources(given: object, keyword: str, caller: str) -> list[DataSource]:
    """Lists the sources in `given`: a collection of rows, a path, a hub name or a list of these.

    Held-out rows may also be a dict of named collections of rows.
    """
    if keyword == _DATA_KEYWORDS["eval"] and _is_dict_of_sources(given):
        return [_read_named_source(each, name, keyword, caller) for name, each in given.items()]
    if isinstance(given, list | tuple) and given and all(map(_is_source, given)):
        named = {f"{keyword}[{index}]": each for index, each in enumerate(given)}
    else:
        named = {keyword: given}
    sources = [_read_source(each, name, caller) for name, each in named.items()]
    tree = {"data": {"train": sources}}
    anchor_paths(tree, Path.cwd())
    return tree["data"]["train"]


def _is_source(value: object) -> bool:
    """Returns whether a list's entry is a whole data source, as opposed to a single row."""
    return isinstance(value, str | os.PathLike | InMemoryRows) or hasattr(value, "features")


def _is_dict_of_sources(given: object) -> TypeGuard[Mapping[Any, Any]]:
    """Returns whether `given` is a dict of data sets, as opposed to a dict of columns.

    A `DatasetDict` is not one, since its splits usually include the training rows.
    """

    def is_data_set(value: object) -> bool:
        if isinstance(value, list | tuple):
            return all(isinstance(row, Mapping) for row in value)
        return _is_source(value) or hasattr(value, "columns")

    is_splits = hasattr(given, "with_format")
    return (
        isinstance(given, Mapping)
        and bool(given)
        and not is_splits
        and all(map(is_data_set, given.values()))
    )


def _read_named_source(value: object, name: object, keyword: str, caller: str) -> InMemoryRows:
    if not isinstance(name, str) or not name:
        raise InputError(f"{caller}: `{keyword}` has the key {name!r}. Name each data set by text.")
    source = _read_source(value, name, caller)
    if isinstance(source, str):
        raise InputError(
            f"{caller}: `{keyword}` is a dict, so its values must be rows, but `{name}` is text. "
            "Give paths and hub names as a list, and each is evaluated under its own name."
        )
    return dataclasses.replace(source, name=name, is_named=True)


def _read_source(value: Any, name: str, caller: str) -> DataSource:
    if isinstance(value, InMemoryRows):
        return value
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if hasattr(value, "iloc") and hasattr(value, "columns"):  # a pandas DataFrame
        return InMemoryRows(name, value.to_dict("records"))
    if isinstance(value, Mapping):
        remedy = (
            f"Choose one of its splits ({', '.join(map(str, value))})."
            if value and all(hasattr(each, "features") for each in value.values())
            else "Give a list with a dict for each row, or `datasets.Dataset.from_dict` of it."
        )
    elif isinstance(value, Iterator):
        remedy = "It can be read only once, so wrap it in `list`."
    elif isinstance(value, Iterable) and not isinstance(value, bytes):
        return InMemoryRows(name, value)
    else:
        remedy = "Give a `datasets.Dataset`, a list of dicts, a path or a hub name."
    raise InputError(f"{caller}: `{name}` is a {type(value).__name__}. {remedy}")


def _read_tree(keywords: Mapping[str, Any], caller: str) -> Tree:
    tree = {key: _to_plain(value, key, caller) for key, value in keywords.items()}
    anchor_paths(tree, Path.cwd())
    return tree


def _to_plain(value: Any, key: str, caller: str) -> Any:
    """Returns a copy made of the dicts, lists and strings that a recipe file would give."""
    if isinstance(value, Section):
        value = _list_set_fields(value)
    if isinstance(value, Mapping):
        return {name: _to_plain(inner, f"{key}.{name}", caller) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain(inner, key, caller) for inner in value]
    if hasattr(value, "peft_type"):
        raise InputError(
            f"{caller}: `{key}` is PEFT's {type(value).__name__}. Give its settings as "
            'lora={"rank": r, "alpha": lora_alpha}.'
        )
    if hasattr(value, "save_pretrained"):
        way = 'as {"model": folder}' if key == "reward" else "instead"
        raise InputError(
            f"{caller}: `{key}` is a loaded {type(value).__name__}, but workers read it from "
            f"files. Write it with `save_pretrained`, and give that folder {way}."
        )
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _list_set_fields(section: Section) -> Tree:
    """Returns only the fields that the caller has set, so that a preset can fill in the others."""
    return {name: getattr(section, name) for name in section.model_fields_set}
