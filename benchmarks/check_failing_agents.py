"""Checks that a run stays the same size while a tenth of its 256 episodes a step hang or die."""

import argparse
import asyncio
import contextlib
import functools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import psutil

from workload import MODEL

ROWS, SAMPLES = 128, 2
FATES = ["hang"] * 6 + ["exit"] * 4 + ["kill"] * 3  # of as many rows
WINDOWS = 5


@functools.cache
def open_client() -> openai.AsyncOpenAI:
    return openai.AsyncOpenAI(api_key="unused")


async def agent(prompt: str, fate: str, base_url: str, api_key: str, model: str) -> float:
    client = open_client().with_options(base_url=base_url, api_key=api_key)
    text = (await client.completions.create(model=model, prompt=prompt)).choices[0].text
    if fate == "hang":
        await asyncio.Future()
    if fate == "exit":
        sys.exit(1)
    if fate == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    return len(text)


def write_project(folder: Path, steps: int) -> Path:
    """The model is minute, so that the agents do most of the work."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.from_pretrained(MODEL, **sizes, **heads)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "model")
    fates = FATES + ["live"] * (ROWS - len(FATES))
    rows = (json.dumps({"prompt": f"Row {at}", "fate": fate}) for at, fate in enumerate(fates))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    recipe = {
        "model": "model",
        "output": "run",
        "steps": steps,
        "data": {"train": "rows.jsonl"},
        "agent": {"function": f"{__file__}:agent", "timeout": 2, "max_context": 32},
        "batch": {"rows": ROWS, "samples": SAMPLES},
        "sampling": {"max_new_tokens": 2},
        "checkpoint": {"every": 0},
        "dtype": "float32",
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def measure(run: psutil.Process) -> tuple[float, int, int, int]:
    """Returns the MiB, processes, descriptors and threads of a process with its descendants."""
    each = []
    for process in (run, *run.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info().pss / 2**20
            each.append((memory, 1, process.num_fds(), process.num_threads()))
    return tuple(map(sum, zip(*each, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps

    sizes: list[list[tuple]] = [[] for _ in range(WINDOWS)]
    with tempfile.TemporaryDirectory() as name:
        recipe, log = write_project(Path(name), steps), Path(name, "run/metrics.jsonl")
        command = [sys.executable, "-m", "rollmesh", "train", recipe]
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as run:
            while run.poll() is None:
                if 0 < (done := log.read_text().count("\n") if log.exists() else 0) < steps:
                    sizes[done * WINDOWS // steps].append(measure(run))
                time.sleep(1)
        if run.returncode:
            sys.exit("the run has failed")
        metrics = [json.loads(line) for line in log.read_text().splitlines()]

    columns = ("step_seconds", "failed_episodes", "restarted_episodes")
    print("| Steps | MiB | Processes | Descriptors | Threads | Seconds | Failed | Restarts |")
    print("|---" * 8 + "|")
    for window, measured in enumerate(sizes):
        part = metrics[window * steps // WINDOWS : (window + 1) * steps // WINDOWS]
        cells = [
            f"{statistics.median(each):,.0f} ({max(each):,.0f})"
            for each in zip(*measured, strict=True)
        ] + [f"{statistics.fmean(step[key] for step in part):.1f}" for key in columns]
        print(f"| {part[0]['step']} to {part[-1]['step']} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
