"""The GPUs that can be named, with their makers' figures."""

import re
from typing import NamedTuple

from rollmesh.errors import InputError


class Gpu(NamedTuple):
    chip: str
    tflops: float  # dense bfloat16
    memory_gb: float
    memory_gb_s: float
    link_gb_s: float  # each way, to another of its node
    network_gbit: float  # of a node of eight


# Of one chip, the usual one comes first. Those without NVLink talk over PCIe.
_GPUS = (
    Gpu("A100", 312, 80, 2039, 300, 1600),
    Gpu("A100", 312, 40, 1555, 300, 400),
    Gpu("H100", 989, 80, 3350, 450, 3200),
    Gpu("H100", 989, 96, 2400, 450, 3200),
    Gpu("H200", 989, 141, 4800, 450, 3200),
    Gpu("B200", 2250, 180, 8000, 900, 3200),
    Gpu("L40S", 362, 48, 864, 31, 200),
    Gpu("4090", 165.2, 24, 1008, 31, 100),
)
# Assumed, for all of them: PCIe between a GPU and its host, and a copy between two processes.
HOST_LINK_GB_S = 25
HOST_COPY_GB_S = 10


def find_gpu(name: str) -> Gpu:
    """By its chip and any memory size in the name, as in H100 or A100-SXM-40GB."""
    alike = [gpu for gpu in _GPUS if gpu.chip in name.upper()]
    if not alike:
        known = ", ".join(dict.fromkeys(gpu.chip for gpu in _GPUS))
        raise InputError(f"the GPU `{name[:80]}` is not known. Name one of {known}.")
    size = re.search(r"(?<!\d)([1-9]\d{0,3}) ?GB", name.upper())
    memory = int(size[1]) if size else alike[0].memory_gb
    return next(
        (gpu for gpu in alike if gpu.memory_gb == memory), alike[0]._replace(memory_gb=memory)
    )
