"""Measuring a worker's resources."""

import resource

import psutil
import pytest
import torch

from rollmesh.distributed import hardware


def test_free_memory_is_within_the_processs_own_limit():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, before[1]))
    try:
        free = hardware.free_bytes(torch.device("cpu"), hardware.WorkerResources())
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert free == pytest.approx(2**29, rel=0.1)
