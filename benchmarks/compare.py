"""Runs the benchmark step, or one on GSM8K, on Rollmesh and its peers in turn."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub
import psutil

import workload

HERE = Path(__file__).parent
LLAMA_SETTINGS = ("-fa on -kvu", "-fa on -no-kvu", "-fa off -no-kvu")


@dataclass
class Result:
    name: str
    seconds: float
    peak_gib: float
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def pace(self) -> float:
        """Seconds per new token: where answers end by themselves, no two steps have as many."""
        return self.seconds / self.figures["new_tokens"]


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


def time_steps(name: str, script: str, *flags: object, python: str = sys.executable) -> Result:
    line, peak = run(python, HERE / script, *flags)
    print(line, file=sys.stderr)
    report = json.loads(line)
    steps = [dict(zip(report, step, strict=True)) for step in zip(*report.values(), strict=True)]
    # The fastest step of each side: the first one warms up, and other jobs only ever add time.
    results = [Result(name, step["step_seconds"], peak, step) for step in steps]
    return min(results, key=lambda result: result.pace)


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
            results.append(Result(f"llama.cpp `{settings}`", json.loads(line)["t"], peak))
    return results


def count_forward_gflop(result: Result) -> float:
    """The weights' products in one forward pass over Rollmesh's step, with each prompt once."""
    path = Path(huggingface_hub.hf_hub_download(workload.MODEL, "config.json"))
    config = argparse.Namespace(**json.loads(path.read_text()))
    head_size = config.hidden_size // config.num_attention_heads
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * head_size
    body = (
        config.num_hidden_layers * config.hidden_size * (attention + 3 * config.intermediate_size)
    )
    head = config.hidden_size * config.vocab_size
    return 2e-9 * (result.figures["trained_tokens"] * body + result.figures["new_tokens"] * head)


def count_step_gflop(result: Result) -> float:
    """Sampling, the backward pass, and the trainer's forward pass as far as it is not spared."""
    reused = result.figures["reused_tokens"] / result.figures["trained_tokens"]
    return count_forward_gflop(result) * (4 - reused)


def print_table(header: str, rows: list[str]) -> None:
    print(f"| {header} |\n|{'---|' * (header.count('|') + 1)}")
    print("".join(f"| {row} |\n" for row in rows))


def print_steps(ours: list[Result], peers: list[Result], peak: float) -> None:
    best = min(peers, key=lambda result: result.pace)
    shares = [f"{count_step_gflop(r) / r.seconds / peak:.0%}" for r in ours] + [""] * len(peers)
    print_table(
        "Step | Seconds | New tokens | Speed | Peak memory, GiB | Share of peak",
        [
            f"{r.name} | {r.seconds:.1f} | {r.figures['new_tokens']} | {best.pace / r.pace:.2f}x | "
            f"{r.peak_gib:.2f} | {share}"
            for r, share in zip(ours + peers, shares, strict=True)
        ],
    )


def print_generation(ours: list[Result], llama: list[Result]) -> None:
    seconds = min(result.figures["generate_seconds"] for result in ours)
    fastest = min(result.seconds for result in llama)
    print_table(
        "Generation | Seconds | Speed",
        [
            f"{r.name} | {r.seconds:.1f} | {fastest / r.seconds:.2f}x"
            for r in [Result("Rollmesh", seconds, 0), *llama]
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="the CMake build folder")
    parser.add_argument(
        "--steps", type=int, default=2, help="of each peer; Rollmesh takes one more"
    )
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[2, 4, 8], help="TRL's")
    parser.add_argument("--vllm", metavar="PYTHON", help="one that has TRL and vLLM's CPU build")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--gsm8k", type=Path, help="its JSON Lines")
    either.add_argument("--llama", help="llama.cpp's llama-batched-bench")
    args = parser.parse_args()
    os.environ.update(
        HF_HUB_DISABLE_TELEMETRY="1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        OMP_NUM_THREADS=str(psutil.cpu_count(logical=False)),  # or vLLM keeps a core back
    )

    data = ["--gsm8k", args.gsm8k] if args.gsm8k else []
    peaks, ours, peers = [], [], []

    def time_rollmesh(*overrides: str) -> None:
        name = " ".join(["Rollmesh", *(f"`{each}`" for each in overrides)])
        peaks.append(tuple(map(float, run(args.build / "benchmarks/rollmesh_peak")[0].split())))
        ours.append(
            time_steps(name, "step_rollmesh.py", "--steps", args.steps + 1, *data, *overrides)
        )

    def time_trl(*settings: object, python: str = sys.executable) -> None:
        name = f"TRL `{' '.join(map(str, settings))}`"
        peers.append(
            time_steps(name, "step_trl.py", "--steps", args.steps, *data, *settings, python=python)
        )

    # In turns, so that both sides meet the machine's busy and quiet spells.
    for size in args.micro_batches:
        time_rollmesh()
        time_trl("--micro-batch", size)
    time_rollmesh("placement.train.reuse_tokens=0")
    if args.vllm:
        _, fastest = min(zip((peer.pace for peer in peers), args.micro_batches, strict=True))
        time_trl("--micro-batch", fastest, "--vllm", python=args.vllm)

    peak, mean = max(best for best, _ in peaks), statistics.mean(mean for _, mean in peaks)
    print(f"Peak {peak:.0f} GFLOP/s, and {mean:.0f} on average. Ratios are to the best peer.\n")
    print_steps(ours, peers, peak)
    if args.llama:
        print_generation(ours, time_llama(args.llama))


if __name__ == "__main__":
    main()
