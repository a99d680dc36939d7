"""Sends the same load alternately to Rollmesh and llama.cpp, and prints a Markdown table."""

import argparse
import functools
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
ROLLMESH_FLAGS = {
    "float32": "--dtype float32",
    "bfloat16": "--dtype bfloat16",
    "int8": "--quantization int8",
    "int4": "--quantization int4",
}
LLAMA_SETTINGS = ("-fa on -no-kvu", "-fa off -no-kvu", "-fa on -kvu")


def complete(url: str, model: str, prompt: str) -> float:
    """Returns the seconds of one streamed completion.

    The client shares the server's cores, and a busy one would stall the server's threads. So it
    parses nothing until the stream has ended.
    """
    body = {
        "model": model,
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


def load(url: str, model: str, requests: int) -> dict[str, float]:
    """Returns the median seconds of one request, and those of `requests` with CLIENTS at once."""
    rng = random.Random(0)
    # All prompts differ, so that neither server's prefix cache helps.
    prompts = [workload.make_prompt(PROMPT_TOKENS, rng) for _ in range(3 + requests)]
    send = functools.partial(complete, url, model)
    alone = statistics.median(map(send, prompts[:3]))
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(send, prompts[3:]))
    return {"one request": alone, f"{requests} requests": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    llama_cpp.add_arguments(parser, LLAMA_SETTINGS)
    workload.add_model_argument(parser)
    parser.add_argument("--requests", type=int, default=2 * CLIENTS, help="under load")
    parser.add_argument("--stages", help="for Rollmesh, such as prefill=1,decode=1")
    args = parser.parse_args()
    llama = llama_cpp.LlamaCpp(args.llama)
    serve = [sys.executable, "-m", "rollmesh", "serve", args.model, "--device=cpu"]
    serve += [f"--stages={args.stages}"] if args.stages else []
    timings = []
    with tempfile.TemporaryDirectory() as folder:
        models = llama.write_models(args.model, Path(folder), args.formats)
        for _, name in itertools.product(range(args.rounds), models):
            servers = {None: serve + ROLLMESH_FLAGS[llama_cpp.FORMATS[name]].split()}
            for settings in args.settings or LLAMA_SETTINGS:
                flags = f"-np {CLIENTS} -c {CLIENTS * 512} --cache-ram 0 {settings}"
                servers[settings] = llama.command("llama-server", models[name], flags)
            for settings, command in servers.items():
                with started(*command) as url:
                    for job, seconds in load(url, args.model, args.requests).items():
                        timings.append(llama_cpp.Timing(name, job, seconds, settings))
                        print(timings[-1], file=sys.stderr)
    print_table(*llama_cpp.tabulate(timings))


if __name__ == "__main__":
    main()
