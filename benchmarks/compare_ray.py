"""Times calls, tensor hand-off and start-up on Rollmesh and on Ray, and prints Markdown tables."""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compare import KEEP_MEMORY, print_table

WORKERS = 4
TENSOR_BYTES = 256 * 2**20
RANKS = (16, 40, 80, 160)


def median_seconds(action: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class Actor:
    def __init__(self) -> None:
        import torch

        self._torch = torch

    def nothing(self, _: int) -> None:
        pass

    def make(self, as_numpy: bool) -> Any:
        if not hasattr(self, "_tensor"):
            self._tensor = self._torch.ones(TENSOR_BYTES, dtype=self._torch.uint8)
        return self._tensor.numpy() if as_numpy else self._tensor

    def read(self, tensor: Any) -> int:
        return int(tensor[-1])


def time_ray() -> dict[str, float]:
    import ray
    import ray.dag

    start = time.perf_counter()
    ray.init("local", num_cpus=WORKERS, include_dashboard=False, _node_ip_address="127.0.0.1")
    running = time.perf_counter()
    actors = [ray.remote(Actor).remote() for _ in range(WORKERS)]

    def call() -> None:
        ray.get([actor.nothing.remote(0) for actor in actors])

    call()
    ready = time.perf_counter()
    times = {"start": ready - start, "actors": ready - running, "call": median_seconds(call, 2000)}
    for name, as_numpy in (("torch", False), ("numpy", True)):

        def hand_over(kind: bool = as_numpy) -> None:
            ray.get(actors[1].read.remote(actors[0].make.remote(kind)))

        median_seconds(hand_over, 7)  # warms up the object store's pages
        times[name] = median_seconds(hand_over, 7)
    with ray.dag.InputNode() as source:
        graph = ray.dag.MultiOutputNode([actor.nothing.bind(source) for actor in actors])
    compiled = graph.experimental_compile()
    times["compiled"] = median_seconds(lambda: ray.get(compiled.execute(0)), 5000)
    compiled.teardown()
    ray.shutdown()
    return times


def time_our_start() -> dict[str, float]:
    from rollmesh._engine import core
    from rollmesh.config.recipe import Recipe
    from rollmesh.distributed.launch import open_workers

    unused = {"model": "-", "output": "-", "data": {"train": "-"}, "reward": "-"}
    recipe = Recipe.model_validate(unused | {"workers": WORKERS, "device": "cpu"})
    start = time.perf_counter()
    with open_workers(recipe, None) as workers:
        core.open_devices(core.WorkerGroup(workers.pool), "cpu", "auto")
        return {"start": time.perf_counter() - start}


def measure(build: Path, rounds: int) -> dict[str, float]:
    """Returns each timing's median over `rounds`. Every measurement runs in a fresh process."""
    program = build / "benchmarks/rollmesh_messages"
    commands = {
        "ray": (sys.executable, __file__, "--side", "ray"),
        "ours": (sys.executable, __file__, "--side", "ours"),
        "calls": (program, "calls", WORKERS),
        "tensor": (program, "tensor", 2),
        **{f"join{ranks}": (program, "join", ranks) for ranks in RANKS},
    }
    figures = defaultdict(list)
    for _ in range(rounds):
        for name, command in commands.items():
            env = os.environ | (KEEP_MEMORY if name == "ray" else {})
            output = subprocess.check_output([str(word) for word in command], text=True, env=env)
            line = next(line for line in output.splitlines() if line.startswith("{"))
            for key, value in json.loads(line).items():
                figures[f"{name}.{key}"].append(value)
    return {key: statistics.median(values) for key, values in figures.items()}


def report(seconds: dict[str, float]) -> None:
    def table(title: str, unit: str, scale: float, rows: dict[str, str]) -> None:
        first = seconds[next(iter(rows.values()))]
        print_table(
            f"{title} | {unit} | Against the first row",
            [
                f"{name} | {seconds[key] * scale:.{1 if scale == 1 else 0}f} | "
                f"{seconds[key] / first:.2f}"
                for name, key in rows.items()
            ],
        )

    calls = {"Rollmesh": "calls.call", "Ray, actors": "ray.call"}
    table(
        f"An empty call to {WORKERS} workers",
        "Microseconds",
        1e6,
        calls | {"Ray, compiled graph": "ray.compiled"},
    )
    tensors = {
        "memcpy": "tensor.memcpy",
        "Rollmesh, from the engine's memory": "tensor.pooled",
        "Rollmesh, from torch's allocator": "tensor.plain",
        "Ray, a numpy array": "ray.numpy",
        "Ray, a torch tensor": "ray.torch",
    }
    table("256 MiB between workers", "Milliseconds", 1e3, tensors)
    starts = {
        "Rollmesh": "ours.start",
        "Ray, from `ray.init`": "ray.start",
        "Ray, once it runs": "ray.actors",
    }
    table(f"Starting {WORKERS} workers with torch", "Seconds", 1, starts)
    print_table(
        "Ranks | Joined, ms | Per rank | First call answered, ms | Per rank",
        [
            " | ".join(
                [str(ranks)]
                + [
                    f"{time * 1e3:.0f} | {time * 1e3 / ranks:.1f}"
                    for time in (seconds[f"join{ranks}.{key}"] for key in ("joined", "answered"))
                ]
            )
            for ranks in RANKS
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default="build/dev", help="the CMake build folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=("ray", "ours"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        print(json.dumps(time_ray() if args.side == "ray" else time_our_start()))
        return
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex()
    )
    report(measure(args.build, args.rounds))


if __name__ == "__main__":
    main()
