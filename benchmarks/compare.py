"""Runs the benchmark step, or one on GSM8K, alternately on Rollmesh and on TRL."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub
import psutil

import workload

HERE = Path(__file__).parent
ROLLMESH_SETTINGS = (
    "dtype=float32",
    "dtype=bfloat16",
    "dtype=float32 placement.train.reuse_tokens=0",
)
# Rollmesh reuses freed memory and uses huge pages. These settings make glibc do the same for the
# framework being compared, which would otherwise mmap each large tensor and fault on every page.
KEEP_MEMORY = {
    "GLIBC_TUNABLES": (
        f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}:glibc.malloc.hugetlb=1"
    )
}


@dataclass
class Result:
    name: str
    seconds: float
    peak_gib: float
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def seconds_per_token(self) -> float:
        """Steps are compared by this, since completions that end at EOS differ in length."""
        return self.seconds / self.figures["new_tokens"]


def run(*command: object, env: dict[str, str] | None = None) -> tuple[str, float]:
    """Runs a command. Returns its last line of output, and its peak resident memory in GiB."""
    words = [str(word) for word in command]
    print("running", *words, file=sys.stderr)
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | (env or {})
        )
        lines = process.stdout.read().strip().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{log.read()}\n{words[0]} ended with {os.waitstatus_to_exitcode(status)}.")
    return (lines or [""])[-1], usage.ru_maxrss / 2**20


def time_steps(
    name: str,
    script: str,
    *flags: object,
    python: str = sys.executable,
    env: dict[str, str] | None = None,
) -> Result:
    line, peak = run(python, HERE / script, *flags, env=env)
    print(line, file=sys.stderr)
    report = json.loads(line)
    steps = [dict(zip(report, step, strict=True)) for step in zip(*report.values(), strict=True)]
    # Take the fastest step: the first is a warm-up, and background load only ever adds time.
    results = [Result(name, step["step_seconds"], peak, step) for step in steps]
    return min(results, key=lambda result: result.seconds_per_token)


def count_forward_gflop(result: Result) -> float:
    """Returns the GFLOP of the linear layers in one forward pass, counting each prompt once."""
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
    """Returns a step's GFLOP: sampling, backward, and the forward pass over tokens not reused."""
    reused = result.figures["reused_tokens"] / result.figures["trained_tokens"]
    return count_forward_gflop(result) * (4 - reused)


def print_table(header: str, rows: Iterable[str]) -> None:
    """Prints each row as soon as `rows` yields it."""
    print(f"| {header} |\n|{'---|' * (header.count('|') + 1)}")
    for row in rows:
        print(f"| {row} |", flush=True)
    print()


def print_steps(ours: list[Result], peers: list[Result], peak: float | None) -> None:
    best = min(peers, key=lambda result: result.seconds_per_token)
    # `peak` was measured in float32, so only float32 runs get a share of it.
    shares = [
        f"{count_step_gflop(r) / r.seconds / peak:.0%}" if peak and "float32" in r.name else ""
        for r in ours
    ] + [""] * len(peers)
    print_table(
        "Step | Seconds | New tokens | Speed | Peak memory, GiB | Share of peak",
        [
            f"{r.name} | {r.seconds:.1f} | {r.figures['new_tokens']} | "
            f"{best.seconds_per_token / r.seconds_per_token:.2f}x | {r.peak_gib:.2f} | {share}"
            for r, share in zip(ours + peers, shares, strict=True)
        ],
    )


def read_trl_setting(text: str) -> list[str]:
    """Converts a PRECISION:MICRO_BATCH argument into flags for step_trl.py or offline_trl.py."""
    precision, size = text.split(":")
    if precision not in workload.TRL_PRECISIONS:
        raise ValueError(precision)
    return ["--precision", precision, "--micro-batch", str(int(size))]


def add_trl_argument(parser: argparse.ArgumentParser, *sizes: int) -> None:
    parser.add_argument(
        "--trl",
        type=read_trl_setting,
        nargs="+",
        metavar="PRECISION:MICRO_BATCH",
        default=[
            read_trl_setting(f"{precision}:{size}")
            for precision, size in itertools.product(workload.TRL_PRECISIONS, sizes)
        ],
        help=f"the settings to try. The precisions are {', '.join(workload.TRL_PRECISIONS)}",
    )


def main() -> None:
    parser = workload.make_parser(
        f"{__doc__} Rollmesh takes one step more than its peers.", steps=2
    )
    parser.add_argument("--build", type=Path, required=True, help="the CMake build folder")
    parser.add_argument(
        "--rollmesh", nargs="+", default=ROLLMESH_SETTINGS, help="the overrides of each of its runs"
    )
    add_trl_argument(parser, 4, 8)
    parser.add_argument("--vllm", metavar="PYTHON", help="one that has TRL and vLLM's CPU build")
    args = parser.parse_args()
    os.environ.update(
        HF_HUB_DISABLE_TELEMETRY="1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        OMP_NUM_THREADS=str(psutil.cpu_count(logical=False)),  # by default, vLLM leaves a core idle
    )

    data = workload.list_flags(args)
    peaks, ours, peers = [], [], []

    def time_rollmesh(overrides: str) -> None:
        peaks.append(tuple(map(float, run(args.build / "benchmarks/rollmesh_peak")[0].split())))
        flags = ["--steps", args.steps + 1, *data, *overrides.split()]
        ours.append(time_steps(f"Rollmesh `{overrides}`", "step_rollmesh.py", *flags))

    def time_trl(settings: list[str], python: str = sys.executable) -> None:
        name, flags = f"TRL `{' '.join(settings)}`", ["--steps", args.steps, *data, *settings]
        peers.append(time_steps(name, "step_trl.py", *flags, python=python, env=KEEP_MEMORY))

    # Alternate between Rollmesh and TRL, so that both see the same background load.
    for overrides, settings in itertools.zip_longest(args.rollmesh, args.trl):
        if overrides:
            time_rollmesh(overrides)
        if settings:
            time_trl(settings)
    flags = ["--steps", args.steps + 1, *data, *read_trl_setting("float32:8"), "--switched"]
    ours.append(time_steps("TRL's script with `rollmesh.trl`", "step_trl.py", *flags))
    if args.vllm:
        _, fastest = min(zip((peer.seconds_per_token for peer in peers), args.trl, strict=True))
        time_trl([*fastest, "--vllm"], args.vllm)

    peak, mean = max(best for best, _ in peaks), statistics.mean(mean for _, mean in peaks)
    print(f"Peak {peak:.0f} GFLOP/s, and {mean:.0f} on average. Ratios are to the best peer.\n")
    # The FLOPs are counted for the default model alone.
    print_steps(ours, peers, peak if args.model == workload.MODEL else None)


if __name__ == "__main__":
    main()
