"""The HTTP server on loopback through which episodes call the model, and its thread."""

import asyncio
import contextlib
import itertools
import re
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.types import Scope

from rollmesh.agents.episode_session import EpisodeSession, describe_dead_key
from rollmesh.config.functions import AgentConfig
from rollmesh.serving.app import make_base_app
from rollmesh.serving.event_loop import TimeSlicer
from rollmesh.serving.http import DEFAULT_BODY_BYTES, BodyReader, has_key
from rollmesh.serving.http_server import HttpServer, bind
from rollmesh.serving.metrics import ServerMetrics
from rollmesh.serving.text.routes import add_text_routes
from rollmesh.user_code.agent_pool import AgentPool
from rollmesh.user_code.agent_template import AgentTemplate

T = TypeVar("T")

# Anthropic's clients add a /v1 of their own to the address.
_PATH = re.compile(r"/episodes/(\d{1,18})(?:/v1)?(/v1/.*)")
_TICK_SECONDS = 0.1


class AgentEndpoint:
    """Its sessions and its pools belong to its event loop, which other threads reach by `run`."""

    def __init__(self, template: AgentTemplate, settings: AgentConfig, model: str) -> None:
        self.metrics = ServerMetrics()
        self._sessions: dict[int, EpisodeSession] = {}
        self._numbers = itertools.count(1)
        self._error: Exception | None = None
        app = make_base_app(
            [model], self._authorize, DEFAULT_BODY_BYTES, self.metrics, TimeSlicer()
        )
        add_text_routes(app, BodyReader(DEFAULT_BODY_BYTES), lambda each: each.scope["session"])
        self._server = HttpServer(app, bind("127.0.0.1", 0), drain_seconds=1, sets_up_logging=False)
        self._loop = asyncio.new_event_loop()
        self._template, self._settings = template, settings
        self._pools: list[AgentPool] = []
        self._thread = threading.Thread(target=self._serve, name="agents", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()

    def run(self, work: Awaitable[T]) -> T:
        """Awaits `work` on the event loop. Raises if the endpoint or a pool has failed."""

        async def wait() -> T:
            return await work

        future = asyncio.run_coroutine_threadsafe(wait(), self._loop)
        while True:
            with contextlib.suppress(TimeoutError):
                result = future.result(1)
                break
            if not self._thread.is_alive():
                raise self._error or RuntimeError("the agents' endpoint has stopped")
        if error := self._error:
            self._error = None
            raise error
        return result

    def admit(self, session: EpisodeSession) -> tuple[str, Callable[[], None]]:
        """Returns the session's address, and the function that ends the session."""
        self._sessions[number := next(self._numbers)] = session
        address = f"{self._server.address}/episodes/{number}/v1"
        return address, lambda: self._sessions.pop(number).end()

    def open_pool(self) -> AgentPool:
        """An evaluation needs a pool of its own, since paused episodes may fill the training's."""
        size, timeout = self._settings.processes, self._settings.timeout
        self._pools.append(AgentPool(self._template, size, timeout, self._schedule))
        return self._pools[-1]

    def close_pool(self, pool: AgentPool) -> None:
        self._pools.remove(pool)
        pool.close()

    def _authorize(self, scope: Scope) -> None:
        path = _PATH.fullmatch(scope["path"])
        session = self._sessions.get(int(path[1])) if path else None
        if not (path and session and has_key(scope, session.key)):
            raise describe_dead_key()
        scope["path"], scope["session"] = path[2], session

    def _schedule(self, action: Callable[[], None]) -> None:
        self._loop.call_soon_threadsafe(self._guard, action)

    def _guard(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._error = self._error or error

    def _serve(self) -> None:
        def tick() -> None:
            for pool in self._pools:
                self._guard(pool.end_overdue)
            self._loop.call_later(_TICK_SECONDS, tick)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            self._loop.call_soon(tick)
            self._guard(lambda: runner.run(self._server.serve([])))
            for pool in self._pools:
                pool.close()
