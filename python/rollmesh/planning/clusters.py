"""Clusters that are described, to plan for without having them."""

import math
import re
from pathlib import Path
from typing import Annotated

import pydantic

from rollmesh._engine import core
from rollmesh.config.fields import Section
from rollmesh.config.placement import MAX_WORKERS, WorkerCount
from rollmesh.config.recipe_file import read_yaml
from rollmesh.errors import InputError
from rollmesh.planning.constants import make_device
from rollmesh.planning.gpus import Gpu, find_gpu

_Figure = Annotated[float, pydantic.Field(ge=1e-3, le=1e6)] | None


class _Nodes(Section):
    gpu: str
    count: WorkerCount = 1
    gpus: WorkerCount = 8
    tflops: _Figure = None
    memory_gb: _Figure = None
    memory_gb_s: _Figure = None
    link_gb_s: _Figure = None
    network_gbit: _Figure = None
    host_memory_gb: _Figure = None

    def describe_gpu(self) -> Gpu:
        figures = self.model_dump(include=set(Gpu._fields), exclude_none=True)
        if self.network_gbit:
            figures["network_gbit"] *= 8 / self.gpus
        is_whole = len(figures) == len(Gpu._fields) - 1
        return Gpu(self.gpu, **figures) if is_whole else find_gpu(self.gpu)._replace(**figures)


class _File(Section):
    nodes: Annotated[list[_Nodes], pydantic.Field(min_length=1, max_length=16)]


class ClusterSpec:
    def __init__(self, text: str) -> None:
        """`text` is as in 16x8xH100, 8xH100 or H100, or the path of a file."""
        self.name = text
        short = re.fullmatch(r"(?:(\d+)x)??(?:(\d+)x)?([^\W\d][\w -]*|4090)", text, re.IGNORECASE)
        try:
            if short and not Path(text).is_file():
                count, gpus = int(short[1] or 1), int(short[2] or 1)
                if not short[1] and gpus > 8 and gpus % 8 == 0:
                    count, gpus = gpus // 8, 8
                self._nodes = [_Nodes(gpu=short[3], count=count, gpus=gpus)]
            else:
                self._nodes = _File.model_validate(
                    read_yaml(Path(text), "cluster file, or NODESxGPUSxNAME")
                ).nodes
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, fault["loc"]))
            raise InputError(
                f"cluster {text}: `{key}`: {fault['msg']}. Write `nodes:` and a list of "
                f"{{{', '.join(_Nodes.model_fields)}}}."
            ) from None
        self._gpus = [nodes.describe_gpu() for nodes in self._nodes]
        self.size = sum(nodes.count * nodes.gpus for nodes in self._nodes)
        self.node_size = min(nodes.gpus for nodes in self._nodes)
        if self.size > MAX_WORKERS:
            raise InputError(
                f"cluster {text} has {self.size:,} GPUs, but a run has at most {MAX_WORKERS:,}."
            )

    def describe(self, cap: float, *, bfloat16: bool) -> list[core.Nodes]:
        """With at most `cap` free bytes on each GPU."""
        described = []
        for gpu, nodes in zip(self._gpus, self._nodes, strict=True):
            host_bytes = (nodes.host_memory_gb or math.inf) * 2**30 / nodes.gpus
            device = make_device(
                gpu, 2 if bfloat16 else 4, cap, sends_through_host=True, host_bytes=host_bytes
            )
            described.append(core.Nodes(device, nodes.count, nodes.gpus))
        return described
