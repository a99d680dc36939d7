"""Reads the format that `sampling` demands of every completion."""

import json
from pathlib import Path

from rollmesh.config.training import SamplingConfig
from rollmesh.data.grammars.compiler import MAX_CHARACTERS, OutputFormat
from rollmesh.errors import InputError

_MAX_FILE_BYTES = 16 * MAX_CHARACTERS  # a schema's file may be mostly indentation


def read_sampling_format(settings: SamplingConfig) -> OutputFormat | None:
    if settings.regex:
        return OutputFormat("regex", settings.regex)
    if settings.grammar:
        path = settings.format_file
        return OutputFormat("grammar", _read_text(path, "grammar") if path else settings.grammar)
    if settings.json_schema is None:
        return None
    if not (path := settings.format_file):
        return OutputFormat("json_schema", settings.json_schema)
    text = _read_text(path, "json_schema")
    try:
        schema = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise InputError(
            f"`sampling.json_schema`: {path} is not JSON ({error}). Mend it."
        ) from None
    if not isinstance(schema, dict):
        raise InputError(f"`sampling.json_schema`: {path} must hold a JSON object. Mend it.")
    return OutputFormat("json_schema", schema)


def _read_text(path: Path, key: str) -> str:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(
                f"`sampling.{key}`: {path} has over {_MAX_FILE_BYTES:,} bytes. Shorten it."
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"`sampling.{key}`: {path}: {error.strerror}. Correct the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"`sampling.{key}`: {path} is not UTF-8. Save it as that.") from None
