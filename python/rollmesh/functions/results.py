"""Reads what users' functions return."""

import decimal
import json
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from rollmesh.errors import InputError
from rollmesh.functions.messages import Score


def read_text(result: object) -> str:
    """What the model is shown of it."""
    return (
        result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    )


def read_scores(result: object, samples: int | None) -> list[Score]:
    if samples is None:
        return [read_score(result)]
    values = (
        list(result)
        if isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping)
        else None
    )
    if values is None or len(values) != samples:
        raise InputError(
            f"returned {repr(result)[:200]}. Return a list with a number or None for each of "
            f"the {samples} completions."
        )
    return [read_score(value) for value in values]


def _read_number(value: Any) -> float | None:
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real | decimal.Decimal) else None


def read_score(result: object) -> Score:
    entries = dict(result) if isinstance(result, Mapping) else {"score": result}
    value = entries.pop("score" if "score" in entries else "reward", "")
    number = _read_number(value)
    if number is None and value is not None:
        raise InputError(
            f"gave {repr(result)[:200]} for a sample. Give a number, None, or a dict with `score`."
        )
    extras = {str(key): _read_number(entry) for key, entry in entries.items()}
    return Score(
        number if number is not None and math.isfinite(number) else None,
        {key: extra for key, extra in extras.items() if extra is not None and math.isfinite(extra)},
    )
