"""Runs an application under uvicorn, on a socket that is opened in advance."""

import asyncio
import contextlib
import socket

import fastapi
import uvicorn
from uvicorn.config import LOGGING_CONFIG

from rollmesh.errors import InputError
from rollmesh.serving.connections import KEEP_ALIVE_SECONDS, Connections, raise_file_limit


def bind(host: str, port: int) -> socket.socket:
    """Opens the listening socket. Call it before loading weights, so a busy port fails at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise InputError(
            f"cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class HttpServer(uvicorn.Server):
    """A uvicorn server with no socket of its own: `Connections` accepts connections for it."""

    def __init__(
        self,
        app: fastapi.FastAPI,
        listener: socket.socket,
        drain_seconds: int,
        *,
        sets_up_logging: bool = True,
    ) -> None:
        """Open requests get `drain_seconds` to finish when the server stops."""
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=LOGGING_CONFIG if sets_up_logging else None,
            log_level="warning" if sets_up_logging else None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds,
        )
        super().__init__(config)
        host, port = listener.getsockname()[:2]
        self.address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self._listener = listener
        self._connections = Connections(config, self.server_state, raise_file_limit())

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._acceptor = asyncio.create_task(self._connections.accept(self._listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._acceptor
        await super().shutdown([self._listener])

    async def on_tick(self, counter: int) -> bool:
        self._connections.close_overdue()
        # If accepting has failed, `shutdown` raises the error.
        return self._acceptor.done() or await super().on_tick(counter)
