"""The server's time-outs and its limit on connections."""

import asyncio
import socket
import time
import types
from unittest import mock

import uvicorn
from uvicorn.server import ServerState

from rollmesh.serving import connections
from rollmesh.serving.event_loop import TimeSlicer
from rollmesh.serving.http import RequestMiddleware
from rollmesh.serving.responses import respond


async def settle():
    """Gives the event loop many turns. One long sleep gives it few if the process is paused."""
    for _ in range(25):
        await asyncio.sleep(0.002)


class Front:
    """Runs the server's connection handling in this process, on a clock that the test advances."""

    def __init__(self, monkeypatch, most):
        self._ahead = 0
        clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + self._ahead)
        monkeypatch.setattr(connections, "time", clock)
        middleware = RequestMiddleware(self._answer, mock.Mock(), 1000, mock.Mock(), TimeSlicer())
        config = uvicorn.Config(middleware, lifespan="off", ws="none", log_config=None)
        self._connections = connections.Connections(config, ServerState(), most)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._acceptor = asyncio.create_task(self._connections.accept(self._listener))
        self.running = 0

    async def _answer(self, scope, receive, send):
        self.running += 1
        try:
            if scope["path"] == "/slow":
                await asyncio.Event().wait()
            await respond(bytes(2**26) if scope["path"] == "/large" else {})(scope, receive, send)
        finally:
            self.running -= 1

    async def send(self, path, headers="\r\n"):
        reader, self.writer = await asyncio.open_connection(*self._listener.getsockname())
        self.writer.write(f"GET {path} HTTP/1.1\r\nHost: x\r\n{headers}".encode())
        reader.writer = self.writer  # A writer closes its connection when it is collected.
        await settle()
        return reader

    async def advance(self, seconds):
        self._ahead += seconds
        self._connections.close_overdue()
        await settle()


def test_each_wait_for_a_client_has_its_time_out_and_a_slow_answer_has_none(monkeypatch):
    async def run():
        front = Front(monkeypatch, most=100)
        slow_body = await front.send("/", "Content-Length: 9\r\n\r\nabc")
        pipelined = await front.send("/", "\r\nGET /slow HTTP/1.1\r\nHost: x\r\n\r\n")
        second_headers = await front.send("/")
        for reader in (pipelined, second_headers):
            await reader.readuntil(b"{}")
        front.writer.write(b"GET / HT")
        await front.send("/large")
        await asyncio.sleep(1)
        await front.advance(30)
        assert (front.running, second_headers.at_eof()) == (2, False)
        await front.advance(60)
        assert (front.running, second_headers.at_eof(), slow_body.at_eof()) == (1, True, False)
        await front.advance(3600)
        assert (front.running, slow_body.at_eof(), pipelined.at_eof()) == (1, True, False)

    asyncio.run(run())


def test_requests_leave_connections_for_health_checks_and_are_never_evicted(monkeypatch):
    async def run():
        front = Front(monkeypatch, most=8)
        busy = [await front.send("/slow") for _ in range(7)]
        assert await (await front.send("/")).readline() == b"HTTP/1.1 429 Too Many Requests\r\n"
        await front.send("/health", "Content-Length: 9\r\n\r\n")
        assert await (await front.send("/health")).readline() == b"HTTP/1.1 200 OK\r\n"
        assert (front.running, any(reader.at_eof() for reader in busy)) == (7, False)

    asyncio.run(asyncio.wait_for(run(), 60))
