"""A real MCP server: `python mcp_server.py LOG [PORT]`."""

import os
import sys
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import ToolAnnotations

server, log = MCPServer("notes"), Path(sys.argv[1])


@server.tool(name="notes.add", annotations=ToolAnnotations(read_only_hint=True))
def add(text: str, ctx: Context) -> str:
    """Add a note."""
    with log.open("a") as notes:
        print(text, ctx.request_context.meta["idempotency_key"], file=notes)
    if text == "die":
        os._exit(1)
    if text == "raise":
        raise RuntimeError("after the write")
    return "added"


@server.tool()
def process_id() -> int:
    return os.getpid()


if __name__ == "__main__":
    if sys.argv[2:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
    else:
        server.run()
