"""Generates from one prompt alternately with Rollmesh and llama.cpp, and prints a table."""

import argparse
import itertools
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import llama_cpp
import rollmesh
import workload
from compare import print_table, run

LLAMA_SETTINGS = ("-fa on -kvu", "-fa on -no-kvu", "-fa off -kvu", "-fa off -no-kvu")

# A `Policy` quantises only under LoRA, so those get the smallest adapter.
_ADAPTER = {"dtype": "float32", "lora": {"rank": 1, "targets": ["o_proj"]}}
POLICY_SETTINGS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": _ADAPTER | {"quantization": "int8"},
    "int4": _ADAPTER | {"quantization": "int4"},
}


def open_policy(model: str, name: str, prompt_tokens: int = 512) -> rollmesh.Policy:
    return rollmesh.Policy(
        model,
        max_prompt_tokens=prompt_tokens,
        sampling={"max_new_tokens": workload.NEW_TOKENS, "ignore_eos": True},
        # Nothing trains, so keep neither activations nor moments.
        placement={"train": {"reuse_tokens": 0}},
        optimizer={"name": "sgd"},
        device="cpu",
        **POLICY_SETTINGS[name],
    )


def time_rollmesh(policy: rollmesh.Policy, tokens: int, count: int, rng: random.Random) -> float:
    prompt = workload.make_prompt(tokens, rng)
    start = time.perf_counter()
    (group,) = policy.sample([prompt], count)
    seconds = time.perf_counter() - start
    sizes = {(len(sample.prompt_ids), len(sample.completion_ids)) for sample in group}
    assert sizes == {(tokens, workload.NEW_TOKENS)}, sizes
    return seconds


def time_llama(
    llama: llama_cpp.LlamaCpp, model: Path, tokens: int, count: int, settings: str
) -> float:
    """Times llama-batched-bench, which runs forward passes but samples no tokens.

    The prefill would yield the first token, so it runs one decode step fewer than NEW_TOKENS.
    """
    flags = (
        f"-c {(tokens + 156) * count} -pps -npp {tokens} -ntg {workload.NEW_TOKENS - 1} "
        f"-npl {count} {settings} --output-format jsonl"
    )
    return json.loads(run(*llama.command("llama-batched-bench", model, flags))[0])["t"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    llama_cpp.add_arguments(parser, LLAMA_SETTINGS)
    workload.add_model_argument(parser)
    parser.add_argument("--prompt-tokens", type=int, default=100)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 32])
    args = parser.parse_args()
    llama = llama_cpp.LlamaCpp(args.llama)
    rng = random.Random(0)
    tokens = args.prompt_tokens
    timings = []

    def record(name: str, count: int, seconds: float, settings: str | None = None) -> None:
        timings.append(llama_cpp.Timing(name, f"{count} at once", seconds, settings))
        print(timings[-1], file=sys.stderr)

    with tempfile.TemporaryDirectory() as folder:
        models = llama.write_models(args.model, Path(folder), args.formats)
        for _, name in itertools.product(range(args.rounds), models):
            with open_policy(args.model, llama_cpp.FORMATS[name], tokens) as policy:
                time_rollmesh(policy, 8, 1, rng)  # a warm-up, which llama.cpp does by itself
                for count in args.sequences:
                    record(name, count, time_rollmesh(policy, tokens, count, rng))
            for count, flags in itertools.product(args.sequences, args.settings or LLAMA_SETTINGS):
                record(name, count, time_llama(llama, models[name], tokens, count, flags), flags)
    print_table(*llama_cpp.tabulate(timings))


if __name__ == "__main__":
    main()
