"""Lists and calls the tools of MCP servers. Each of a pool's processes has its own connections."""

import asyncio
import json
import os
import sys
from typing import Any

from rollmesh.errors import InputError
from rollmesh.user_code.libraries import require_library

# Each server's session, and the task that keeps it open.
_sessions: dict[tuple[str, ...], tuple[asyncio.Future[Any], asyncio.Task[None]]] = {}


async def use_server(server: list[str], name: str | None, arguments: dict[str, Any]) -> Any:
    """Calls the tool `name`, or without a name returns the schemas of all tools as JSON."""
    require_library("mcp")
    session = await _connect(tuple(server))
    if name is None:
        return json.dumps(await _list_tools(session))
    result = _to_wire(await session.call_tool(name, arguments))
    parts = (part.get("text", f"[{part['type']}]") for part in result["content"])
    text = "\n".join(parts) or json.dumps(result.get("structuredContent") or "").strip('"')
    if result.get("isError"):
        raise RuntimeError(text)
    return text


async def _list_tools(session: Any) -> list[dict[str, Any]]:
    from mcp.types import PaginatedRequestParams

    schemas, page = [], None
    while True:
        listed = _to_wire(await session.list_tools(params=page))
        schemas += [
            describe_tool(tool["name"], tool.get("description"), tool["inputSchema"])
            for tool in listed["tools"]
        ]
        if not listed.get("nextCursor"):
            return schemas
        page = PaginatedRequestParams(cursor=listed["nextCursor"])


def describe_tool(name: str, description: str | None, schema: dict[str, Any]) -> dict[str, Any]:
    function = {"name": name, "description": description or "", "parameters": schema}
    return {"type": "function", "function": function}


def _to_wire(message: Any) -> dict[str, Any]:
    """The package's attribute names differ between its versions, but the protocol's do not."""
    return dict(message.model_dump(mode="json", by_alias=True, exclude_none=True))


async def _connect(server: tuple[str, ...]) -> Any:
    if server not in _sessions or _sessions[server][1].done():
        opened = asyncio.get_running_loop().create_future()
        _sessions[server] = opened, asyncio.create_task(_keep_open(server, opened))
    return await asyncio.shield(_sessions[server][0])


async def _keep_open(server: tuple[str, ...], opened: asyncio.Future[Any]) -> None:
    """A session must be entered and left by one task, which outlives the calls."""
    import mcp
    from mcp.client.streamable_http import streamable_http_client

    transport: Any
    if server[0].startswith(("http://", "https://")):
        transport = streamable_http_client(server[0])
    else:
        command, *options = [sys.executable, *server] if server[0].endswith(".py") else server
        program = mcp.StdioServerParameters(command=command, args=options, env=dict(os.environ))
        transport = mcp.stdio_client(program, sys.__stderr__)  # type: ignore[arg-type]
    try:
        async with transport as streams, mcp.ClientSession(*streams[:2]) as session:
            await session.initialize()
            opened.set_result(session)
            await asyncio.Future()
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        if not opened.done():
            remedy = "Give its URL, its .py file, or its command as a list of words."
            opened.set_exception(InputError(f"cannot be reached ({cause}). {remedy}"))
