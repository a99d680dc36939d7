"""Picks a few of a step's samples, and lays them out for the loggers and the report."""

import itertools
import json
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rollmesh.errors import printable

MAX_CHARACTERS = 4000
_GAP = "\n[...]\n"

# A line of samples.jsonl or eval_samples.jsonl.
LoggedSample = Mapping[str, Any]
# The lines of one sample. Only an agent's episode can have several, one for each of its sequences.
Episode = Sequence[LoggedSample]
Cells = dict[str, str | float | None]


def list_episodes(samples: Iterable[LoggedSample]) -> Iterator[Episode]:
    """Takes the lines of one step or one evaluation."""
    for _, lines in itertools.groupby(samples, lambda each: (each["row"], each.get("sample"))):
        episode: list[LoggedSample] = []
        for line in lines:
            if episode and not line.get("sequence"):
                yield episode
                episode = []
            episode.append(line)
        yield episode


def is_cut_off(episode: Episode) -> bool:
    return any(each.get("finish") == "length" for each in episode)


def count_tokens(episode: Episode) -> int:
    """Returns a training sample's length as `completion_tokens` counts it, which for an agent is
    the length of its answers."""
    if "sequence" not in episode[0]:
        return len(episode[0]["completion_ids"])
    return sum(call["end"] - call["start"] for each in episode for call in each["calls"])


def pick_groups(
    samples: Iterable[LoggedSample], groups: int, samples_per_group: int
) -> list[list[Episode]]:
    """Returns the first samples of the first groups. Held-out parts take turns to give a group."""
    by_part: dict[object, dict[int, list[Episode]]] = {}
    for episode in list_episodes(samples):
        sample = episode[0]
        rows = by_part.setdefault(str(sample.get("part")), {})
        if sample["row"] in rows or len(rows) < groups:
            group = rows.setdefault(sample["row"], [])
            if len(group) < samples_per_group:
                group.append(episode)
    turns = itertools.zip_longest(*(rows.values() for rows in by_part.values()))
    return [group for turn in turns for group in turn if group][:groups]


def to_cells(episode: Episode) -> Cells:
    """Returns what people read of a sample, by column. Long text loses its middle."""
    sample = _join_sequences(episode) if len(episode) > 1 else episode[0]
    texts = ("part", "prompt", "completion", "ground_truth", "finish")
    cells: Cells = {key: to_text(sample[key]) for key in texts if sample.get(key) is not None}
    cells["reward"] = sample.get("reward")
    if isinstance(rewards := sample.get("rewards"), Mapping):  # `log_extra` may have used the name
        cells |= {f"reward/{name}": value for name, value in rewards.items()}
    return cells | {"advantage": sample.get("advantage")}


def shorten(value: object, limit: int = MAX_CHARACTERS) -> object:
    """Returns the value, or its text without the middle if that is long."""
    if len(text := _write(value)) <= limit:
        return value
    half = (limit - len(_GAP)) // 2
    return f"{text[:half]}{_GAP}{text[-half:]}"


def to_text(value: object, limit: int = MAX_CHARACTERS) -> str:
    return printable(_write(shorten(value, limit)).replace("\r\n", "\n"))


def _join_sequences(episode: Episode) -> LoggedSample:
    """The sequences share their rewards. Their advantages differ if single calls have rewards."""
    first = episode[0]
    texts = (f"[sequence {at}]\n{each['completion']}" for at, each in enumerate(episode, 1))
    joined = {**first, "completion": "\n".join(texts)}
    if is_cut_off(episode):
        joined["finish"] = "length"
    if first.get("advantage") is not None:
        joined["advantage"] = statistics.fmean(
            [each["advantage"] for each in episode], [count_tokens([each]) for each in episode]
        )
    return joined


def _write(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
