"""Tests which ways of running a model give the results of its plain forward pass.

A probe runs the code that the workers will run. A way that raises an error has failed its probe.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, Literal

import torch

from rollmesh._engine import core
from rollmesh.errors import InputError
from rollmesh.transformers_model import paged
from rollmesh.transformers_model.batch import NO_STATE, Batch, Segment
from rollmesh.transformers_model.cache_objects import list_values
from rollmesh.transformers_model.description import AttentionCall, CacheEntry, OwnCacheInfo
from rollmesh.transformers_model.module import Body
from rollmesh.transformers_model.own_cache import OwnCache
from rollmesh.transformers_model.whole_sequences import run_whole_sequences

# The error that rounding may cause, as a share of the largest value.
_TOLERANCE = 3e-4
_LENGTH = 12
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
# Padding moves a sequence's tokens within the cache. Other layers, such as those that pool runs of
# tokens, could go wrong at lengths that no probe reaches.
_PADDABLE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttention", "DummyLayer")
# The sizes of a small and a large run, whose caches are compared. They differ, so that they tell a
# cache's two dimensions apart. A sliding window must not cut either run.
_BATCH_SIZES = _SMALL_BATCH, _LARGE_BATCH = 3, 5
_LENGTHS = _SMALL_LENGTH, _LARGE_LENGTH = 1, 2

# A segment of a probe: its sequence, its first and end positions, and its two state slots.
_Piece = tuple[int, int, int, int, int]
# Sequence 1 shares its first 4 tokens with sequence 0. In these batches, the sequences fork, decode
# at equal and at different lengths, pause, and resume in another order.
_DECODING: list[list[_Piece]] = [
    [(0, 0, 4, NO_STATE, 3), (2, 0, 9, NO_STATE, 2)],
    [(0, 4, 5, 3, 0), (1, 4, 5, 3, 1)],
    [(2, 9, 10, 2, 2), (1, 5, 6, 1, 1), (0, 5, 6, 0, 0)],
    [(2, 10, 11, 2, 2), (1, 6, 7, 1, 1), (0, 6, 7, 0, 0)],
    [(0, 7, 8, 0, 0)],
]
_PREFILL: list[list[_Piece]] = [[(0, 0, 5, NO_STATE, 0), (0, 5, 10, 0, 1)], [(0, 10, 11, 1, 1)]]


class Probes:
    def __init__(self, body: Body, ids: torch.Tensor) -> None:
        """`ids` are ordinary tokens, from which the probes' sequences are drawn."""
        generator = torch.Generator().manual_seed(0)
        self._body = body
        self._ids = ids[torch.randint(len(ids), (3, _LENGTH), generator=generator)]
        self._ids[1, :4] = self._ids[0, :4]
        self._expected = torch.cat([body.run(each[None])[0] for each in self._ids])
        if not self._expected.isfinite().all():
            raise ValueError("its outputs are not finite")

    def check_causality(self) -> None:
        if not self._is_close(self._expected[0, :4], self._expected[1, :4]):
            raise InputError(
                "its output for a token depends on later tokens, or on chance. Give a causal "
                "language model. An encoder such as BERT needs `is_decoder` in config.json."
            )

    def fit_logits(self, vocabulary: int) -> tuple[float, float]:
        """Returns the scale and the cap that the model applies to its head's output, or 0 for no
        cap. Raises InputError if it does anything else to the logits."""
        given = torch.logspace(-4, 9, vocabulary) * (-1) ** torch.arange(vocabulary)
        found = self._body.finish_logits(self._ids[:1, :2], given.expand(1, 2, -1)).float()
        if found.shape == (1, 2, vocabulary):
            first, last = found[0, 0, [0, -1]].tolist()
            scale = first / given[0].item()
            scale = 1 if abs(scale - 1) < 1e-6 else scale
            cap = abs(last) if abs(last) < abs(scale * given[-1].item()) / 2 else 0
            expected = cap * torch.tanh(given * scale / cap) if cap else given * scale
            if torch.allclose(found, expected, rtol=1e-4, atol=0):
                return scale, cap
        raise InputError(
            "it changes its logits in another way than by a factor or a soft cap, which Rollmesh "
            "does not compute. Use another model."
        )

    def scores_head_input(self, classifier: Any) -> bool:
        """Whether a sequence classifier with the model's body gives `score` what the model gives
        its head. It replaces the classifier's modules."""
        for name, child in self._body.module.named_children():
            if hasattr(classifier, name):
                setattr(classifier, name, child)
        classifier.score = torch.nn.Identity()
        found = classifier.eval()(input_ids=self._ids[:1], use_cache=False).logits
        return self._is_close(found, self._expected[:1, -1])

    def batches_sequences(self) -> bool:
        pieces = [(0, 0, 12, NO_STATE, NO_STATE), (2, 0, 10, NO_STATE, NO_STATE)]
        return self._passes(
            [pieces], lambda batch: run_whole_sequences(self._body, batch, together=True)
        )

    def probe_paged_attention(self, max_positions: int) -> list[AttentionCall]:
        """Returns the model's attention calls if paged attention can serve them, or else none."""
        try:
            calls = paged.list_attention_calls(self._body, self._ids[0], max_positions)
        except Exception:
            return []
        kernels = core.open_kernels(torch.device("cpu"), "reference")
        attention = paged.PagedAttention(self._body, kernels, calls, torch.float32)
        cache = [torch.zeros(2, each.kv_heads, 3 * _LENGTH, each.size).unbind() for each in calls]
        batches = [
            [(index, first, end, NO_STATE, NO_STATE) for index, first, end in pieces]
            for pieces in ([(0, 0, 5), (2, 0, 9)], [(2, 9, 10), (0, 5, 12), (1, 0, 3)])
        ]
        with paged.install(self._body, attention.attend):
            works = calls and self._passes(batches, lambda batch: attention.run(batch, cache))
        return calls if works else []

    def describe_cache(self) -> OwnCacheInfo:
        """Finds the model's cache object and its dimensions. It does not test how to batch it."""

        def run(rows: int, length: int) -> Any:
            return self._body.run(self._ids[0, :length].repeat(rows, 1), use_cache=True)[1]

        info = OwnCacheInfo()
        with contextlib.suppress(Exception):
            large = run(_LARGE_BATCH, _LARGE_LENGTH)
            names = filter(self._body.takes, _CACHE_ARGUMENTS)
            info.argument = argument = next(each for each in names if large.get(each) is not None)
            try:
                small = run(_SMALL_BATCH, _SMALL_LENGTH)[argument]
            except Exception:  # the model cannot decode a batch, so only the sizes are of use
                small = run(_SMALL_BATCH, _LARGE_LENGTH)[argument]
                info = _compare_caches(argument, small, large[argument])
                return info.model_copy(update={"batching": "none", "entries": {}})
            return _compare_caches(argument, small, large[argument])
        return info

    def probe_own_cache(self, info: OwnCacheInfo, *, together: bool) -> OwnCacheInfo:
        """Returns the fastest way to generate that passes, starting from `describe_cache`."""

        def passes(batches: list[list[_Piece]], way: OwnCacheInfo) -> bool:
            return self._passes(batches, OwnCache(self._body, way).run)

        ways: list[Literal["padded", "equal", "none"]] = ["padded", "equal", "none"]
        # Some models must be told the positions, and others number them in a way of their own.
        for batching, needs_positions in itertools.product(
            ways[ways.index(info.batching if together else "none") :],
            [True, False] if self._body.takes("position_ids") else [False],
        ):
            way = info.model_copy(update={"batching": batching, "continues_prompts": True})
            way.needs_positions = needs_positions
            if info.argument and passes(_DECODING, way):
                return way.model_copy(update={"continues_prompts": passes(_PREFILL, way)})
        return OwnCacheInfo(batching="equal" if together else "none")

    def _passes(self, batches: list[list[_Piece]], run: Callable[[Batch], torch.Tensor]) -> bool:
        try:
            for pieces in batches:
                expected = [self._expected[index, first:end] for index, first, end, *_ in pieces]
                if not self._is_close(run(self._pack(pieces, batches)), torch.cat(expected)):
                    return False
        except Exception:
            return False
        return True

    def _pack(self, pieces: list[_Piece], batches: list[list[_Piece]]) -> Batch:
        sizes = [end - first for _, first, end, *_ in pieces]
        segments, ids, positions, slots = [], [], [], []
        for row, piece in zip(itertools.accumulate([0, *sizes]), pieces, strict=False):
            index, first, end, source, target = piece
            # A lone batch has no cache, so its slots are its rows.
            base = row if len(batches) == 1 else index * _LENGTH
            segments.append(Segment(row, end - first, [(base, end)], source, target))
            ids.append(self._ids[index, first:end])
            positions.append(torch.arange(first, end))
            slots.append(base + positions[-1])
        return Batch(torch.cat(ids), torch.cat(positions), torch.cat(slots), segments)

    @staticmethod
    def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
        error = (found - expected).abs().max()
        return found.shape == expected.shape and bool(error <= _TOLERANCE * expected.abs().max())


def _compare_caches(argument: str, small: Any, large: Any) -> OwnCacheInfo:
    """Takes the caches of the two runs that `_BATCH_SIZES` and `_LENGTHS` describe."""
    layers = getattr(getattr(large, "self_attention_cache", large), "layers", [])
    can_pad = all(type(each).__name__.startswith(_PADDABLE_LAYERS) for each in layers)
    info = OwnCacheInfo(argument=argument, batching="padded" if can_pad else "equal")
    before = list_values(small)
    for path, value in list_values(large).items():
        old = before.get(path)
        if isinstance(value, torch.Tensor) and value.ndim > 0:
            is_alike = isinstance(old, torch.Tensor) and old.ndim == value.ndim
            sizes = list(zip(old.shape, value.shape, strict=True)) if is_alike else []  # type: ignore[union-attr]
            changed = [pair for pair in sizes if pair[0] != pair[1]]
            if sorted(changed) in ([_BATCH_SIZES], sorted([_LENGTHS, _BATCH_SIZES])):
                length_dim = sizes.index(_LENGTHS) if len(changed) == 2 else None
                info.entries[path] = CacheEntry(
                    batch_dim=sizes.index(_BATCH_SIZES), length_dim=length_dim
                )
            elif changed or not is_alike:
                info.batching = "none"
            if _LENGTHS in changed:
                info.token_width += value.numel() // (_LARGE_BATCH * _LARGE_LENGTH)
            elif changed:
                info.sequence_width += value.numel() // _LARGE_BATCH
        elif isinstance(value, int | torch.Tensor) and (old, value) == _LENGTHS:
            info.entries[path] = CacheEntry(is_counter=True)
    if info.batching == "none":
        info.entries = {}
    return info
