"""Lists and calls the tools of MCP servers. Each of a pool's processes has its own connections."""

import asyncio
import json
import os
import sys
from collections.abc import Coroutine
from typing import Any

from rollmesh.errors import InputError
from rollmesh.user_code.libraries import require_library


class _Connection:
    """A session with one server, which it starts unless the server has a URL."""

    def __init__(self, server: tuple[str, ...]) -> None:
        self.loop = asyncio.get_running_loop()
        self.session: Any = None
        self._opened = asyncio.Event()
        self._failure: object = "it has closed the connection"
        self._task = asyncio.create_task(self._keep_open(server))

    @property
    def has_ended(self) -> bool:
        return self._task.done() or bool(self._task.cancelling())

    async def open(self) -> None:
        if self.session:
            return
        try:
            await self._await_while_open(self._opened.wait())
        except ConnectionError as error:
            raise InputError(
                f"cannot be reached ({error}). Give the URL of a running server, a .py file that "
                "serves on stdio, or a command as a list of words."
            ) from None

    async def ask(self, request: Coroutine[Any, Any, Any]) -> dict[str, Any]:
        """Returns the answer as the protocol writes it, since the package's attribute names differ
        between its versions."""
        try:
            answer = await self._await_while_open(request)
        except Exception:
            # A session stays open after its server has died or has been restarted.
            try:
                await self._await_while_open(self.session.send_ping())
            except Exception:
                await self.close()
            raise
        return dict(answer.model_dump(mode="json", by_alias=True, exclude_none=True))

    async def close(self) -> None:
        if not self.has_ended:
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _await_while_open(self, work: Coroutine[Any, Any, Any]) -> Any:
        """A request whose transport breaks is never answered, and would wait for ever."""
        task = asyncio.create_task(work)
        try:
            await asyncio.wait([task, self._task], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise ConnectionError(self._failure)
            return task.result()
        finally:
            task.cancel()

    async def _keep_open(self, server: tuple[str, ...]) -> None:
        """A session must be entered and left by one task, which outlives the calls."""
        import mcp

        try:
            async with _make_transport(server) as ends, mcp.ClientSession(*ends[:2]) as session:
                await session.initialize()
                self.session = session
                self._opened.set()
                await asyncio.Future()
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            self._failure = str(cause).partition("\n")[0] or self._failure


_connections: dict[tuple[str, ...], _Connection] = {}


async def use_server(server: list[str], name: str | None, arguments: dict[str, Any]) -> str:
    """Calls the tool `name`, or without a name returns the schemas of all tools as JSON."""
    require_library("mcp")
    key = tuple(server)
    if key not in _connections or _connections[key].has_ended:
        _connections[key] = _Connection(key)
    connection = _connections[key]
    await connection.open()
    if name is None:
        return json.dumps(await _list_tools(connection))
    result = await connection.ask(connection.session.call_tool(name, arguments))
    text = read_content(result["content"], result.get("structuredContent"))
    if result.get("isError"):
        raise RuntimeError(" ".join(text.split()))  # the model is told an error's last line
    return text


def close_servers() -> None:
    """Ends this process's connections, and the servers that they have started. It must be called
    from another thread than that of their event loop."""
    while _connections:
        _, connection = _connections.popitem()
        asyncio.run_coroutine_threadsafe(connection.close(), connection.loop).result()


def describe_tool(name: str, description: str | None, schema: dict[str, Any]) -> dict[str, Any]:
    function = {"name": name, "description": description or "", "parameters": schema}
    return {"type": "function", "function": function}


def read_content(parts: list[dict[str, Any]], structured: object) -> str:
    """Returns the text of a tool's result. A part without text is shown as its type."""
    if not parts and structured:
        return json.dumps(structured, ensure_ascii=False)
    return "\n".join(part.get("resource", part).get("text", f"[{part['type']}]") for part in parts)


async def _list_tools(connection: _Connection) -> list[dict[str, Any]]:
    from mcp.types import PaginatedRequestParams

    schemas, page = [], None
    while True:
        listed = await connection.ask(connection.session.list_tools(params=page))
        schemas += [
            describe_tool(tool["name"], tool.get("description"), tool["inputSchema"])
            for tool in listed["tools"]
        ]
        if not listed.get("nextCursor"):
            return schemas
        page = PaginatedRequestParams(cursor=listed["nextCursor"])


def _make_transport(server: tuple[str, ...]) -> Any:
    import mcp
    from mcp.client.streamable_http import streamable_http_client

    if server[0].startswith(("http://", "https://")):
        return streamable_http_client(server[0])
    if server[0].endswith(".py"):
        if not os.path.isfile(server[0]):
            raise FileNotFoundError("there is no such file")
        server = (sys.executable, *server)
    program = mcp.StdioServerParameters(command=server[0], args=[*server[1:]], env={**os.environ})
    return mcp.stdio_client(program, sys.__stderr__)  # type: ignore[arg-type]
