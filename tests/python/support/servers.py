"""`rollmesh serve` in a process of its own, and what a client can see of it."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait as wait_until_readable

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

KEY = "sesame"


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def command(model, *flags):
    return [
        "-m",
        "rollmesh",
        "serve",
        str(model),
        "--port=0",
        "--device=cpu",
        "--dtype=float32",
        f"--api-key={KEY}",
        "--name=m",
        *map(str, flags),
    ]


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.url = process.stdout.readline().strip()
        assert self.url.startswith("http://127.0.0.1:"), self.log()
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=120
        )
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120
        )

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def complete(self, prompt, extra=None, **settings):
        extra = {"return_token_ids": True} | (extra or {})
        return self.client.completions.create(
            prompt=prompt, extra_body=extra, **{"model": "m"} | settings
        )

    def metric(self, name, **labels):
        """Returns a Prometheus metric, summed over the labels that are not given."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [
            each
            for family in families
            for each in family.samples
            if each.name == f"rollmesh_{name}"
        ]
        assert samples
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def await_rest(self):
        names = (
            "running_requests",
            "queued_requests",
            "input_bytes",
            "output_bytes",
            "buffers",
            "kv_pages",
        )
        until(lambda: not any(map(self.metric, names)))

    def connect(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=120)

    def worst_health_delay(self, work):
        """Returns `work`'s result, and the most CPU time the server used during a health check.

        Unlike wall time, CPU time does not depend on what else the machine is doing.
        """
        delays = []
        with ThreadPoolExecutor() as pool:
            result = pool.submit(work)
            while not (delays and result.done()):
                delays.append(self._measure_health_delay())
                time.sleep(0.02)
        return result.result(), max(delays)

    def _measure_health_delay(self):
        # A reading of the clock counts only if the answer is still missing after it. A pause of
        # this process, such as a garbage collection, therefore cannot lengthen the delay.
        process = psutil.Process(self.process.pid)
        with self.connect() as client:
            client.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            readings = []

            def is_answered():
                readings.append(sum(process.cpu_times()[:2]))
                return wait_until_readable([client], 0)

            until(is_answered)
            assert client.recv(12) == b"HTTP/1.1 200"
        return max(readings[:-1], default=readings[0]) - readings[0]

    def workers(self):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.name() == "rollmesh-worker" and child.status() != psutil.STATUS_ZOMBIE:
                    found.append(child)
        return found

    def kill_workers(self):
        for worker in self.workers():
            with contextlib.suppress(psutil.NoSuchProcess):  # the loss of another has ended it
                worker.kill()

    def submit(self, **fields):
        response = self.http.post("/v1/tasks", json=fields)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def task(self, name):
        return self.http.get(f"/v1/tasks/{name}").json()

    def cancel(self, name):
        return self.http.post(f"/v1/tasks/{name}/cancel").json()

    def result(self, name):
        until(lambda: self.task(name)["status"] not in ("queued", "running"))
        return self.http.get(f"/v1/tasks/{name}/result")


@contextlib.contextmanager
def serving(model, *flags, launcher=(), **more):
    with tempfile.TemporaryFile("a+") as log:
        arguments = [sys.executable, *launcher, *command(model, *flags)]
        with subprocess.Popen(
            arguments, stdout=subprocess.PIPE, stderr=log, text=True, **more
        ) as process:
            try:
                server = Server(process, log)
                with server.client, server.http:
                    yield server
            finally:
                process.terminate()
                try:
                    process.wait(45)
                finally:
                    process.kill()
                    log.seek(0)
                    output = log.read()
                    print(output[-5000:])
            server.output = output


@contextlib.contextmanager
def serving_on(host, *arguments, **variables):
    """Runs the server's command on a test host, and moves this thread into that host's network."""
    with tempfile.TemporaryFile("a+") as log, host.entered():
        try:
            server = Server(host.start(*arguments, log=log, **variables), log)
            with server.client, server.http:
                yield server
        finally:
            log.seek(0)
            print(log.read()[-5000:])
