"""Starts a server for a benchmark."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator


@contextlib.contextmanager
def started(*command: object) -> Iterator[str]:
    """Starts a server with a free `--port`, and yields its URL once it is healthy."""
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
        with urllib.request.urlopen(f"{url}/health"):
            return True
    except OSError:
        return False
