"""`rollmesh train` as a process, whose workers a test can find."""

import contextlib
import re
import subprocess
from pathlib import Path

import psutil

from waiting import wait_for


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def shared_memory():
    """The machine's files in shared memory, and the ids of its System V segments."""
    segments = Path("/proc/sysvipc/shm").read_text().splitlines()[1:]
    return {*Path("/dev/shm").iterdir(), *(line.split()[1] for line in segments)}


class Job:
    def __init__(self, project, *settings):
        self.output = project.path / "run"
        self._memory = shared_memory()
        self.process = project.command(
            "train", "recipe.yaml", "device=cpu", "output=run", *settings
        )
        self.family = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
            self.process.communicate(timeout=30)

    def read_until(self, start):
        """Returns the next line of stderr with this prefix, and records the job's processes."""
        lines = []
        for line in self.process.stderr:
            if line.startswith(start):
                with contextlib.suppress(psutil.NoSuchProcess):
                    self.family += psutil.Process(self.process.pid).children(recursive=True)
                return line
            lines.append(line)
        raise AssertionError("".join(lines))

    def worker(self, rank):
        log = (self.output / f"logs/worker-{rank}.log").read_text()
        return psutil.Process(int(re.findall(r"process (\d+) on \S+ joined", log)[-1]))

    def assert_nothing_is_left(self):
        self.process.communicate(timeout=120)
        assert self.family
        wait_for(lambda: all(map(is_gone, self.family)), seconds=5)
        # A process is a zombie before its last thread has let go of its memory.
        wait_for(lambda: shared_memory() <= self._memory, seconds=5)
