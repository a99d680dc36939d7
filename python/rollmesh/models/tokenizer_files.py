"""Loads the tokenizer in a model's files, and fetches the files that only its class knows of."""

from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import tokenization_auto

from rollmesh.errors import InputError, first_line
from rollmesh.models.model_files import ModelFiles, needs_trust

_REMEDY = "Save the model's tokenizer beside it with `save_pretrained`."


def load_tokenizer(files: ModelFiles, *, trust_remote_code: bool | None) -> Any:
    """`trust_remote_code` is None if that setting does not cover these files."""
    folder = files.folder()
    code = _find_custom_class(files)
    if trust_remote_code:
        files.code_files()
    for filename in _list_vocabulary_files(files, code if trust_remote_code else None):
        files.find(filename)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=bool(trust_remote_code)
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        fault = f"its tokenizer is missing or damaged ({first_line(error)})"
    else:
        # Without files, transformers may make up a tokenizer that has only special tokens.
        if len(tokenizer) > len(tokenizer.all_special_ids):
            return tokenizer
        fault = "it has no tokenizer"
    if code and trust_remote_code is None:
        raise InputError(
            "its tokenizer needs Python code of its own, which is run only for a base model or a "
            "reward model. Use one that needs none."
        )
    if code and not trust_remote_code:
        raise needs_trust("tokenizer_config.json")
    raise InputError(f"{fault}. {_REMEDY}")


def _read_config(files: ModelFiles) -> dict[str, Any]:
    return files.read_json("tokenizer_config.json") or {}


def _find_custom_class(files: ModelFiles) -> str | None:
    """Returns the reference to the tokenizer's class in `auto_map`, if there is one."""
    auto_map = _read_config(files).get("auto_map")
    # It names a slow class and a fast one, which transformers prefers.
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    return next(filter(None, reversed(classes)), None) if isinstance(classes, list) else None


def _list_vocabulary_files(files: ModelFiles, custom_class: str | None) -> list[str]:
    config = files.read_json("config.json") or {}
    name = _read_config(files).get("tokenizer_class") or config.get("tokenizer_class")
    folder = files.folder()
    try:
        found: Any
        if custom_class:
            found = get_class_from_dynamic_module(custom_class, folder)
        else:
            found = tokenization_auto.tokenizer_class_from_name(
                name or tokenization_auto.TOKENIZER_MAPPING_NAMES[config["model_type"]] or ""
            )
        return [each for each in found.vocab_files_names.values() if isinstance(each, str)]
    except Exception:  # loading the tokenizer will report a class that it needs and cannot import
        return []
