"""Runs the benchmark step on Rollmesh, TRL and llama.cpp in turn, and prints Markdown tables."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import psutil

import workload

HERE = Path(__file__).parent
TRL_SETTINGS = ("--micro-batch 2", "--micro-batch 4", "--micro-batch 8")
LLAMA_SETTINGS = ("-fa on -kvu", "-fa on -no-kvu", "-fa off -no-kvu")


@dataclass
class Result:
    settings: str
    seconds: float
    peak_gib: float
    generate_seconds: float | None = None


def run(*command: object) -> tuple[str, float]:
    """The last line of output, and the process's peak resident memory in GiB."""
    words = [str(word) for word in command]
    print("running", *words, file=sys.stderr)
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=log, text=True)
        lines = process.stdout.read().strip().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return (lines or [""])[-1], usage.ru_maxrss / 2**20


def time_steps(script: str, settings: str, steps: int) -> Result:
    line, peak = run(sys.executable, HERE / script, "--steps", steps, *settings.split())
    report = json.loads(line)
    # The fastest step of each side: the first one warms up, and other jobs only ever add time.
    generate_seconds = min(report.get("generate_seconds", []), default=None)
    return Result(settings, min(report["step_seconds"]), peak, generate_seconds)


def time_llama(program: str) -> list[Result]:
    """It takes one prompt for all samples, where the step has four, and draws no token."""
    threads = psutil.cpu_count(logical=False)
    sizes = (
        f"-c 8192 -pps -npp {round(statistics.mean(workload.PROMPT_TOKENS))} "
        f"-ntg {workload.NEW_TOKENS - 1} -npl {workload.SAMPLES * len(workload.PROMPT_TOKENS)}"
    )
    results = []
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        run(sys.executable, HERE / "to_gguf.py", model)
        for settings in LLAMA_SETTINGS:
            flags = f"{sizes} -t {threads} {settings} --output-format jsonl"
            line, peak = run(program, "-m", model, *flags.split())
            results.append(Result(settings, json.loads(line)["t"], peak))
    return results


def count_gflop() -> tuple[float, float]:
    """The matrix products of generation and of the whole step, with each prompt computed once."""
    path = Path(huggingface_hub.hf_hub_download(workload.MODEL, "config.json"))
    config = argparse.Namespace(**json.loads(path.read_text()))
    head_size = config.hidden_size // config.num_attention_heads
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * head_size
    body = (
        config.num_hidden_layers * config.hidden_size * (attention + 3 * config.intermediate_size)
    )
    head = config.hidden_size * config.vocab_size
    samples = workload.SAMPLES * len(workload.PROMPT_TOKENS)
    fed = sum(workload.PROMPT_TOKENS) + samples * (workload.NEW_TOKENS - 1)
    forward = 2e-9 * (fed * body + samples * workload.NEW_TOKENS * head)
    return forward, 4 * forward


def print_table(header: str, rows: list[str]) -> None:
    print(f"| {header} |\n|{'---|' * (header.count('|') + 1)}")
    print("".join(f"| {row} |\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="the CMake build folder")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--llama", default="llama-batched-bench", help="llama.cpp's program")
    args = parser.parse_args()
    if not shutil.which(args.llama):
        parser.error(f"{args.llama} is not found. Install llama.cpp, or give its path in --llama.")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    peak = float(run(args.build / "benchmarks/rollmesh_peak")[0])
    # In turns, and as often, so that both sides meet the machine's busy and quiet spells.
    ours, trl = [], []
    for settings in TRL_SETTINGS:
        ours.append(time_steps("step_rollmesh.py", "placement=auto", args.steps))
        trl.append(time_steps("step_trl.py", settings, args.steps))
    llama = time_llama(args.llama)
    generation_gflop, step_gflop = count_gflop()

    print(f"Peak {peak:.0f} GFLOP/s; a step is {step_gflop:.0f} GFLOP. Ratios: to the best peer.\n")
    best = min(trl, key=lambda result: result.seconds)
    print_table(
        "Step | Seconds | Speed | Peak memory, GiB | Memory | Share of peak",
        [
            f"{name} `{r.settings}` | {r.seconds:.1f} | {best.seconds / r.seconds:.2f}x | "
            f"{r.peak_gib:.2f} | {r.peak_gib / best.peak_gib:.2f} | "
            f"{step_gflop / r.seconds / peak:.0%}"
            for name, results in (("Rollmesh", ours), ("TRL", trl))
            for r in results
        ],
    )
    times = {"Rollmesh": min(result.generate_seconds for result in ours)} | {
        f"llama.cpp `{r.settings}`": r.seconds for r in llama
    }
    fastest = min(result.seconds for result in llama)
    print_table(
        "Generation | Seconds | Speed | Share of peak",
        [
            f"{name} | {seconds:.1f} | {fastest / seconds:.2f}x | "
            f"{generation_gflop / seconds / peak:.0%}"
            for name, seconds in times.items()
        ],
    )


if __name__ == "__main__":
    main()
