"""Runs the benchmark step with Rollmesh and prints each step's seconds as JSON."""

import argparse
import json
import tempfile
from pathlib import Path

import rollmesh
import workload


def write_recipe(folder: Path, steps: int) -> Path:
    rows = [json.dumps({"prompt": prompt}) for prompt in workload.prompts()]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    recipe = {
        "model": workload.MODEL,
        "output": "run",
        "steps": steps,
        "data": {"train": "rows.jsonl"},
        "reward": f"{workload.__file__}:reward",
        "batch": {"rows": len(rows), "samples": workload.SAMPLES},
        "sampling": {"max_new_tokens": workload.NEW_TOKENS, "ignore_eos": True},
        "dtype": "float32",
        "device": "cpu",
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("overrides", nargs="*", help="key=value")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        rollmesh.train(write_recipe(Path(name), args.steps), args.overrides)
        steps = list(map(json.loads, Path(name, "run/metrics.jsonl").read_text().splitlines()))
    keys = ("step_seconds", "generate_seconds", "logprob_gap")
    print(json.dumps({key: [step[key] for step in steps] for key in keys}))


if __name__ == "__main__":
    main()
