"""Converts what users' functions return or raise into messages that hold only built-in types.

The run's process can then unpickle them without importing the user's code.
"""

import decimal
import json
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from rollmesh.errors import InputError
from rollmesh.user_code.loading import users_traceback
from rollmesh.user_code.protocol import (
    AgentResult,
    Failure,
    Observation,
    RewardLog,
    Score,
    Scores,
    ToolResult,
)

_LONGEST_QUOTE = 200


def read_error(error: BaseException) -> Failure:
    if isinstance(error, InputError):
        return Failure(str(error))
    return Failure(f"raised:\n{users_traceback(error)}", _exact_str(str(error)))


def read_tool_result(result: object) -> ToolResult:
    content = to_plain(result) if isinstance(result, list) else _exact_str(str(result))
    return ToolResult(_read_text(result), content)


def read_scores(result: object, samples: int | None, log: RewardLog) -> Scores:
    """Converts a reward function's return value to `Scores`.

    `samples` is the number of scores that it must list, or None if it is a single score.
    """
    if samples is None:
        return Scores([_read_score(result)])
    is_list = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping)
    values = list(result) if is_list and isinstance(result, Iterable) else []
    if len(values) != samples:
        raise InputError(
            f"returned {_quote(result)}. Return a list with a number or None for each of "
            f"the {samples} completions."
        )
    return Scores(
        [_read_score(each) for each in values], RewardLog(log.metrics, to_plain(log.columns))
    )


def read_agent_result(result: object) -> AgentResult:
    """Converts what an agent returns: a reward, a transcript, None or a dict of its results."""
    key = "transcript" if isinstance(result, str | list) else "reward"
    entries = dict(result) if isinstance(result, Mapping) else {key: result}
    has_results = entries.keys() & {"reward", "transcript", "call_rewards"}
    transcript = to_plain(entries.pop("transcript", None))
    calls: Any = entries.pop("call_rewards", None) or {}
    reward = entries.pop("reward", None)
    numbers = [*calls.values()] if isinstance(calls, Mapping) else [None]
    numbers += [] if reward is None else [reward]
    if not has_results or not _is_transcript(transcript) or None in map(_read_number, numbers):
        raise InputError(
            f"returned {_quote(result)}. Return a number, a text, a list of messages, or a dict "
            "with any of `reward`, `transcript` and `call_rewards`."
        )
    score = Score(_read_number(0 if reward is None and calls else reward), _read_numbers(entries))
    return AgentResult(score, transcript, _read_numbers(calls))


def _is_transcript(value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(message, dict) and "role" in message for message in value)
    return isinstance(value, str | None)


def read_reset(result: object) -> Observation:
    return Observation(_read_observation(result[0] if isinstance(result, tuple) else result))


def read_reward(result: object) -> Observation:
    return Observation(score=_read_score(result))


def read_step(result: object) -> Observation:
    if not isinstance(result, tuple) or len(result) not in (3, 4, 5):
        raise InputError(
            f"returned {_quote(result)} from `step`. Return (observation, reward, done)."
        )
    is_truncated = len(result) == 5 and result[3]  # Gymnasium's `truncated`
    return Observation(
        _read_observation(result[0]), bool(result[2] or is_truncated), _read_score(result[1])
    )


def _read_score(result: object) -> Score:
    entries = dict(result) if isinstance(result, Mapping) else {"score": result}
    # A missing key gives "", which is refused below. None would mean "no reward".
    value = entries.pop("score" if "score" in entries else "reward", "")
    number = _read_number(value)
    if number is None and value is not None:
        raise InputError(
            f"gave {_quote(result)} for a sample. Give a number, None, or a dict with `score`."
        )
    return Score(number, _read_numbers(entries))


def _read_numbers(entries: Mapping[Any, Any]) -> dict[str, float]:
    read = {str(key): _read_number(entry) for key, entry in entries.items()}
    return {key: number for key, number in read.items() if number is not None}


def _read_number(value: Any) -> float | None:
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    try:
        return float(value) if isinstance(value, numbers.Real | decimal.Decimal) else None
    except OverflowError:
        return math.inf


def _read_observation(value: object) -> str:
    return "" if value is None else _read_text(value)


def _read_text(result: object) -> str:
    """Returns the text that the model sees for a result."""
    if isinstance(result, str):
        return _exact_str(result)
    return json.dumps(result, ensure_ascii=False, default=str)


def _exact_str(text: str) -> str:
    """Converts a subclass of str, such as a user's enum, to a plain str."""
    return str.__str__(text)


def to_plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_exact_str(str(key)): to_plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(to_plain, value))
    if hasattr(value, "model_dump"):  # the messages of OpenAI's and Anthropic's clients
        return to_plain(value.model_dump(exclude_none=True))
    if hasattr(value, "tolist"):
        return to_plain(value.tolist())
    is_plain = value is None or type(value) in (bool, int, float, bytes)
    return value if is_plain else _exact_str(value if isinstance(value, str) else str(value))


def _quote(result: object) -> str:
    """Quotes the whole result or none of it, since a truncated secret could not be found and
    hidden."""
    text = repr(result)
    return text if len(text) <= _LONGEST_QUOTE else f"a value of type {type(result).__name__}"
