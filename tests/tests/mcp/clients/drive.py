"""Drives `sbx mcp` with the official Python client, and prints what it saw as JSON.

Usage: drive.py auto|legacy. The client holds each result against its tool's output schema.
"""

import asyncio
import json
import os
import sys

from mcp import Client, MCPError, StdioServerParameters
from mcp.types import ElicitResult

questions = []


async def answer(_context, form):
    questions.append(form.message)
    if "refused" in form.message:
        return ElicitResult(action="decline")
    return ElicitResult(action="accept", content={"decision": "allow"})


async def main(mode):
    server = StdioServerParameters(command="sbx", args=["mcp", "--approval", "ask"], env=dict(os.environ))
    async with Client(server, mode=mode, elicitation_callback=answer) as client:

        async def call(name, **arguments):
            result = await client.call_tool(name, arguments)
            return {"error": result.content[0].text} if result.is_error else result.structured_content

        seen = {"version": client.protocol_version, "questions": questions}
        seen["tools"] = [tool.name for tool in (await client.list_tools()).tools]
        seen["command"] = await call("run_command", command="echo hello")
        seen["allowed"] = await call("run_command", command="touch allowed")
        seen["refused"] = await call("run_command", command="touch refused")
        session = (await call("open_shell", shell="bash", args=["greet.sh"]))["session_id"]
        await call("shell_expect", session_id=session, pattern="Name: ")
        await call("shell_write", session_id=session, input="Ada\n")
        seen["prompt"] = await call("shell_expect", session_id=session, pattern=r"Hello, (\w+)!")
        seen["found"] = await call("search_files", pattern="Hello")
        image = (await client.call_tool("read_file", {"path": ".dot.png"})).content[1]
        seen["image"] = [image.mime_type, image.data]
        try:
            await call("no_such_tool")
        except MCPError as error:
            seen["unknown"] = error.code
    print(json.dumps(seen))


asyncio.run(main(sys.argv[1]))
