"""Times one task with built-in tools, and as an agent that uses OpenAI's client."""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

import multiplication
import rollmesh
from workload import MODEL

HERE = Path(__file__).parent
MODES = {
    "`tools`": {"tools": f"{multiplication.__file__}:multiply"},
    "an `async` agent": {"agent": {"function": f"{multiplication.__file__}:async_agent"}},
    "a plain agent": {"agent": {"function": f"{multiplication.__file__}:plain_agent"}},
}


def train(output: Path, **settings: object) -> list[dict]:
    common = {"output": str(output), "checkpoint": {"every": 0}, "dtype": "float32"}
    output.with_suffix(".yaml").write_text(json.dumps(common | settings))
    rollmesh.train(output.with_suffix(".yaml"))
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def write_rows(path: Path, **columns: object) -> str:
    rng = random.Random(0)
    rows = (multiplication.make_row(rng) | columns for _ in range(128))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def teach_calls(folder: Path) -> str:
    """Returns a model that calls the tool by itself, which built-in tools cannot enforce."""
    train(
        folder / "sft",
        model=MODEL,
        algorithm="sft",
        chat_template=str(HERE.parent / "examples/agent/template.jinja"),
        data={"train": write_rows(folder / "shown.jsonl", tools=multiplication.TOOLS)},
        steps=24,
        batch={"rows": 2},
        optimizer={"lr": 2e-4, "schedule": "linear"},
    )
    return str(folder / "sft/model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="the first of which is not timed")
    parser.add_argument("--rounds", type=int, default=2, help="how often the modes take turns")
    args = parser.parse_args()

    steps: dict[str, list[dict]] = {mode: [] for mode in MODES}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        task = {
            "model": teach_calls(folder),
            "steps": args.steps,
            "data": {"train": write_rows(folder / "rows.jsonl")},
            "reward": f"{HERE / 'workload.py'}:reward",
            "batch": {"rows": 4, "samples": 8},
            "sampling": {"max_new_tokens": 80, "max_turns": multiplication.MAX_TURNS},
            "optimizer": {"lr": 0},  # so that every mode samples from the same model
        }
        for number, (mode, settings) in enumerate([*MODES.items()] * args.rounds):
            steps[mode] += train(folder / f"run{number}", **task, **settings)[1:]

    def mean(mode: str, key: str) -> float:
        return statistics.fmean(step[key] for step in steps[mode])

    print("| | Seconds a step | Generating | Training | Trained tokens | Time against `tools` |")
    print("|---" * 6 + "|")
    for mode in MODES:
        times = (f"{mean(mode, f'{key}_seconds'):.2f}" for key in ("step", "generate", "train"))
        print(
            f"| {mode} | {' | '.join(times)} | {mean(mode, 'trained_tokens'):,.0f} | "
            f"{mean(mode, 'step_seconds') / mean('`tools`', 'step_seconds'):.2f}x |"
        )


if __name__ == "__main__":
    main()
