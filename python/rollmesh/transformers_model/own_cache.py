"""Generates with the model's own cache object, which it keeps in the scheduler's state slots."""

import bisect
import dataclasses
from typing import Any

import torch

from rollmesh.transformers_model.batch import NO_STATE, Batch, Segment
from rollmesh.transformers_model.cache_objects import join_rows, select_rows
from rollmesh.transformers_model.description import OwnCacheInfo
from rollmesh.transformers_model.module import Body


@dataclasses.dataclass(eq=False)
class _Rows:
    """A cache object with a row for each of several sequences."""

    cache: Any
    count: int


@dataclasses.dataclass(eq=False)
class _Sequence:
    # The model can start again from these ids if its cache object cannot continue.
    ids: list[int]
    rows: _Rows | None = None
    row: int = 0
    keys: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # as in `Segment`


class OwnCache:
    """Sequences that decode together share one cache object, which the model updates in place.

    That object is rebuilt only at a step at which a sequence joins or leaves.
    """

    def __init__(self, body: Body, info: OwnCacheInfo) -> None:
        self._body = body
        self._info = info
        self._slots: dict[int, _Sequence] = {}
        self._has_lengths = any(each.length_dim is not None for each in info.entries.values())

    def run(self, batch: Batch) -> torch.Tensor:
        """Returns the head's input for each token."""
        ids, device = batch.ids.tolist(), batch.ids.device
        if self._info.token_width:
            self._free_overwritten(batch)
        outputs: dict[int, torch.Tensor] = {}  # by each segment's first row
        waiting: list[Segment] = []

        def run_waiting() -> None:
            for segments in self._group(waiting):
                hidden = self._extend(segments, [ids[each.rows] for each in segments], device)
                outputs.update(zip((each.first_row for each in segments), hidden, strict=True))
            waiting.clear()

        # Segments must take effect in order, so those that use the same slot do not run together.
        sources: set[int] = set()
        targets: set[int] = set()
        for segment in batch.segments:
            if {segment.source, segment.target} & targets or segment.target in sources:
                run_waiting()
                sources, targets = set(), set()
            waiting.append(segment)
            sources |= {segment.source} - {NO_STATE}
            targets |= {segment.target} - {NO_STATE}
        run_waiting()
        return torch.cat([outputs[each.first_row] for each in batch.segments])

    def _free_overwritten(self, batch: Batch) -> None:
        """Frees the cache of each sequence that the batch takes a token slot from.

        The scheduler does not say when a sequence ends, and may leave its state slot unused for
        long. This keeps the caches to those of sequences that fit `cache_tokens` together.
        """
        written = sorted(batch.slots.tolist())
        sources = {each.source for each in batch.segments}
        shrunk = set()
        for slot, sequence in self._slots.items():
            if sequence.rows and slot not in sources and _overlaps(sequence.keys, written):
                shrunk.add(sequence.rows)
                sequence.rows, sequence.row = None, 0
        for rows in shrunk:
            if staying := [each for each in self._slots.values() if each.rows is rows]:
                self._move_to_own_rows(staying, batch.ids.device)

    def _group(self, segments: list[Segment]) -> list[list[Segment]]:
        """Sorts segments into those that one call can take together."""
        groups: dict[object, list[Segment]] = {}
        for segment in segments:
            key: object = segment.first_row
            if self._info.batching != "none" and segment.size == 1 and segment.source != NO_STATE:
                earlier = self._slots[segment.source]
                if earlier.rows or not self._info.argument:  # a freed cache is rebuilt alone
                    key = ("decode", 0 if self._info.batching == "padded" else len(earlier.ids))
            groups.setdefault(key, []).append(segment)
        return list(groups.values())

    def _extend(
        self, segments: list[Segment], new_ids: list[list[int]], device: torch.device
    ) -> torch.Tensor:
        """Runs segments of one size, and returns the head's input: [segments, size, hidden]."""
        size, argument = segments[0].size, self._info.argument
        earlier = [
            _Sequence([]) if each.source == NO_STATE else self._slots[each.source]
            for each in segments
        ]
        # The model's rows follow those of the cache objects, which then need no sorting.
        places = {rows: at for at, rows in enumerate(dict.fromkeys(each.rows for each in earlier))}
        order = sorted(
            range(len(segments)), key=lambda at: (places[earlier[at].rows], earlier[at].row)
        )
        segments = [segments[at] for at in order]
        earlier, new_ids = [earlier[at] for at in order], [new_ids[at] for at in order]
        for segment in segments:
            self._slots.pop(segment.target, None)

        arguments: dict[str, Any] = {"use_cache": True} if argument else {}
        if argument and earlier[0].rows and (size == 1 or self._info.continues_prompts):
            arguments[argument] = self._take_rows(earlier, device)
            arguments |= self._place_tokens([len(each.ids) for each in earlier], size, device)
            fed = new_ids
        else:
            fed = [each.ids + new for each, new in zip(earlier, new_ids, strict=True)]
        hidden, output = self._body.run(torch.tensor(fed, device=device), **arguments)

        rows = _Rows(output[argument], len(segments)) if argument else None
        for row, segment in enumerate(segments):
            if segment.target != NO_STATE:
                ids = earlier[row].ids + new_ids[row]
                self._slots[segment.target] = _Sequence(ids, rows, row, segment.keys)
        hidden = hidden[:, -size:]
        return hidden if order == sorted(order) else hidden[torch.tensor(order).argsort()]

    def _take_rows(self, sequences: list[_Sequence], device: torch.device) -> Any:
        """Returns a cache object with the sequences' rows, which the model may change."""
        wanted: dict[_Rows, list[_Sequence]] = {}
        for sequence in sequences:
            assert sequence.rows
            wanted.setdefault(sequence.rows, []).append(sequence)
        remaining: dict[_Rows, list[_Sequence]] = {rows: [] for rows in wanted}
        for sequence in self._slots.values():
            if sequence.rows in remaining:
                remaining[sequence.rows].append(sequence)

        parts = []
        for rows, taken in wanted.items():
            staying = remaining[rows]
            is_whole = [each.row for each in taken] == list(range(rows.count))
            parts.append(rows.cache if is_whole and not staying else self._select(taken, device))
            # Otherwise a finished sequence would keep the whole of an old batch in memory.
            if 0 < len(staying) < rows.count:
                self._move_to_own_rows(staying, device)
            if not staying:
                rows.cache = None
        length = max(len(each.ids) for each in sequences)
        return parts[0] if len(parts) == 1 else join_rows(parts, self._info.entries, length)

    def _move_to_own_rows(self, sequences: list[_Sequence], device: torch.device) -> None:
        rows = _Rows(self._select(sequences, device), len(sequences))
        for row, sequence in enumerate(sequences):
            sequence.rows, sequence.row = rows, row

    def _select(self, sequences: list[_Sequence], device: torch.device) -> Any:
        assert sequences[0].rows
        rows = torch.tensor([each.row for each in sequences], device=device)
        length = max(len(each.ids) for each in sequences)
        return select_rows(sequences[0].rows.cache, self._info.entries, rows, length)

    def _place_tokens(self, lengths: list[int], size: int, device: torch.device) -> dict[str, Any]:
        """Returns the arguments that put `size` new tokens after those that each row has."""
        starts = torch.tensor(lengths, device=device).unsqueeze(1)
        arguments = {}
        if self._info.needs_positions:
            arguments["position_ids"] = starts + torch.arange(size, device=device)
        if self._has_lengths and min(lengths) < max(lengths):
            distances = torch.arange(max(lengths), -size, -1, device=device)
            arguments["attention_mask"] = (distances <= starts).long()
        return arguments


def _overlaps(runs: list[tuple[int, int]], sorted_slots: list[int]) -> bool:
    return any(
        bisect.bisect_left(sorted_slots, first) < bisect.bisect_left(sorted_slots, first + size)
        for first, size in runs
    )
