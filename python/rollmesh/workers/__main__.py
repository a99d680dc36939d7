"""The parent of a host's workers. It loads torch once and forks them, so they share its memory."""

import json
import os
import signal
import sys
import traceback
from collections.abc import Callable

from rollmesh import linux
from rollmesh.errors import InputError, WorkerError
from rollmesh.workers.processes import KILL_WORKERS, TICKETS
from rollmesh.workers.ticket import Ticket

Report = Callable[[str, str], None]


def main() -> None:
    linux.die_with_parent(int(sys.argv[1]))
    linux.name_process("rollmesh-parent")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the controller's to answer
    tickets = TICKETS.validate_json(sys.stdin.buffer.read())
    reports = os.dup(1)
    os.dup2(2, 1)

    def report(kind: str, text: str) -> None:
        os.write(reports, f"{json.dumps({'kind': kind, 'text': text[:2000]})}\n".encode())

    from rollmesh.workers.member import run_member

    _watch({_fork(run_member, ticket, report) for ticket in tickets}, report)


def _fork(run: Callable[[Ticket], None], ticket: Ticket, report: Report) -> int:
    parent = os.getpid()
    if child := os.fork():
        return child
    try:
        linux.die_with_parent(parent)
        linux.name_process("rollmesh-worker")
        run(ticket)
    except (InputError, WorkerError) as error:
        report("input" if isinstance(error, InputError) else "failure", str(error))
    except BaseException as error:
        report("failure", f"a worker failed with {error!r}")
        traceback.print_exc()
    finally:
        os._exit(0)  # a call may be stuck in a collective, and would never be joined


def _watch(children: set[int], report: Report) -> None:
    is_closing = False

    def pass_on(number: int, _: object) -> None:
        nonlocal is_closing
        is_closing |= number == KILL_WORKERS
        for child in children:
            os.kill(child, signal.SIGKILL if is_closing else number)

    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(KILL_WORKERS, pass_on)
    while children:
        # It stays unreaped until it is off the list, so that no other process can have its id.
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert ended
        children.remove(ended.si_pid)
        status = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
        if status and not is_closing:
            report("death", _describe_death(ended.si_pid, status))
    os._exit(0)  # unloading torch takes half a second


def _describe_death(process: int, status: int) -> str:
    if status > 0:
        return f"Process {process} exited with status {status}."
    hint = ", as processes are when memory runs out" if status == -signal.SIGKILL else ""
    return f"Process {process} was killed by {signal.Signals(-status).name}{hint}."


if __name__ == "__main__":
    main()
