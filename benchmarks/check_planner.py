"""Runs the benchmark step under many plans, and prints each measure and its forecast's error."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from compare import print_table
from compare_layouts import train_on_two

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
# These are the `placement` settings to measure, each on two workers.
PLANS = {
    "dp 2": "{train: {dp: 2}, generate: {dp: 2}}",
    "one worker": "{train: {dp: 1}, generate: {dp: 1}}",
    "pp 2": "{train: {pp: 2}, generate: {pp: 2}}",
    "tp 2": "{train: {tp: 2}, generate: {tp: 2}}",
    "dp 2, recomputing": "{train: {dp: 2, recompute: true}, generate: {dp: 2}}",
    "dp 2, sharded weights": "{train: {dp: 2, shard_weights: true}, generate: {dp: 2}}",
    "a worker for each call": "{train: {workers: [0]}, generate: {workers: [1]}}",
}


def run_plan(model: str, placement: str, steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        output, metrics, peak = train_on_two(
            Path(name), steps, f"model={model}", f"placement={placement}"
        )
        plan = json.loads((output / "plan.json").read_text())
    return {
        **{
            key: statistics.median(step[f"{key}_seconds"] for step in metrics)
            for key in ("step", "generate", "train")
        },
        **{f"predicted {key}": call["seconds"] for key, call in plan["calls"].items()},
        "predicted step": plan["step_seconds"],
        "peak": peak,
        "predicted peak": plan["peak_memory_gib"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    steps = parser.parse_args().steps
    lines = []
    for model in MODELS:
        for name, placement in PLANS.items():
            found = run_plan(model, placement, steps)
            cells = (
                f"{found[key]:.2f} ({found[f'predicted {key}'] / found[key] - 1:+.0%})"
                for key in ("step", "generate", "train", "peak")
            )
            lines.append(" | ".join([model.rpartition("/")[2], name, *cells]))
    print_table("Model | Plan | Step, s | Generating | Training | Peak, GiB", lines)


if __name__ == "__main__":
    main()
