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

from rollmesh._engine import core
from rollmesh.system.files import write_whole
from rollmesh.system.version import __version__

Speeds = dict[str, float]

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
    "wide_tokens",
    "narrow_tokens",
    "inputs",
    "outputs",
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
    device = describe_device(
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
            __version__,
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


def describe_device(
    devices: core.Devices, speeds: Speeds, workers: int, value_bytes: int, cap: float
) -> core.Device:
    """The cost model's figures for a device on which the probe has measured `speeds`."""
    is_cpu = devices.type == "cpu"
    bandwidth, link = speeds["bandwidth"], speeds.get("link", speeds["bandwidth"])
    wide_tokens, narrow_tokens = speeds["wide_tokens"], speeds["narrow_tokens"]
    sides = 1 / speeds["inputs"] + 1 / speeds["outputs"]
    # A backward pass reads and writes each gradient once, whatever its tokens.
    edge = min(speeds["flops"] / bandwidth, wide_tokens / 2)
    # The peak at which the cost model gives the probe's product its measured time.
    flops = speeds["flops"] * (1 + edge * (1 / wide_tokens + sides))
    # What reading the weights does not explain of a narrow product's time.
    narrow, reading = 2 * narrow_tokens / speeds["narrow_flops"], value_bytes / bandwidth
    arithmetic = max(0, narrow**4 - reading**4) ** 0.25 * flops / (2 * narrow_tokens)
    latency = 0.5 / speeds.get("sums", math.inf) / max(1, math.log2(workers))
    common = (
        (_ON_CPU if is_cpu else {})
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
        "matmul_edge": max(0, arithmetic - 1) / (1 / narrow_tokens + sides),
        "attention_share": speeds["decoding_flops"] / flops,
        "logit_bytes": bandwidth / speeds["logits"],
    }
    messages = speeds.get("messages", link)
    return core.Device(
        int(min(cap, devices.free_bytes)),
        devices.efficient_tokens,
        devices.is_fused,
        flops,
        bandwidth,
        link,
        link,
        host_link=bandwidth / 8 if is_cpu else speeds["host_link"],
        training=core.Tuning(common | training),
        generation=core.Tuning(common | generation),
        is_exact=devices.is_exact,
        message_link=messages,
        message_network=messages,
        host_bytes=math.inf if is_cpu else devices.host_bytes,  # a CPU offloads to a file
    )
