"""Measures the speeds of the running workers, and describes their devices to the planner."""

import contextlib
import hashlib
import itertools
import json
import math
import os
import time
from pathlib import Path

import psutil
import torch

from rollmesh._engine import core
from rollmesh.planning.constants import GPU_DECODING_CONSTANTS, GPU_KERNEL_TRAITS, KernelTraits
from rollmesh.system.files import write_whole
from rollmesh.system.version import __version__

Speeds = dict[str, float]

_CACHE_SECONDS = 24 * 3600
# Speeds are too low if other programs took this share of the cores meanwhile. They then serve only
# the runs that start soon after, which probably meet the same load.
_BUSY_SHARE = 0.2
_BUSY_CACHE_SECONDS = 600
_REQUIRED_SPEEDS = (
    "flops",
    "narrow_flops",
    "bandwidth",
    "attention_flops",
    "decoding_flops",
    "logits",
    "weights",
    "int8_speedup",
    "int4_speedup",
    "wide_tokens",
    "narrow_tokens",
    "inputs",
    "outputs",
)
_EFFICIENCY_CONSTANTS = (
    "matmul_share",
    "memory_share",
    "cache_share",
    "link_share",
    "network_share",
)
# These are the cost model's constants for a CPU. There, communication does not overlap with
# computation, and launching a kernel costs almost nothing.
_CPU_CONSTANTS = {
    "pointwise_passes": 1.5,
    "launch_seconds": 0,
    "launch_sum_seconds": 0,
    "hand_off_seconds": 0,
    "update_seconds": 0,
    "gather_latency": 0,
    "tp_exposed": 1,
    "dp_exposed": 1,
}
# The fixed costs of a layer on a CPU, which runs about 10 kernels. With several threads, each
# kernel also waits while its work and its results pass between the cores' caches.
_CPU_LAYER_SECONDS = 10 * 5e-6
_CPU_SHARING_SECONDS = 10 * 3e-6
# In the probe's decoding, each key and value serves two queries, and so takes this many FLOPs.
_DECODING_FLOPS_PER_VALUE = 4


def describe_workers(
    pool: core.WorkerPool,
    devices: core.DeviceCapabilities,
    cap: float,
    *,
    bfloat16: bool,
    is_exact: bool,
) -> list[core.NodeGroup]:
    """Returns the pool's hosts as the planner's node groups. `cap` limits each worker's bytes.
    `is_exact` is whether the job's model is exact on these devices."""
    sizes = [len(list(ranks)) for _, ranks in itertools.groupby(pool.hosts())]
    device = describe_device(
        devices,
        _find_speeds(pool, devices, bfloat16),
        pool.size,
        2 if bfloat16 else 4,
        min(cap, devices.free_bytes),
        is_exact,
    )
    return [
        core.NodeGroup(device, len(list(same_size)), size)
        for size, same_size in itertools.groupby(sizes)
    ]


def _find_speeds(pool: core.WorkerPool, devices: core.DeviceCapabilities, bfloat16: bool) -> Speeds:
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
            _read_cpu_model(),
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
        lifetime = _BUSY_CACHE_SECONDS if speeds["busy_share"] > _BUSY_SHARE else _CACHE_SECONDS
        is_fresh = time.time() - path.stat().st_mtime < lifetime
        own = ("sum_link",) if devices.type == "cpu" and pool.size > 1 else ()
        if is_fresh and all(speeds[name] > 0 for name in (*_REQUIRED_SPEEDS, *own)):
            return speeds
    started, others = time.monotonic(), _count_others_cpu_seconds()
    speeds = core.calibrate(pool, bfloat16)
    available = (time.monotonic() - started) * len(os.sched_getaffinity(0))
    speeds["busy_share"] = (_count_others_cpu_seconds() - others) / available
    with contextlib.suppress(OSError):  # without a writable cache, every run measures again
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(speeds))
    return speeds


def _count_others_cpu_seconds() -> float:
    """Returns the time that this process's cores have worked, less that of this process and its
    workers. Only the difference between two calls means anything."""
    cores, process = psutil.cpu_times(percpu=True), psutil.Process()
    allowed = (cores[index] for index in os.sched_getaffinity(0) if index < len(cores))
    seconds: float = sum(each.user + each.nice + each.system + each.steal for each in allowed)
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            seconds -= sum(each.cpu_times()[:4])  # with the children that have ended
    return seconds


def _read_cpu_model() -> list[str]:
    """Identifies the CPU model, for the cache key.

    The host name is not enough: different machines may share both it and a home folder.
    """
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    return [line for line in lines if line.startswith(("model", "cpu family", "CPU part"))]


def describe_device(
    devices: core.DeviceCapabilities,
    speeds: Speeds,
    workers: int,
    value_bytes: int,
    free_bytes: float,
    is_exact: bool = True,
) -> core.DeviceSpec:
    """Converts the measured `speeds` of a device into the cost model's description of it."""
    is_cpu = devices.type == "cpu"
    has_gpu_kernels = not is_cpu and devices.is_fused  # the alternative is the reference kernels
    bandwidth, link = speeds["bandwidth"], speeds.get("link", speeds["bandwidth"])
    wide_tokens, narrow_tokens = speeds["wide_tokens"], speeds["narrow_tokens"]
    # `inputs` and `outputs` are not speeds, but the dimensions of the measured matmul's weight.
    sides = 1 / speeds["inputs"] + 1 / speeds["outputs"]
    # `edge` is the cost model's matmul overhead: a dimension of size n costs as much as n + edge.
    # It comes from the backward pass, which reads and writes each weight's gradient once however
    # few tokens there are.
    edge = min(speeds["flops"] / bandwidth, wide_tokens / 2)
    # Choose the peak FLOP/s so that the cost model reproduces the measured large matmul's time.
    flops = speeds["flops"] * (1 + edge * (1 / wide_tokens + sides))
    # The cost model combines compute time and memory time as a 4-norm. Invert that to get the
    # compute time of the measured small-batch matmul, relative to its time at peak FLOP/s.
    narrow, reading = 2 * narrow_tokens / speeds["narrow_flops"], value_bytes / bandwidth
    arithmetic = max(0, narrow**4 - reading**4) ** 0.25 * flops / (2 * narrow_tokens)
    # `sums` is small all-reduces per second, each taken to cost 2 * log2(workers) link latencies.
    latency = 0.5 / speeds.get("sums", math.inf) / max(1, math.log2(workers))
    layer = _CPU_LAYER_SECONDS + (_CPU_SHARING_SECONDS if devices.threads > 1 else 0)
    common = (
        (_CPU_CONSTANTS | {"layer_seconds": layer} if is_cpu else {})
        | dict.fromkeys(_EFFICIENCY_CONSTANTS, 1.0)
        | {
            "attention_share": speeds["attention_flops"] / flops,
            "logit_bytes": bandwidth / speeds["logits"] / 2,
            "optimizer_bytes": bandwidth / speeds["weights"],
            "link_latency": latency,
            "network_latency": latency,
        }
    )
    training = {"matmul_edge": edge}
    # A prefill, and samples that share a prompt, have many queries for a key, as training has. A
    # lone query mostly waits for its keys, so the decoding probe gives the rate of reading those.
    waiting = 1 / speeds["decoding_flops"]
    if devices.threads:  # on the tuned CPU kernels, the cost model adds the arithmetic to that
        waiting = max(waiting / 2, waiting - 1 / speeds["attention_flops"])
    cache_rate = value_bytes / (_DECODING_FLOPS_PER_VALUE * waiting)
    generation = {
        "matmul_edge": max(0, arithmetic - 1) / (1 / narrow_tokens + sides),
        "cache_share": cache_rate / bandwidth,
        "logit_bytes": bandwidth / speeds["logits"],
    } | (GPU_DECODING_CONSTANTS if has_gpu_kernels else {})
    messages = speeds.get("messages", link)
    return core.DeviceSpec(
        int(free_bytes),
        devices.efficient_tokens,
        devices.is_fused,
        flops,
        bandwidth,
        link,
        link,  # the network's rate is taken to be the measured rate between workers
        host_link=bandwidth / 8 if is_cpu else speeds["host_link"],
        training=core.CostConstants(common | training),
        generation=core.CostConstants(common | generation),
        is_exact=devices.is_exact and is_exact,
        message_link=messages,
        message_network=messages,
        host_bytes=math.inf if is_cpu else devices.host_bytes,  # a CPU offloads to a file
        is_dedicated=not is_cpu,
        stores_masks=not is_cpu,
        threads=devices.threads,
        attention_panel=devices.attention_panel,
        int8_speedup=speeds["int8_speedup"] if is_cpu else 1,
        int4_speedup=speeds["int4_speedup"] if is_cpu else 1,
        sum_link=speeds.get("sum_link", 0),
        **(GPU_KERNEL_TRAITS if has_gpu_kernels else KernelTraits()),
    )
