"""An MCP server, on its standard streams or on the port that it is given."""

import os
import sys
import time

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("adder")
sums = []


@server.tool()
def add(a: int, b: int) -> str:
    """Add two numbers."""
    sums.append(a + b)
    return f"{a + b} is sum {len(sums)}"


@server.tool()
def misbehave(how: str) -> str:
    """Go wrong."""
    if how == "die":
        os._exit(3)
    if how == "hang":
        time.sleep(600)
    raise ToolError("not today")


if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
