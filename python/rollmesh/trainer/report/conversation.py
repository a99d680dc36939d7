"""Lays out an episode's messages for the report, within a bounded size."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollmesh.trainer.sample_tables import MAX_CHARACTERS, Episode, LoggedSample, to_text

# These limits apply to an episode, with all its sequences.
_MAX_MESSAGES = 40
_MAX_EPISODE_CHARACTERS = 8000
_TEXTS = ("reasoning", "content", "tool_calls")

Message = Mapping[str, Any]
ShownMessage = dict[str, Any]


def has_conversation(sample: LoggedSample) -> bool:
    """In an older run, `messages` may be any value that a reward passed to `log_extra`."""
    messages = sample.get("messages")
    return (
        isinstance(messages, list)
        and all(isinstance(each, Mapping) and "role" in each for each in messages)
        and any(each.get("sampled") for each in messages)
    )


def describe_conversation(episode: Episode) -> list[ShownMessage]:
    """Returns the messages of all sequences in order, each with its sequence's `heading`.

    A long episode loses its middle messages, and the next one counts them in `omitted_before`.
    """
    shown = [each for number in range(len(episode)) for each in _list_messages(episode, number)]
    if (omitted := len(shown) - _MAX_MESSAGES) > 0:
        half = _MAX_MESSAGES // 2
        del shown[half : half + omitted]
        shown[half]["omitted_before"] = omitted
    texts = [(message, key) for message in shown for key in _TEXTS if key in message]
    limit = _find_text_limit([len(message[key]) for message, key in texts])
    for message, key in texts:
        message[key] = to_text(message[key], limit)
    return shown


def _find_text_limit(lengths: Sequence[int]) -> int:
    """Returns the length to which the longest texts must be cut for the episode to fit."""
    return bisect.bisect_right(
        range(1, MAX_CHARACTERS + 1),
        _MAX_EPISODE_CHARACTERS,
        key=lambda limit: sum(min(length, limit) for length in lengths),
    )


def _list_messages(episode: Episode, number: int) -> Iterator[ShownMessage]:
    """Leaves out the context that the sequence shares with the previous one."""
    sequence = episode[number]
    messages = sequence["messages"]
    shared = _count_shared(messages, episode[number - 1]["messages"]) if number else 0
    heading = f"Sequence {number + 1} of {len(episode)}" if len(episode) > 1 else ""
    if shared:
        count = f"{shared} messages" if shared > 1 else "message"
        heading += f", after the first {count} of sequence {number}"
    turns = _list_turns(sequence)
    for message in messages[shared:]:
        texts = message.get("reasoning_content"), message.get("content"), _write_calls(message)
        yield {
            "heading": heading,
            "role": to_text(message["role"]),
            **{key: to_text(text) for key, text in zip(_TEXTS, texts, strict=True) if text},
            **({"turn": next(turns, {})} if message.get("sampled") else {}),
        }


def _count_shared(messages: Sequence[Message], previous: Sequence[Message]) -> int:
    def essence(message: Message) -> object:
        texts = (message.get(key) or "" for key in ("reasoning_content", "content"))
        return message["role"], *texts, _write_calls(message)

    pairs = zip(messages, previous, strict=False)
    is_shared = (not own.get("sampled") and essence(own) == essence(other) for own, other in pairs)
    return sum(itertools.takewhile(bool, is_shared))


def _list_turns(sequence: LoggedSample) -> Iterator[dict[str, Any]]:
    """Yields what the log tells of each sampled message. A held-out sample has no `mask`."""
    mask = sequence.get("mask", ())
    trained = {"is_trained": bool(mask) and not sequence.get("spare")}
    if "sequence" in sequence:
        for call in sequence["calls"]:
            figures = {key: call[key] for key in ("temperature", "reward") if key in call}
            yield trained | {"tokens": call["end"] - call["start"]} | figures
    else:
        for is_sampled, tokens in itertools.groupby(mask):
            if is_sampled:
                yield trained | {"tokens": len(list(tokens))}


def _write_calls(message: Message) -> str:
    functions = (call["function"] for call in message.get("tool_calls") or ())
    return "\n".join(f"{each['name']}({to_text(each['arguments'])})" for each in functions)
