"""Times the CPU's attention over long sequences beside torch's fused attention, in float32."""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from compare import print_table
from rollmesh._engine import core

# The KV caches of all layers exceed the processor's cache, so a decoding pass reads from memory.
_DECODING_BYTES = 2**29
_PASS_TOKENS = 512


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    size: int


SHAPES = {"SmolLM2-135M": Shape(9, 3, 64), "Qwen3-1.7B": Shape(16, 8, 128)}
Work = Callable[[], object]


class Layer:
    """One layer's attention of the last `queries` tokens of a sequence of `length`."""

    def __init__(self, kernels: core.Kernels, shape: Shape, queries: int, length: int) -> None:
        self._kernels = kernels
        self._queries = torch.randn(queries, shape.heads, shape.size)
        keys, values = torch.randn(2, shape.kv_heads, length, shape.size)
        self._kv = core.KeyValues(keys, values)
        self._metadata = kernels.plan_attention([core.Segment(0, queries, [(0, length)])])
        # torch is fastest if the heads that share keys count as queries, and it has no mask.
        grouped = self._queries.transpose(0, 1).reshape(shape.kv_heads, -1, shape.size)
        self._dense = [each[None].detach().requires_grad_() for each in (grouped, keys, values)]

    def forward(self) -> torch.Tensor:
        return self._kernels.attention(self._queries, self._kv, self._metadata)

    def forward_in_torch(self) -> torch.Tensor:
        queries, keys, values = self._dense
        return functional.scaled_dot_product_attention(queries, keys, values)

    def bind_backward(self) -> tuple[Work, Work]:
        y, dense = self.forward(), self.forward_in_torch()
        return (
            lambda: self._kernels.attention_backward(y, y, self._queries, self._kv, self._metadata),
            lambda: torch.autograd.grad(dense, self._dense, dense.detach(), retain_graph=True),
        )


def compare(works: tuple[Work, Work], rounds: int, calls: int = 1) -> str:
    """Returns the cells for the first's best time per call, and its speed against the second."""
    seconds: list[list[float]] = [[], []]
    for _, side in itertools.product(range(rounds), range(2)):
        start = time.perf_counter()
        works[side]()
        seconds[side].append(time.perf_counter() - start)
    ours, theirs = map(min, seconds)
    return f"{1000 * ours / calls:.3g} | {theirs / ours:.2f}x"


def measure(kernels: core.Kernels, shape: Shape, length: int, rounds: int) -> str:
    count = -(-_DECODING_BYTES // (8 * shape.kv_heads * length * shape.size))
    layers = [Layer(kernels, shape, 1, length) for _ in range(count)]
    decoding = (
        lambda: [each.forward() for each in layers],
        lambda: [each.forward_in_torch() for each in layers],
    )
    layer = Layer(kernels, shape, _PASS_TOKENS, length)
    return " | ".join(
        (
            compare(decoding, rounds, count),
            compare((layer.forward, layer.forward_in_torch), rounds),
            compare(layer.bind_backward(), rounds),
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 16384, 32768])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    kernels = core.open_kernels(torch.device("cpu"), "auto")
    print_table(
        "Heads of | Keys | Decoding, ms | Speed | Forward, ms | Speed | Backward, ms | Speed",
        [
            f"{name} | {length:,} | {measure(kernels, SHAPES[name], length, args.rounds)}"
            for name, length in itertools.product(args.shapes, args.lengths)
        ],
    )


if __name__ == "__main__":
    main()
