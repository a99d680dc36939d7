"""The process that loads an agent once, and from which the hosts of its episodes are forked."""

import contextlib
import itertools
import os
import socket
import sys
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import sendfds
from pathlib import Path
from typing import Any

import psutil

from rollmesh.errors import InputError
from rollmesh.errors.secrets import KnownSecrets
from rollmesh.user_code.agent_protocol import (
    AgentTraits,
    ForkRequest,
    HostRequest,
    RowsRequest,
    RunningMarks,
)
from rollmesh.user_code.child_process import (
    EXIT_SECONDS,
    IMPORT_SECONDS,
    end_process,
    start_process,
)
from rollmesh.user_code.protocol import (
    Failure,
    LibraryAgent,
    PickledFunction,
    ProcessReady,
    ProcessSetup,
    Signature,
)

_FORK_SECONDS = 60


class AgentTemplate:
    # `load` sets these three.
    signature: Signature
    source_files: list[Path]
    traits: AgentTraits

    def __init__(self, agent: str | PickledFunction | LibraryAgent, secrets: KnownSecrets) -> None:
        """Starts to load the agent, and does not wait for that."""
        self.name, self.secrets = f"agent {agent}", secrets
        self._descriptor = os.memfd_create("running-episodes")
        self.marks, self.host_numbers = RunningMarks(self._descriptor), itertools.count()
        self._setup = ProcessSetup("agent", {0: agent}, [*sys.path, os.getcwd()], self._descriptor)
        self._process, self._connection = self._start()
        self._can_fork = False

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(None)
        end_process(self._process, EXIT_SECONDS if hasattr(self, "traits") else 0)
        self._connection.close()
        os.close(self._descriptor)

    def load(self) -> None:
        ready: ProcessReady = self._receive()
        self.signature, self.source_files = ready.signatures[0], ready.source_files
        self.traits = self._receive()
        self._can_fork = self.traits.can_fork

    def list_rows(self, split: str) -> list[dict[str, Any]]:
        self._connection.send(RowsRequest(split))
        rows: list[dict[str, Any]] = self._receive(f"{self.name}, asked for its {split} rows, ")
        return rows

    def start_host(self, number: int) -> tuple[psutil.Process, Connection]:
        """Forks a host, or else starts one that loads the agent again."""
        self.marks.write(number, 0)
        if self._can_fork:
            ours, theirs = Pipe()
            try:
                with theirs:
                    return self._fork(number, theirs), ours
            except (EOFError, OSError, psutil.Error):
                ours.close()
                self._can_fork = False
        process, connection = self._start()
        connection.send(HostRequest(number))
        return process, connection

    def _start(self) -> tuple[psutil.Process, Connection]:
        process, connection = start_process([self._descriptor])
        connection.send(self._setup)
        return process, connection

    def _fork(self, number: int, theirs: Connection) -> psutil.Process:
        self._connection.send(ForkRequest(number))
        with socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as end:
            sendfds(end, [theirs.fileno()])
        if not self._connection.poll(_FORK_SECONDS):
            raise TimeoutError
        return psutil.Process(self._connection.recv())

    def _receive(self, subject: str = "") -> Any:
        try:
            if not self._connection.poll(IMPORT_SECONDS):
                raise InputError(f"loading {self.name} took over {IMPORT_SECONDS} s. Mend it.")
            message = self._connection.recv()
        except (EOFError, OSError):
            raise InputError(f"importing {self.name} ended its process. Mend the file.") from None
        if isinstance(message, Failure):
            raise InputError(self.secrets.hide(subject + message.text))
        return message
