"""The cost model's constants, as benchmarks/fit_costs.py has fitted them to published runs."""

import functools
import json
import math
import re
from importlib.resources import files
from typing import Literal

from rollmesh._engine import core
from rollmesh.planning.gpus import HOST_COPY_GB_S, HOST_LINK_GB_S, Gpu

WorkloadKind = Literal["training", "generation"]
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
def read_table(kind: WorkloadKind) -> Table:
    table: Table = json.loads((files("rollmesh.planning") / "constants.json").read_text())[kind]
    return table


def find_tuning(kind: WorkloadKind, framework: str, chip: str) -> core.Tuning:
    table = read_table(kind)
    by_chip = table.get(family_of(framework), table[""])
    return core.Tuning(by_chip.get(chip, by_chip[""]))


def make_device(
    gpu: Gpu,
    value_bytes: int,
    cap: float = math.inf,
    *,
    sends_through_host: bool = False,
    host_bytes: float = math.inf,
) -> core.Device:
    """With the constants of a framework that is as good as the published ones. Unlike those,
    Rollmesh `sends_through_host` memory all that is not a collective."""
    network = gpu.network_gbit * 1e9 / 8 / 8
    training = find_tuning("training", "", gpu.chip)
    # Seconds per byte: down to the sender's host, across, and up to the receiver.
    near = (2 / HOST_LINK_GB_S + 1 / HOST_COPY_GB_S) / 1e9
    far = near + 1 / (network * training.constants["network_share"])
    return core.Device(
        free_bytes=int(min(cap, gpu.memory_gb * 2**30 * _FREE_SHARE)),
        efficient_tokens=_EFFICIENT_TOKENS,
        is_fused=_IS_FUSED,
        # float32 does without the tensor cores.
        flops=gpu.tflops * 1e12 * {1: 2, 2: 1, 4: 1 / 15}[value_bytes],
        bandwidth=gpu.memory_gb_s * 1e9,
        link=gpu.link_gb_s * 1e9,
        network=network,
        host_link=HOST_LINK_GB_S * 1e9,
        training=training,
        generation=find_tuning("generation", "", gpu.chip),
        message_link=1 / near if sends_through_host else 0,
        message_network=1 / far if sends_through_host else 0,
        host_bytes=host_bytes,
    )
