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


@pytest.mark.parametrize(
    ("own", "files", "workers", "threads"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 1, 3),
        ("0::/", {"cpu.max": "400000 100000"}, 2, 2),
        ("0::/", {"cpu.max": "max 100000"}, 1, 8),
        (
            "4:memory:/\n2:cpu,cpuacct:/docker/1f",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
            1,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 1, 8),
    ],
)
def test_threads_stay_within_a_containers_cpu_quota(
    tmp_path, monkeypatch, own, files, workers, threads
):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    chosen = []
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    hardware.choose_threads(8, workers)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    hardware.choose_threads(8, workers)
    assert chosen == [threads]
