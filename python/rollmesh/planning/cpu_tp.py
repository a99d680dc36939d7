"""Chooses the `tp` of a run on CPUs.

Another `tp` rounds differently, and can change a sample. Measured speeds and free memory vary from
one start to the next, so the choice is made for a typical machine instead. It depends only on the
job, the kernels, and the numbers of workers and threads.
"""

import contextlib
import math
from collections.abc import Callable, Sequence

from rollmesh._engine import core
from rollmesh.config.placement import PlacementConfig, PolicyPlacement
from rollmesh.errors import InputError
from rollmesh.planning.calibration import Speeds, describe_device

# A run that samples must gain enough to be worth other samples than those of one worker. Any other
# run needs only the gain that the search asks for.
_MIN_SAMPLING_SPEEDUP = 1.05
_MIN_SPEEDUP = 1.02
# A shorter step consists mostly of overheads, which the cost model knows only roughly.
_MIN_STEP_SECONDS = 0.1
_AMPLE_BYTES = 2**50
# The typical machine has room for plain data parallelism, and some to spare. That limits how many
# activations a single replica can reuse, which is much of what tp gains.
_HEADROOM = 1.125
_SPARE_BYTES_PER_THREAD = 2 * 2**30

MakeProblem = Callable[[PlacementConfig, list[core.NodeGroup]], core.Problem]


def _describe_typical_speeds(kernels: str, threads: int) -> Speeds:
    """Returns roughly what the probe measures on idle cores. Arithmetic grows with the threads, but
    they share the memory's bandwidth, and add nothing to the speed of a collective."""
    arithmetic = threads * (2 if kernels.startswith("avx512") else 1)
    memory = math.sqrt(threads)
    return {
        "flops": 7e10 * arithmetic,
        "narrow_flops": 7e10 * arithmetic,
        "attention_flops": 5e10 * arithmetic,
        "decoding_flops": 1.5e10 * arithmetic,
        "logits": 5e8 * arithmetic,
        "bandwidth": 2e10 * memory,
        "weights": 1e9 * memory,
        "int8_speedup": 1.4,
        "int4_speedup": 2.2,
        "sums": 1e4,
        "sum_link": 1.5e9,
        "link": 7e8,
        "messages": 1e9,
        "wide_tokens": 192,
        "narrow_tokens": 16,
        "inputs": 768,
        "outputs": 2048,
    }


def leaves_tp_open(placement: PlacementConfig) -> bool:
    """Whether the user has set the workers or the layout of no call."""
    return not any(
        call and (call.ranks or call.tp or call.pp or call.ep or call.cp) for _, call in placement
    )


def with_train(placement: PlacementConfig, **settings: int) -> PlacementConfig:
    """Adds settings to `train`. The other calls then prefer its layout."""
    train = (placement.train or PolicyPlacement()).model_copy(update=settings)
    return placement.model_copy(update={"train": train})


def choose_tp(
    make_problem: MakeProblem,
    placement: PlacementConfig,
    devices: core.DeviceCapabilities,
    nodes: Sequence[core.NodeGroup],
    *,
    bfloat16: bool,
    generates: bool,
) -> int:
    """Returns the `tp` that is clearly the fastest, or else 1. Only the sizes of `nodes` count."""
    most = math.gcd(*(each.size for each in nodes))  # a tp group stays on one host
    if most == 1 or not devices.threads:  # only the tuned kernels have threads of their own
        return 1
    workers = sum(each.count * each.size for each in nodes)
    speeds = _describe_typical_speeds(devices.kernels, devices.threads)

    def describe_nodes(free_bytes: float) -> list[core.NodeGroup]:
        device = describe_device(devices, speeds, workers, 2 if bfloat16 else 4, free_bytes)
        return [core.NodeGroup(device, each.count, each.size) for each in nodes]

    replicas = make_problem(with_train(placement, reuse_tokens=0), describe_nodes(_AMPLE_BYTES))
    needed = core.simulate_plan(replicas).plan.peak_bytes
    typical = describe_nodes(_HEADROOM * needed + _SPARE_BYTES_PER_THREAD * devices.threads)
    plain = make_problem(placement, typical)
    min_speedup = _MIN_SAMPLING_SPEEDUP if generates else _MIN_SPEEDUP

    def time_one_layout(tp: int) -> float:
        return core.time_one_layout(plain, tp) or math.inf

    # Comparing single layouts is quick, and spares most jobs the two full searches.
    if (baseline := time_one_layout(1)) < _MIN_STEP_SECONDS:
        return 1
    seconds, tp = min((time_one_layout(tp), tp) for tp in range(2, most + 1) if most % tp == 0)
    if baseline < min_speedup * seconds:
        return 1
    with contextlib.suppress(InputError):  # another of the job's models may not split so far
        without, split = (
            core.find_plan(problem).timeline.step_seconds
            for problem in (plain, make_problem(with_train(placement, tp=tp), typical))
        )
        if without >= min_speedup * split:
            return tp
    return 1
