"""The workers at hand, as the planner sees them. Their speeds are measured, and kept for a day."""

import contextlib
import hashlib
import itertools
import json
import math
import os
import time
from pathlib import Path

import torch

import rollmesh
from rollmesh.engine import core
from rollmesh.files import write_whole
from rollmesh.planning.gpus import HOST_LINK_GB_S

Speeds = dict[str, float]

# The probe's shapes: see kernels/probe.cpp.
_WIDE_TOKENS, _NARROW_TOKENS, _SIDES = 192, 16, 1 / 768 + 1 / 2048
# They may have been measured while the machine was busy.
_KEPT_SECONDS = 24 * 3600
_MEASURED = (
    "flops",
    "narrow_flops",
    "bandwidth",
    "attention_flops",
    "decoding_flops",
    "logits",
    "weights",
)
_SHARES = ("matmul_share", "memory_share", "cache_share", "link_share", "network_share")
# On a CPU nothing runs beside the arithmetic, and a layer's few calls cost little.
_ON_CPU = {
    "pointwise_passes": 1.5,
    "layer_seconds": 5e-5,
    "launch_seconds": 0,
    "launch_sum_seconds": 0,
    "hand_off_seconds": 0,
    "token_seconds": 0,
    "update_seconds": 0,
    "gather_latency": 0,
    "tp_exposed": 1,
    "dp_exposed": 1,
}


def describe_workers(
    pool: core.Pool, devices: core.Devices, cap: float, *, bfloat16: bool
) -> list[core.Nodes]:
    """With at most `cap` free bytes on each."""
    sizes = [len(list(ranks)) for _, ranks in itertools.groupby(pool.hosts())]
    device = _make_device(
        devices, _find_speeds(pool, devices, bfloat16), pool.size, 2 if bfloat16 else 4, cap
    )
    return [core.Nodes(device, len(list(alike)), size) for size, alike in itertools.groupby(sizes)]


def _find_speeds(pool: core.Pool, devices: core.Devices, bfloat16: bool) -> Speeds:
    threads = (
        len(os.sched_getaffinity(0)),
        os.environ.get("OMP_NUM_THREADS"),
        torch.get_num_threads(),
    )
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    key = repr(
        (
            rollmesh.__version__,
            pool.hosts(),
            _name_processor(),
            threads,
            gpus,
            devices.type,
            devices.kernels,
            bfloat16,
        )
    )
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollmesh")
    path = folder / f"speeds-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    with contextlib.suppress(KeyError, OSError, TypeError, ValueError):
        speeds: Speeds = json.loads(path.read_text())
        is_fresh = time.time() - path.stat().st_mtime < _KEPT_SECONDS
        if is_fresh and all(speeds[name] > 0 for name in _MEASURED):
            return speeds
    speeds = core.calibrate(pool, bfloat16)
    with contextlib.suppress(OSError):  # then they are measured each time
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(speeds))
    return speeds


def _name_processor() -> list[str]:
    """A home folder may be shared by machines of several kinds, under one host name."""
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    return [line for line in lines if line.startswith(("model", "cpu family", "CPU part"))]


def _make_device(
    devices: core.Devices, speeds: Speeds, workers: int, value_bytes: int, cap: float
) -> core.Device:
    bandwidth, link = speeds["bandwidth"], speeds.get("link", speeds["bandwidth"])
    # A backward pass reads and writes each gradient once, whatever its tokens.
    edge = min(speeds["flops"] / bandwidth, _WIDE_TOKENS / 2)
    flops = speeds["flops"] * (1 + edge * (1 / _WIDE_TOKENS + _SIDES))
    # What reading the weights does not explain of a narrow product's time.
    narrow, reading = 2 * _NARROW_TOKENS / speeds["narrow_flops"], value_bytes / bandwidth
    arithmetic = max(0, narrow**4 - reading**4) ** 0.25 * flops / (2 * _NARROW_TOKENS)
    latency = 0.5 / speeds.get("sums", math.inf) / max(1, math.log2(workers))
    common = (
        (_ON_CPU if devices.type == "cpu" else {})
        | dict.fromkeys(_SHARES, 1.0)
        | {
            "logit_bytes": bandwidth / speeds["logits"] / 2,
            "optimizer_bytes": bandwidth / speeds["weights"],
            "link_latency": latency,
            "network_latency": latency,
        }
    )
    training = {"matmul_edge": edge, "attention_share": speeds["attention_flops"] / flops}
    generation = {
        "matmul_edge": max(0, arithmetic - 1) / (1 / _NARROW_TOKENS + _SIDES),
        "attention_share": speeds["decoding_flops"] / flops,
        "logit_bytes": bandwidth / speeds["logits"],
    }
    return core.Device(
        int(min(cap, devices.free_bytes)),
        devices.efficient_tokens,
        devices.is_fused,
        flops,
        bandwidth,
        link,
        link,
        host_link=bandwidth / 8 if devices.type == "cpu" else HOST_LINK_GB_S * 1e9,
        training=core.Tuning(common | training),
        generation=core.Tuning(common | generation),
    )
