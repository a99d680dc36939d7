"""Measures resharding and the benchmark step under several layouts, and prints Markdown tables."""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import psutil

from compare import print_table
from rollmesh.config.recipe_file import load_recipe
from rollmesh.distributed.launch import open_workers
from rollmesh.trainer.training_loop import run_training
from step_rollmesh import write_recipe


def place(ranks: list[int], **shape: int) -> dict[str, object]:
    return {"mesh": {"ranks": ranks, "shape": shape}}


RESHARDS = {
    "one worker to another": (place([0]), place([1])),
    "pp 2 to tp 2, on the same workers": (place([0, 1], pp=2), place([0, 1], tp=2)),
    "tp 2 to dp 2, on the same workers": (place([0, 1], tp=2), place([0, 1], dp=2)),
    "sharded weights to dp 2, on the same workers": (
        place([0, 1], dp=2) | {"options": {"shard_weights": True}},
        place([0, 1], dp=2),
    ),
    "tp 2 to pp 2, on other workers": (place([0, 1], tp=2), place([2, 3], pp=2)),
}
# The first layout is the baseline: one worker process, with as many cores as each worker of the
# others.
LAYOUTS = ("dp: 1", "pp: 2", "tp: 2", "dp: 2")


def time_reshard(build: Path, name: str) -> str:
    placements = [json.dumps(placement) for placement in RESHARDS[name]]
    result = json.loads(
        subprocess.check_output([build / "benchmarks/rollmesh_reshard", *placements])
    )
    sent = sum(size for sender, receiver, size in result["routes"] if sender != receiver)
    return (
        f"{name} | {sent / 2**20:.0f} | {result['reshard'] * 1e3:.0f} | "
        f"{result['bare'] * 1e3:.0f} | {result['share']:.0%} | "
        f"{result['extra_bytes'] / result['bucket_bytes']:.2f}"
    )


def read_peaks_gib() -> list[float]:
    family = psutil.Process().children(recursive=True)
    texts = [Path(f"/proc/{each.pid}/status").read_text() for each in family]
    return [
        int(re.findall(r"VmHWM:\s+(\d+)", text)[0]) / 2**20
        for text in texts
        if "rollmesh-worker" in text
    ]


def describe_idling(spans: list[dict[str, Any]]) -> str:
    """Describes the pipeline bubble of the last step's training, for two pipeline stages."""
    start = max(span["ts"] for span in spans if span["name"] == "generate")
    passes = [
        span
        for span in spans
        if span.get("ts", 0) > start and span["name"].startswith(("forward", "backward", "embed"))
    ]
    batches = sum(span["name"] == "backward 0" for span in passes)
    if not batches:
        return ""
    length = max(span["ts"] + span["dur"] for span in passes) - min(span["ts"] for span in passes)
    idle = 1 - sum(span["dur"] for span in passes) / (2 * length)
    return f"{idle:.0%}, where {batches} micro-batches imply {1 / (batches + 1):.0%}"


def train_on_two(folder: Path, steps: int, *overrides: str) -> tuple[Path, list[dict], float]:
    """Trains on two workers. Returns the run's folder, its metrics and its peak memory.

    The peak is the largest worker's growth in GiB. Reuse of activations is off, since it would fill
    the memory that a layout saves.
    """
    recipe = load_recipe(
        write_recipe(folder, steps), ["workers=2", *overrides, "placement.train.reuse_tokens=0"]
    )
    with open_workers(recipe, None) as workers:
        idle = max(read_peaks_gib())
        run_training(recipe, workers)
        peak = max(read_peaks_gib()) - idle
    metrics = [json.loads(line) for line in (recipe.output / "metrics.jsonl").open()]
    return recipe.output, metrics, peak


def run_layout(layout: str, steps: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        output, metrics, peak = train_on_two(
            Path(name),
            steps,
            "trace=true",
            *(f"placement.{call}={{{layout}}}" for call in ("train", "generate")),
        )
        return min(metrics, key=lambda step: step["step_seconds"]) | {
            "peak": peak,
            "predicted": json.loads((output / "plan.json").read_text())["peak_memory_gib"],
            "idling": describe_idling(json.loads((output / "trace.json").read_text())),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default="build/dev", help="the CMake build folder")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--only", choices=("reshard", "step"))
    args = parser.parse_args()
    if args.only != "step":
        print_table(
            "Resharding | Sent, MiB | Milliseconds | Bare transport | Share of its rate | "
            "Extra memory, buckets",
            [time_reshard(args.build, name) for name in RESHARDS],
        )
    if args.only != "reshard":
        results = {layout: run_layout(layout, args.steps) for layout in LAYOUTS}
        alone = results[LAYOUTS[0]]
        print_table(
            "Layout | Seconds | Of which generation | Speed | Worker's memory, GiB | Predicted | "
            "Against one worker | Idle in training",
            [
                f"`{layout}` | {r['step_seconds']:.1f} | {r['generate_seconds']:.1f} | "
                f"{alone['step_seconds'] / r['step_seconds']:.2f}x | {r['peak']:.2f} | "
                f"{r['predicted']:.2f} | {r['peak'] / alone['peak']:.2f} | {r['idling']}"
                for layout, r in results.items()
            ],
        )


if __name__ == "__main__":
    main()
