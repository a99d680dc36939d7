"""Sends the same load alternately to Rollmesh and llama.cpp, and prints a Markdown table."""

import argparse
import itertools
import json
import random
import re
import statistics
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_cpp
import workload
from compare import print_table
from server_process import started

PROMPT_TOKENS, NEW_TOKENS = 128, 128
CLIENTS = 32
ROLLMESH_SETTINGS = {
    "Rollmesh, float32": "--dtype float32",
    "Rollmesh, float32, split": "--dtype float32 --stages prefill=1,decode=1",
    "Rollmesh, bfloat16": "--dtype bfloat16",
}
LLAMA_SETTINGS = ("-fa on -no-kvu", "-fa off -no-kvu", "-fa on -kvu")


def complete(url: str, prompt: str) -> float:
    """Returns the seconds of one streamed completion.

    The client shares the server's cores, and a busy one would stall the server's threads. So it
    parses nothing until the stream has ended.
    """
    body = {
        "model": workload.MODEL,
        "prompt": prompt,
        "max_tokens": NEW_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    start = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        stream = response.read()
    seconds = time.perf_counter() - start
    usage = json.loads(re.findall(rb"^data: (\{.*)", stream, re.MULTILINE)[-1])["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (PROMPT_TOKENS, NEW_TOKENS), (
        usage
    )
    return seconds


def load(url: str, requests: int) -> tuple[float, float]:
    """Returns one request's median latency, and the tokens per second with CLIENTS at once."""
    rng = random.Random(0)
    # All prompts differ, so that neither server's prefix cache helps.
    prompts = [workload.make_prompt(PROMPT_TOKENS, rng) for _ in range(3 + requests)]
    alone = statistics.median(complete(url, prompt) for prompt in prompts[:3])
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(complete, itertools.repeat(url), prompts[3:]))
    return alone, NEW_TOKENS * requests / (time.perf_counter() - start)


def report(results: list[tuple[str, str, float, float]]) -> None:
    """Prints each server's best round and settings, since background load only adds time."""
    rows = []
    for name in dict.fromkeys(name for name, *_ in results):
        own = [result[1:] for result in results if result[0] == name]
        seconds, alone = min((seconds, settings) for settings, seconds, _ in own)
        rate, loaded = max((rate, settings) for settings, _, rate in own)
        rows.append(f"{name} | {seconds:.2f} {alone} | {rate:.0f} {loaded}")
    print_table(f"Server | One request, s | {CLIENTS} at once, tokens/s", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    llama_cpp.add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--requests", type=int, default=2 * CLIENTS, help="under load")
    args = parser.parse_args()
    llama = llama_cpp.LlamaCpp(args.llama)
    serve = [sys.executable, "-m", "rollmesh", "serve", workload.MODEL, "--device=cpu"]
    servers = {(name, ""): serve + flags.split() for name, flags in ROLLMESH_SETTINGS.items()}
    results = []
    with tempfile.TemporaryDirectory() as folder:
        models = llama.write_models(workload.MODEL, Path(folder), args.formats)
        for name, settings in itertools.product(models, LLAMA_SETTINGS):
            flags = f"-np {CLIENTS} -c {CLIENTS * 512} --cache-ram 0 {settings}"
            command = llama.command("llama-server", models[name], flags)
            servers[f"llama.cpp, {name}", f"`{settings}`"] = command
        for _ in range(args.rounds):
            for label, command in servers.items():
                with started(*command) as url:
                    results.append((*label, *load(url, args.requests)))
                print(*results[-1], file=sys.stderr)
    report(results)


if __name__ == "__main__":
    main()
