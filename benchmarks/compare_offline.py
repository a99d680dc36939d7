"""Runs SFT and DPO on Rollmesh and on TRL, on the same rows, and prints Markdown tables."""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import transformers

from compare import HERE, KEEP_MEMORY, add_trl_argument, print_table, run
from workload import MODEL

ROWS = 4
MAX_TOKENS = 256
LEARNING_RATE = 1e-5


@dataclass
class Run:
    name: str
    losses: list[float]
    seconds: float
    peak_gib: float


def choose_rows(source: Path, target: Path, steps: int) -> None:
    """Copies the first rows whose prompts are short enough that neither framework drops them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    lines = []
    for line in source.read_text().splitlines():
        row = json.loads(line)
        prompt = row.get("prompt") or row["messages"][:1]
        if len(tokenizer.apply_chat_template(prompt)["input_ids"]) < MAX_TOKENS * 3 // 4:
            lines.append(line)
    target.write_text("\n".join(lines[: ROWS * steps]))


def run_rollmesh(algorithm: str, data: Path, steps: int, dtype: str) -> Run:
    recipe = {
        "model": MODEL,
        "algorithm": algorithm,
        "output": dtype,
        "steps": steps,
        "data": {"train": data.name, "shuffle": False, "max_tokens": MAX_TOKENS},
        "batch": {"rows": ROWS},
        "optimizer": {"lr": LEARNING_RATE},
        "dtype": dtype,
        "device": "cpu",
    }
    data.with_name("recipe.yaml").write_text(json.dumps(recipe))
    _, peak = run(sys.executable, "-m", "rollmesh", "train", data.with_name("recipe.yaml"))
    folder = data.with_name(dtype)
    metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    # This runs from planning to the last step, so it includes loading and DPO's reference pass.
    seconds = (folder / "metrics.jsonl").stat().st_mtime - (folder / "plan.json").stat().st_mtime
    return Run(f"Rollmesh `dtype={dtype}`", [step["loss"] for step in metrics], seconds, peak)


def run_trl(algorithm: str, data: Path, steps: int, settings: list[str]) -> Run:
    flags = [algorithm, data, "--steps", steps, *settings]
    line, peak = run(sys.executable, HERE / "offline_trl.py", *flags, env=KEEP_MEMORY)
    report = json.loads(line)
    return Run(f"TRL `{' '.join(settings)}`", report["losses"], report["seconds"], peak)


def compare(algorithm: str, source: Path, steps: int, trl_settings: list[list[str]]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.jsonl")
        choose_rows(source, data, steps)
        ours = [run_rollmesh(algorithm, data, steps, dtype) for dtype in ("float32", "bfloat16")]
        peers = [run_trl(algorithm, data, steps, settings) for settings in trl_settings]
    fastest = min(peer.seconds for peer in peers)
    rows = []
    for each in ours + peers:
        gap = max(abs(a - b) for a, b in zip(each.losses, ours[0].losses, strict=True))
        rows.append(
            f"{each.name} | {each.seconds:.1f} | {fastest / each.seconds:.2f}x | "
            f"{each.peak_gib:.1f} | {gap:.1e}"
        )
    header = "Seconds | Speed | Peak memory, GiB | Largest gap to the first row's losses"
    print_table(f"{algorithm.upper()} | {header}", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sft", type=Path, help="JSON Lines with `messages`")
    parser.add_argument("--dpo", type=Path, help="with `prompt`, `chosen` and `rejected` messages")
    parser.add_argument("--steps", type=int, default=10)
    add_trl_argument(parser, 1, 2, 4)
    args = parser.parse_args()
    for algorithm, source in (("sft", args.sft), ("dpo", args.dpo)):
        if source:
            compare(algorithm, source, args.steps, args.trl)


if __name__ == "__main__":
    main()
