"""Runs a step of examples/distill on Rollmesh and on TRL, and prints a Markdown table."""

import argparse
import json
import os
import runpy
import tempfile
from pathlib import Path

import psutil
import yaml

from compare import HERE, KEEP_MEMORY, add_trl_argument, print_steps, time_steps

EXAMPLE = HERE.parent / "examples/distill"
RECIPE = yaml.safe_load((EXAMPLE / "recipe.yaml").read_text())
COMPLETIONS = RECIPE["batch"]["rows"] * RECIPE["batch"]["samples"]


def write_prompts(path: Path, count: int) -> None:
    task = runpy.run_path(str(EXAMPLE / "task.py"))
    prompts = task["list_prompts"](task["TOPICS"])[:count]
    path.write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))


def list_overrides(data: Path, samples: int, new_tokens: int) -> list[str]:
    """Returns the overrides that turn step_rollmesh.py's step into the example's."""
    settings = {key: RECIPE[key] for key in ("model", "teacher", "algorithm", "optimizer")} | {
        "reward": None,
        "data.train": str(data),
        "batch": {"rows": COMPLETIONS // samples, "samples": samples},
        "sampling": {"max_new_tokens": new_tokens, "ignore_eos": False},
    }
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Rollmesh takes one step more.")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument(
        "--samples",
        type=int,
        choices=[count for count in range(1, COMPLETIONS + 1) if COMPLETIONS % count == 0],
        default=RECIPE["batch"]["samples"],
        help=f"how many of a step's {COMPLETIONS} completions share a prompt",
    )
    parser.add_argument(
        "--tokens",
        type=int,
        default=RECIPE["sampling"]["max_new_tokens"],
        help="the most that a completion may have",
    )
    add_trl_argument(parser, 4, 8)
    args = parser.parse_args()
    os.environ.update(
        HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS=str(psutil.cpu_count(logical=False))
    )

    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.jsonl")
        write_prompts(data, COMPLETIONS // args.samples)
        flags = ["--steps", args.steps + 1, *list_overrides(data, args.samples, args.tokens)]
        ours = [
            time_steps(f"Rollmesh `{dtype}`", "step_rollmesh.py", *flags, dtype)
            for dtype in ("dtype=bfloat16", "dtype=float32")
        ]
        peers = [
            time_steps(
                f"TRL `{' '.join(settings)}`",
                "distillation_trl.py",
                *(data, "--steps", args.steps, "--tokens", args.tokens, *settings),
                env=KEEP_MEMORY,
            )
            for settings in args.trl
        ]
    print_steps(ours, peers, None)


if __name__ == "__main__":
    main()
