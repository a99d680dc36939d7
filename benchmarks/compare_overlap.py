"""Times generation and training on a worker each: sequential, streaming and running ahead."""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

import rollmesh
from workload import MODEL

ROWS = 8
SAMPLES = 2
QUESTIONS = (
    "Name a {}.",
    "Describe a {} in one sentence.",
    "Is a {} big?",
    "Why might one like a {}?",
)
THINGS = (
    "river",
    "tree",
    "city",
    "bird",
    "song",
    "game",
    "fruit",
    "boat",
    "planet",
    "tool",
    "dog",
    "book",
)
MODES = {
    "each phase waits": ["stream=false"],
    "streaming": [],
    "`max_staleness: 1`": ["max_staleness=1"],
}


def reward(completions: list[object]) -> list[float]:
    """Returns rewards that differ within every group, so no sample's advantage is zero."""
    return [float(index) for index in range(len(completions))]


def write_recipe(folder: Path, steps: int) -> Path:
    rng = random.Random(0)
    prompts = [rng.choice(QUESTIONS).format(rng.choice(THINGS)) for _ in range(ROWS * steps)]
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in prompts))
    recipe = {
        "model": MODEL,
        "steps": steps,
        "data": {"train": "rows.jsonl", "chat": True},
        "reward": f"{__file__}:reward",
        "batch": {"rows": ROWS, "samples": SAMPLES},
        "sampling": {"max_new_tokens": 256},
        "optimizer": {"lr": 0},  # so that every mode has the same samples
        "checkpoint": {"every": 0},
        "dtype": "float32",
        "device": "cpu",
        "placement": {"generate": {"workers": [0]}, "train": {"workers": [1]}},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("overrides", nargs="*", help="key=value, for every mode")
    args = parser.parse_args()

    runs = {}
    with tempfile.TemporaryDirectory() as name:
        recipe = write_recipe(Path(name), args.steps)
        for index, (mode, settings) in enumerate(MODES.items()):
            output = Path(name, str(index))
            rollmesh.train(recipe, [f"output={output}", *settings, *args.overrides])
            runs[mode] = read(output / "metrics.jsonl")
        lengths = [len(sample["completion_ids"]) for sample in read(output / "samples.jsonl")]

    def mean(steps: list[dict], key: str) -> float:
        return statistics.fmean(step[f"{key}_seconds"] for step in steps)

    first = next(iter(runs.values()))
    print(f"Answers' deciles, in tokens: {statistics.quantiles(lengths, n=10)}\n")
    print("| | Seconds a step | Generating | Training | Speed | The same gradient norms |")
    print("|---" * 6 + "|")
    for mode, steps in runs.items():
        times = " | ".join(f"{mean(steps, key):.1f}" for key in ("step", "generate", "train"))
        is_same = [step["grad_norm"] for step in steps] == [step["grad_norm"] for step in first]
        print(
            f"| {mode} | {times} | {mean(first, 'step') / mean(steps, 'step'):.2f}x | "
            f"{'yes' if is_same else 'no'} |"
        )


if __name__ == "__main__":
    main()
