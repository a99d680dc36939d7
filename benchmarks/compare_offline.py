"""Runs SFT and DPO on Rollmesh and on TRL, on the same rows, and prints a Markdown table."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import transformers

from compare import HERE, run
from workload import MODEL

ROWS = 4
STEPS = 20
TRIAL_STEPS = 2
MAX_TOKENS = 256
LEARNING_RATE = 1e-5


def choose_rows(source: Path, target: Path) -> None:
    """The first whose prompts leave room for an answer, so that neither side drops any."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    lines = []
    for line in source.read_text().splitlines():
        row = json.loads(line)
        prompt = row.get("prompt") or row["messages"][:1]
        if len(tokenizer.apply_chat_template(prompt)["input_ids"]) < MAX_TOKENS * 3 // 4:
            lines.append(line)
    target.write_text("\n".join(lines[: ROWS * STEPS]))


def run_rollmesh(algorithm: str, data: Path) -> tuple[list[float], float, float]:
    recipe = {
        "model": MODEL,
        "algorithm": algorithm,
        "output": "run",
        "steps": STEPS,
        "data": {"train": data.name, "shuffle": False, "max_tokens": MAX_TOKENS},
        "batch": {"rows": ROWS},
        "optimizer": {"lr": LEARNING_RATE},
        "dtype": "float32",
        "device": "cpu",
    }
    data.with_name("recipe.yaml").write_text(json.dumps(recipe))
    _, peak = run(sys.executable, "-m", "rollmesh", "train", data.with_name("recipe.yaml"))
    folder = data.with_name("run")
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    # From the plan to the last step's line, so with DPO's reference scores and loading the weights.
    seconds = (folder / "metrics.jsonl").stat().st_mtime - (folder / "plan.json").stat().st_mtime
    return [step["loss"] for step in steps], seconds, peak


def run_trl(
    algorithm: str, data: Path, steps: int, micro_batch: int
) -> tuple[list[float], float, float]:
    line, peak = run(
        sys.executable,
        HERE / "offline_trl.py",
        algorithm,
        data,
        "--steps",
        steps,
        "--micro-batch",
        micro_batch,
    )
    report = json.loads(line)
    return report["losses"], report["seconds"], peak


def compare(algorithm: str, source: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.jsonl")
        choose_rows(source, data)
        best = min((1, 2, 4), key=lambda size: run_trl(algorithm, data, TRIAL_STEPS, size)[1])
        theirs, their_seconds, their_peak = run_trl(algorithm, data, STEPS, best)
        ours, seconds, peak = run_rollmesh(algorithm, data)
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    return (
        f"| {algorithm} | {ours[0]:.4f} to {ours[-1]:.4f} | {gap:.1e} | {seconds:.0f} | "
        f"{their_seconds:.0f}, with micro-batches of {best} | {their_seconds / seconds:.2f}x | "
        f"{peak:.1f} | {their_peak:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sft", type=Path, help="JSON Lines with `messages`")
    parser.add_argument("--dpo", type=Path, help="with `prompt`, `chosen` and `rejected` messages")
    sources = vars(parser.parse_args())
    print("| | Loss | Largest gap to TRL's | Seconds | TRL's | Speed | Peak GiB | TRL's |")
    print("|---" * 8 + "|")
    for algorithm, source in sources.items():
        if source:
            print(compare(algorithm, source), flush=True)


if __name__ == "__main__":
    main()
