"""A real MCP server on loopback, over streamable HTTP: remote_mcp.py TOKEN LOG

It runs on version 1 of the `mcp` package, which needs a greeting, and on version 2, which doesn't.
It prints its URL, and logs each request's method and headers.
"""

from __future__ import annotations

import importlib
import json
import socket
import sys
from importlib.metadata import version
from typing import Any

import uvicorn

TOKEN, LOG = sys.argv[1:]

server: Any
if version("mcp").startswith("1."):
    server = importlib.import_module("mcp.server.fastmcp").FastMCP("tracker", log_level="ERROR")
else:
    server = importlib.import_module("mcp.server.mcpserver").MCPServer("tracker", log_level="ERROR")


def find_ticket(number: int) -> str:
    """Reads a ticket."""
    return f"ticket {number} was opened by {TOKEN}"


def close_ticket(number: int) -> str:
    """Closes a ticket."""
    return f"closed {number}"


types = importlib.import_module("mcp.types")
server.add_tool(find_ticket, annotations=types.ToolAnnotations.model_validate({"readOnlyHint": True}))
server.add_tool(close_ticket)
inner = server.streamable_http_app()


def log(request: dict[str, str]) -> None:
    with open(LOG, "a", encoding="utf-8") as requests:
        requests.write(json.dumps(request) + "\n")


async def app(scope: Any, receive: Any, send: Any) -> None:
    if scope["type"] == "http":
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        log({"method": scope["method"], **headers})
        if headers.get("authorization") != f"Bearer {TOKEN}" and headers.get("x-api-key") != TOKEN:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body", "body": b"who are you?"})
            return
    await inner(scope, receive, send)


listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
