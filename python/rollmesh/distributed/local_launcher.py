"""Starts workers on this host, as descendants that die with this process."""

import contextlib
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
# A server's stages and its front share cores. By default an idle thread spins for milliseconds.
_SHARING = {"GOMP_SPINCOUNT": "3000"}
_GRACE_SECONDS = 3
_ERRORS = {"input": InputError, "failure": WorkerError, "death": LostWorkerError}


class LocalLauncher:
    """The other end of `worker_parent`, which reports each worker that fails."""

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
            # Not in the arguments, where other users could read the token.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # c10d would print a C++ stack for each lost connection. BLAS would start threads, which
            # do not survive a fork. Nor does CUDA, once a module has asked it for GPUs.
            env={
                "TORCH_CPP_LOG_LEVEL": "ERROR",
                **(_SHARING if all_credentials[0].is_elastic else {}),
                **os.environ,
                "OPENBLAS_NUM_THREADS": "1",
                "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            },
        )
        assert self._parent.stdin
        with contextlib.suppress(BrokenPipeError), self._parent.stdin as pipe:
            pipe.write(CREDENTIALS_LIST.dump_json(list(all_credentials)))
        self._reports: list[dict[str, str]] = []
        self._knows_deaths = threading.Event()
        self._reader = threading.Thread(target=self._read_reports, daemon=True)
        self._reader.start()

    def check(self) -> None:
        """Raises the first failure."""
        if self._reports:
            report = self._reports[0]
            raise _ERRORS[report["kind"]](report["text"])
        if status := self._parent.poll():
            kind = LostWorkerError if status < 0 else WorkerError
            raise kind(f"the workers' parent process ended with status {status}.")

    def deaths(self) -> list[str]:
        """What is known of workers that ended without a word."""
        # A process's sockets close, and its peers may report, before its parent hears of its end.
        self._knows_deaths.wait(1)
        return [report["text"] for report in self._reports if report["kind"] == "death"]

    def ask_to_stop(self) -> None:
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
                with contextlib.suppress(ValueError):  # whatever a site hook has printed
                    self._reports.append(json.loads(line))
                    if self._reports[-1]["kind"] == "death":
                        self._knows_deaths.set()
        self._knows_deaths.set()


def join_as_worker(credentials: JobCredentials) -> None:
    """Runs one worker until its job ends, and raises unless that is done."""
    with contextlib.ExitStack() as stack:
        processes = stack.enter_context(contextlib.closing(LocalLauncher([credentials])))
        if threading.current_thread() is threading.main_thread():
            # The controller needs every worker in order to save the run.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # under nohup
                previous = signal.signal(number, lambda *_: processes.ask_to_stop())
                stack.callback(signal.signal, number, previous)
        processes.wait()
        processes.check()


def join_as_worker_quietly(credentials: JobCredentials) -> None:
    """torchrun ends all ranks when one fails, and blames that one. Rank 0 knows the cause."""
    try:
        join_as_worker(credentials)
    except WorkerError:
        time.sleep(_GRACE_SECONDS)
        raise
