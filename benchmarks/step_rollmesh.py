"""Runs a benchmark's step with Rollmesh, and prints each step's figures as JSON."""

import json
import tempfile
from pathlib import Path

import rollmesh
import workload


def write_recipe(folder: Path, steps: int, step: workload.Step | None = None) -> Path:
    step = step or workload.choose_step(None)
    rows = [json.dumps({"prompt": prompt}) for prompt in step.prompts]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    recipe = {
        "model": step.model,
        "output": "run",
        "steps": steps,
        "data": {"train": "rows.jsonl"},
        "reward": f"{workload.__file__}:reward",
        "batch": {"rows": len(rows), "samples": workload.SAMPLES},
        "sampling": {"max_new_tokens": step.new_tokens, "ignore_eos": not step.may_end},
        "dtype": "float32",
        "device": "cpu",
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def run_steps(step: workload.Step, steps: int, overrides: list[str]) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as name:
        rollmesh.train(write_recipe(Path(name), steps, step), overrides)
        metrics, samples = (
            list(map(json.loads, Path(name, "run", log).read_text().splitlines()))
            for log in ("metrics.jsonl", "samples.jsonl")
        )
    keys = ("step_seconds", "generate_seconds", "logprob_gap", "trained_tokens", "reused_tokens")
    report = {key: [each.get(key, 0) for each in metrics] for key in keys}
    report["new_tokens"] = [
        sum(len(sample["completion_ids"]) for sample in samples if sample["step"] == each["step"])
        for each in metrics
    ]
    return report


def main() -> None:
    parser = workload.make_parser(__doc__)
    parser.add_argument("overrides", nargs="*", help="key=value")
    args = parser.parse_args()
    overrides = args.overrides
    if args.lora:
        lora = {"rank": workload.LORA_RANK, "alpha": workload.LORA_ALPHA}
        overrides.append(f"lora={json.dumps(lora | {'experts': args.lora == 'experts'})}")
    step = workload.choose_step(args.gsm8k, args.model)
    print(json.dumps(run_steps(step, args.steps, overrides)))


if __name__ == "__main__":
    main()
