"""Captures CUDA graphs on behalf of the engine, which is built without CUDA's headers."""

import weakref
from collections.abc import Callable
from typing import Any

import torch


class CudaGraphRecorder:
    def __init__(self) -> None:
        self._cuda: Any = torch.cuda
        self._stream = self._cuda.Stream()
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Captures the kernels that `work` launches, and returns a function that replays them."""
        cuda = self._cuda
        # Run once without capturing. Libraries such as cuBLAS initialise a stream on its first use,
        # and that must not be part of the graph.
        self._stream.wait_stream(cuda.current_stream())
        with cuda.stream(self._stream):
            work()
        cuda.current_stream().wait_stream(self._stream)

        # Only one graph is replayed at a time, so all share one memory pool. torch frees a pool
        # with its last graph, so the handle must come from a graph that is still alive.
        pool = next((other.pool() for other in self._graphs), None)
        graph = cuda.CUDAGraph()
        # The outer context restores the current stream even if the capture fails.
        with (
            cuda.stream(self._stream),
            cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
        ):
            work()
        self._graphs.add(graph)
        replay: Callable[[], None] = graph.replay
        return replay
