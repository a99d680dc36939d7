"""The process that loads and calls users' functions. It must not import torch or the engine."""

import asyncio
import contextlib
import os
import sys
from multiprocessing.connection import Connection

from rollmesh.errors import InputError
from rollmesh.system.streams import protect_output
from rollmesh.user_code.agent_host import serve_agent
from rollmesh.user_code.agent_protocol import RunningMarks
from rollmesh.user_code.episodes import host_episodes
from rollmesh.user_code.http_clients import bypass_proxies, defer_certificates
from rollmesh.user_code.invocations import call_function, run_to_end
from rollmesh.user_code.loading import list_users_files, load_function
from rollmesh.user_code.protocol import Failure, ProcessReady, ProcessSetup
from rollmesh.user_code.reaper import fork_under_reaper
from rollmesh.user_code.signatures import read_signature


def serve(connection: Connection) -> None:
    """Answers the setup with ProcessReady or a Failure, and then each Envelope until None comes."""
    setup: ProcessSetup = connection.recv()
    sys.path[:] = setup.path
    if setup.kind == "agent":
        bypass_proxies()
        defer_certificates()
    try:
        functions = {
            index: load_function(setup.kind, each) for index, each in setup.functions.items()
        }
        signatures = {
            index: read_signature(setup.kind, str(setup.functions[index]), function)
            for index, function in functions.items()
        }
    except InputError as error:
        connection.send(Failure(str(error)))
        return
    connection.send(ProcessReady(signatures, list_users_files()))
    if setup.kind == "agent":
        serve_agent(connection, functions[0], RunningMarks(setup.marks))
        return
    # All calls share one event loop, since async clients and semaphores are bound to a loop.
    with asyncio.Runner() as runner:
        if setup.kind == "environment":
            runner.run(host_episodes(connection, functions[0]))
            return
        while envelope := connection.recv():
            request = envelope.request
            calls = call_function(setup.kind, functions[request.function], request)
            connection.send((envelope.number, run_to_end(calls, runner)))


if __name__ == "__main__":
    parent, descriptor = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    fork_under_reaper(parent, descriptor)
    protect_output()
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(descriptor))
