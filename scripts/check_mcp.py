"""Has the official MCP client use the `mcp_server` example, whose path is the argument."""

import asyncio
import pathlib
import sys

from mcp import Client, StdioServerParameters


async def check(server: str, mode: str) -> None:
    async with Client(StdioServerParameters(command=server), mode=mode) as client:
        listed = await client.list_tools()
        assert {"bash", "edit", "read", "write"} <= {tool.name for tool in listed.tools}
        written = await client.call_tool("write", {"file_path": mode, "content": "tea"})
        assert not written.is_error and pathlib.Path(mode).read_text() == "tea"
        refused = await client.call_tool("write", {"file_path": "../outside", "content": ""})
        assert refused.is_error and "The sandbox refused" in str(refused.content)
        print(client.protocol_version)


if __name__ == "__main__":
    for handshake in ("legacy", "auto"):
        asyncio.run(check(sys.argv[1], handshake))
