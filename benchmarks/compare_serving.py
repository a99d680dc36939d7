"""Loads Rollmesh's server and llama.cpp's with guidellm, in turn, and prints a Markdown table."""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

import workload

HERE = Path(__file__).parent
PROMPT_TOKENS, NEW_TOKENS = 128, 128
REQUESTS = {1: 4, 32: 64}  # by concurrency
ROLLMESH_SETTINGS = ("--stages model=1", "--stages prefill=1,decode=1")
LLAMA_SETTINGS = ("-fa on -kvu", "-fa on -no-kvu", "-fa off -no-kvu")


@contextlib.contextmanager
def started(*command: object) -> Iterator[str]:
    """Yields the address of a server that takes `--port`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, words = f"http://127.0.0.1:{port}", [*map(str, command), "--port", str(port)]
    print("running", *words, file=sys.stderr)
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(words, stdout=log, stderr=log) as process,
    ):
        try:
            while not is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def load(guidellm: str, url: str, streams: int, seed: int) -> tuple[float, float]:
    """New tokens per second over the whole run, and a request's median seconds."""
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "profile": f"concurrent,streams={streams}",
            "constraint": f"max_requests,count={REQUESTS[streams]}",
            "data": f"synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={NEW_TOKENS}",
            "seed": f"static,value={seed}",
            "output": f"json,path={folder}/report.json",
        }
        flags = [f"--{name}=kind={value}" for name, value in options.items()]
        backend = {
            "kind": "openai_http",
            "target": url,
            "model": workload.MODEL,
            "request_format": "/v1/completions",
            "extras": {"body": {"temperature": 0}},
        }
        flags.append(f"--backend={json.dumps(backend)}")
        subprocess.run(
            [guidellm, "run", "--disable-console", *flags],
            check=True,
            cwd=folder,
            stdout=sys.stderr,
        )
        requests = json.loads(Path(folder, "report.json").read_text())["benchmarks"][0]["requests"][
            "successful"
        ]
    requests = [each for each in requests if each["output_tokens"] == NEW_TOKENS]
    if len(requests) < REQUESTS[streams]:
        print(f"only {len(requests)} requests were answered in full", file=sys.stderr)
    seconds = max(each["request_end_time"] for each in requests) - min(
        each["request_start_time"] for each in requests
    )
    return NEW_TOKENS * len(requests) / seconds, statistics.median(
        each["request_latency"] for each in requests
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", default="llama-server")
    parser.add_argument("--guidellm", default="guidellm")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    results: dict[str, dict[int, list[tuple[float, float]]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        subprocess.run([sys.executable, HERE / "to_gguf.py", model], check=True)
        ours = [
            sys.executable,
            "-m",
            "rollmesh",
            "serve",
            workload.MODEL,
            "--dtype=float32",
            "--device=cpu",
        ]
        theirs = [
            arguments.llama,
            "-m",
            model,
            "-t",
            psutil.cpu_count(logical=False),
            "-np",
            32,
            "-c",
            32 * 512,
            "--cache-ram",
            0,
        ]
        servers = {f"Rollmesh `{each}`": [*ours, *each.split()] for each in ROLLMESH_SETTINGS}
        servers |= {f"llama.cpp `{each}`": [*theirs, *each.split()] for each in LLAMA_SETTINGS}
        for turn in range(arguments.rounds):
            for name, command in servers.items():
                with started(*command) as url:
                    for streams in REQUESTS:
                        # Each seed has its own prompts, so that no server's cache has seen them.
                        result = load(arguments.guidellm, url, streams, 1000 * turn + 100 * streams)
                        results.setdefault(name, {}).setdefault(streams, []).append(result)
                        print(name, streams, result, file=sys.stderr)

    # The best round of each: other jobs only ever add time.
    best = {
        name: (min(seconds for _, seconds in runs[1]), max(rate for rate, _ in runs[32]))
        for name, runs in results.items()
    }
    peers = [figures for name, figures in best.items() if name.startswith("llama")]
    peer_seconds, peer_rate = min(each[0] for each in peers), max(each[1] for each in peers)
    print(
        "| Server | One request, s | Speed | 32 at once, tokens/s | Speed |\n|---|---|---|---|---|"
    )
    for name, (seconds, rate) in best.items():
        print(
            f"| {name} | {seconds:.2f} | {peer_seconds / seconds:.2f}x | {rate:.0f} | "
            f"{rate / peer_rate:.2f}x |"
        )


if __name__ == "__main__":
    main()
