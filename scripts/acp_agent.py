"""An agent on the Agent Client Protocol's official library, for the tests of our client.

The first word of a prompt says what it does. With the argument `load`, it can load its sessions.
"""

import asyncio
import os
import sys
from pathlib import Path
from typing import Any, cast

import acp
from acp import schema

OPTIONS = [
    schema.PermissionOption(option_id="always", name="Always", kind="allow_always"),
    schema.PermissionOption(option_id="yes", name="Yes", kind="allow_once"),
    schema.PermissionOption(option_id="no", name="No", kind="reject_once"),
]


def note(line: str) -> None:
    with Path("calls").open("a") as calls:
        print(line, file=calls)


class Agent:
    def __init__(self) -> None:
        self.cancelled = asyncio.Event()

    def on_connect(self, client: acp.Client) -> None:
        self.client = client

    async def initialize(self, protocol_version: int, **_: Any) -> schema.InitializeResponse:
        can = schema.AgentCapabilities(load_session="load" in sys.argv)
        return schema.InitializeResponse(protocol_version=protocol_version, agent_capabilities=can)

    async def new_session(self, **_: Any) -> schema.NewSessionResponse:
        note("new")
        return schema.NewSessionResponse(session_id="only")

    async def load_session(self, session_id: str, **_: Any) -> None:
        note(f"load {session_id}")
        await self.say(session_id, "Said long ago.")

    async def cancel(self, **_: Any) -> None:
        note("cancel")
        self.cancelled.set()

    async def say(self, session_id: str, text: str) -> None:
        chunk = schema.AgentMessageChunk(content=schema.TextContentBlock(text=text))
        await self.client.session_update(session_id, chunk)

    async def prompt(self, session_id: str, prompt: list[Any], **_: Any) -> schema.PromptResponse:
        said = " | ".join(block.text for block in prompt)
        note("prompt")
        match prompt[0].text.split():
            case ["hang"]:
                await self.cancelled.wait()
                return schema.PromptResponse(stop_reason="cancelled")
            case ["die"]:
                print("out of tea", file=sys.stderr, flush=True)
                os._exit(3)
            case ["write", path]:
                call = schema.ToolCallUpdate(tool_call_id="1", title=f"Write {path}")
                answer = (await self.client.request_permission(session_id, call, OPTIONS)).outcome
                said = getattr(answer, "option_id", "cancelled")
                if said == "yes":
                    Path(path).write_text(os.environ.get("INK", ""))
        await self.say(session_id, "Got: ")
        await self.say(session_id, said)
        return schema.PromptResponse(stop_reason="end_turn")


asyncio.run(acp.run_agent(cast(acp.Agent, Agent())))
