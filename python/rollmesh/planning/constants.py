"""The cost model's constants, as benchmarks/fit_costs.py has fitted them to published runs."""

import functools
import json
import math
import re
from importlib.resources import files
from typing import Literal

from rollmesh.engine import core
from rollmesh.planning.gpus import HOST_LINK_GB_S, Gpu

Kind = Literal["training", "generation"]
# By framework, and then by chip. "" stands for any other.
Table = dict[str, dict[str, dict[str, float]]]

# Of a GPU's memory, what the driver and the communication libraries leave.
_FREE_SHARE = 0.97
# As the engine's kernels report them on a GPU.
_EFFICIENT_TOKENS, _IS_FUSED = 16384, False


def family_of(framework: str) -> str:
    """Its name without versions and remarks."""
    return re.sub(r"\(.*\)|\sv?[\d.]+", "", framework).strip().lower()


@functools.cache
def read_table(kind: Kind) -> Table:
    table: Table = json.loads((files("rollmesh.planning") / "constants.json").read_text())[kind]
    return table


def find_tuning(kind: Kind, framework: str, chip: str) -> core.Tuning:
    table = read_table(kind)
    by_chip = table.get(family_of(framework), table[""])
    return core.Tuning(by_chip.get(chip, by_chip[""]))


def make_device(gpu: Gpu, value_bytes: int, cap: float = math.inf) -> core.Device:
    """With the constants of a framework that is as good as the published ones."""
    return core.Device(
        free_bytes=int(min(cap, gpu.memory_gb * 2**30 * _FREE_SHARE)),
        efficient_tokens=_EFFICIENT_TOKENS,
        is_fused=_IS_FUSED,
        # float32 does without the tensor cores.
        flops=gpu.tflops * 1e12 * {1: 2, 2: 1, 4: 1 / 15}[value_bytes],
        bandwidth=gpu.memory_gb_s * 1e9,
        link=gpu.link_gb_s * 1e9,
        network=gpu.network_gbit * 1e9 / 8 / 8,
        host_link=HOST_LINK_GB_S * 1e9,
        training=find_tuning("training", "", gpu.chip),
        generation=find_tuning("generation", "", gpu.chip),
    )
