"""An MCP server for tests. It serves on stdio, or over HTTP on the socket whose descriptor it gets.

It appends its process id to the file that `MCP_PIDS` names.
"""

import os
import socket
import sys

import uvicorn
from mcp.server.fastmcp import FastMCP, Image

server = FastMCP("numbers", log_level="ERROR")


@server.tool()
def add(a: int) -> int:
    """Adds one."""
    return a + 1


@server.tool()
def draw() -> Image:
    return Image(data=b"", format="png")


@server.tool()
def crash() -> None:
    os._exit(1)


if __name__ == "__main__":
    with open(os.environ["MCP_PIDS"], "a") as pids:
        print(os.getpid(), file=pids)
    if sys.argv[1:]:
        config = uvicorn.Config(server.streamable_http_app(), log_level="error")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        server.run()
