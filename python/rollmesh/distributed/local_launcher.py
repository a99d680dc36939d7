"""Starts workers on this host, as descendants that are killed when this process dies."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

import pydantic

from rollmesh.distributed.credentials import JobCredentials
from rollmesh.errors import InputError, LostWorkerError, WorkerError

CREDENTIALS_LIST = pydantic.TypeAdapter(list[JobCredentials])
KILL_WORKERS = signal.SIGUSR1
# A server's stages and its HTTP process share cores, and by default an idle OpenMP thread would
# keep spinning for milliseconds.
_SHARED_CORES_ENV = {"GOMP_SPINCOUNT": "3000"}
_GRACE_SECONDS = 3
_ERRORS = {"input": InputError, "failure": WorkerError, "death": LostWorkerError}


class LocalLauncher:
    """Starts `worker_parent`, which forks the workers, and collects its failure reports."""

    def __init__(self, all_credentials: Sequence[JobCredentials]) -> None:
        self._parent = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-u",
                "-m",
                "rollmesh.distributed.worker_parent",
                str(os.getpid()),
            ],
            # The credentials go through stdin, because other users can read a command line.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # The log level keeps c10d from printing a C++ stack for each lost connection. The last
            # two variables keep the parent safe to fork: neither OpenBLAS's threads nor an
            # initialised CUDA context survive a fork.
            env={
                "TORCH_CPP_LOG_LEVEL": "ERROR",
                **(_SHARED_CORES_ENV if all_credentials[0].is_elastic else {}),
                **os.environ,
                "OPENBLAS_NUM_THREADS": "1",
                "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            },
        )
        assert self._parent.stdin
        with contextlib.suppress(BrokenPipeError), self._parent.stdin as pipe:
            pipe.write(CREDENTIALS_LIST.dump_json(list(all_credentials)))
        self._reports: list[dict[str, str]] = []
        self._death_reported = threading.Event()
        self._reader = threading.Thread(target=self._read_reports, daemon=True)
        self._reader.start()

    def check(self) -> None:
        """Raises the first failure that the workers or their parent process have had, if any."""
        if self._reports:
            report = self._reports[0]
            raise _ERRORS[report["kind"]](report["text"])
        if status := self._parent.poll():
            kind = LostWorkerError if status < 0 else WorkerError
            raise kind(f"the workers' parent process ended with status {status}.")

    def deaths(self) -> list[str]:
        """Returns a sentence for each worker that was killed or exited without reporting why."""
        # Wait briefly: a peer may notice a dead worker's closed socket before its parent does.
        self._death_reported.wait(1)
        return [report["text"] for report in self._reports if report["kind"] == "death"]

    def request_stop(self) -> None:
        self._parent.terminate()

    def wait(self) -> None:
        self._parent.wait()
        self._reader.join()

    def close(self) -> None:
        self._parent.send_signal(KILL_WORKERS)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._parent.wait(5)
        self._parent.kill()
        self.wait()

    def _read_reports(self) -> None:
        assert self._parent.stdout
        with self._parent.stdout as lines:
            for line in lines:
                # Skip lines that are not reports, such as the output of a sitecustomize module.
                with contextlib.suppress(ValueError):
                    self._reports.append(json.loads(line))
                    if self._reports[-1]["kind"] == "death":
                        self._death_reported.set()
        self._death_reported.set()


def join_as_worker(credentials: JobCredentials) -> None:
    """Runs one worker until its job ends. Raises if the job did not finish successfully.

    A server outlives such a worker, so a signal to this process takes only the worker out of it.
    """
    credentials = dataclasses.replace(credentials, may_leave=credentials.is_elastic)
    with contextlib.ExitStack() as stack:
        launcher = stack.enter_context(contextlib.closing(LocalLauncher([credentials])))
        if threading.current_thread() is threading.main_thread():
            # On a signal, tell the worker instead of exiting: the controller needs every worker in
            # order to save a checkpoint, or to finish a server's open requests.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # nohup has chosen to ignore SIGHUP
                previous = signal.signal(number, lambda *_: launcher.request_stop())
                stack.callback(signal.signal, number, previous)
        launcher.wait()
        launcher.check()


def join_as_worker_quietly(credentials: JobCredentials) -> None:
    """Runs one worker until its job ends, and waits a few seconds before raising a `WorkerError`.

    torchrun kills all ranks when one fails, and blames that one. The wait lets rank 0, which knows
    the cause, report it first.
    """
    try:
        join_as_worker(credentials)
    except WorkerError:
        time.sleep(_GRACE_SECONDS)
        raise
