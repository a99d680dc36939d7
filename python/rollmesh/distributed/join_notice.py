"""Tells the user what a process waits for while its job forms, so that this looks like no hang."""

import time

from rollmesh.distributed.credentials import JobCredentials
from rollmesh.errors import print_stderr

_QUIET_SECONDS = 10


class JoinNotice:
    """Prints nothing if the job forms quickly."""

    def __init__(self, credentials: JobCredentials, awaited: str) -> None:
        self._place = f"the job at {credentials.host}:{credentials.port}"
        self._awaited, self._timeout = awaited, credentials.cluster.join_timeout
        self._due = time.monotonic() + min(_QUIET_SECONDS, self._timeout / 2)
        self._is_shown = False

    def poll(self) -> None:
        if not self._is_shown and time.monotonic() > self._due:
            self._is_shown = True
            print_stderr(
                f"waiting for {self._awaited} {self._place}, for up to {self._timeout:g} s"
            )

    def finish(self) -> None:
        if self._is_shown:
            print_stderr(f"joined {self._place}")
