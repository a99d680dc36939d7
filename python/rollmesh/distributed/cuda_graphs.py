"""Records CUDA graphs for the engine, which is built without CUDA's headers."""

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
        cuda = self._cuda
        # Libraries set a stream up on its first use, which must not be recorded.
        self._stream.wait_stream(cuda.current_stream())
        with cuda.stream(self._stream):
            work()
        cuda.current_stream().wait_stream(self._stream)

        # Graphs take turns, so they share their memory. A pool ends with its last graph.
        pool = next((other.pool() for other in self._graphs), None)
        graph = cuda.CUDAGraph()
        # The outer context restores the stream even if the recording fails.
        with (
            cuda.stream(self._stream),
            cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
        ):
            work()
        self._graphs.add(graph)
        replay: Callable[[], None] = graph.replay
        return replay
