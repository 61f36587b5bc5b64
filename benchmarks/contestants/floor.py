"""The floor: bare aiohttp and msgspec, with no retries, events, validation or accounting."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import aiohttp
import msgspec

from benchmarks.contestants import MODEL, Setup
from benchmarks.script import DELTA, PROMPT, History, Tool


class Function(msgspec.Struct):
    name: str = ""
    arguments: str = ""


class Call(msgspec.Struct):
    function: Function
    id: str = ""
    type: str = "function"


class Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[Call] | None = None


class Choice(msgspec.Struct):
    delta: Delta


class Chunk(msgspec.Struct):
    choices: list[Choice]


class Agent(msgspec.Struct):
    url: str
    key: str
    tools: Sequence[Tool]
    messages: list[Any]


decode = msgspec.json.Decoder(Chunk).decode


@cache
def request_fields(tools: Sequence[Tool]) -> dict[str, Any]:
    properties = {"query": {"type": "string"}, "limit": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    functions = [
        {"name": t.__name__, "description": t.__doc__, "parameters": schema} for t in tools
    ]
    fields = {"model": MODEL, "stream": True, "stream_options": {"include_usage": True}}
    if tools:
        fields["tools"] = [{"type": "function", "function": function} for function in functions]
    return fields


class Floor:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session = session

    def spawn(self, url: str, key: str, tools: Sequence[Tool], history: History) -> Agent:
        return Agent(f"{url}/chat/completions", key, tools, history)

    async def turn(self, agent: Agent) -> int:
        agent.messages.append({"role": "user", "content": PROMPT})
        deltas = 0
        while True:
            texts, calls = await self.request(agent)
            deltas += texts.count(DELTA)
            answer = {"role": "assistant", "content": "".join(texts)}
            agent.messages.append({**answer, "tool_calls": calls} if calls else answer)
            if not calls:
                return deltas
            for call in calls:
                tool: Any = next(t for t in agent.tools if t.__name__ == call.function.name)
                result = await tool(**msgspec.json.decode(call.function.arguments))
                agent.messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    async def request(self, agent: Agent) -> tuple[list[str], list[Call]]:
        body = msgspec.json.encode({**request_fields(agent.tools), "messages": agent.messages})
        headers = {"authorization": f"Bearer {agent.key}", "content-type": "application/json"}
        texts: list[str] = []
        calls: list[Call] = []
        rest = b""
        async with self.session.post(agent.url, data=body, headers=headers) as response:
            async for received in response.content.iter_any():
                *events, rest = (rest + received).split(b"\n\n")
                for event in events:
                    if event == b"data: [DONE]":
                        continue
                    for choice in decode(event[6:]).choices:
                        if choice.delta.content:
                            texts.append(choice.delta.content)
                        for call in choice.delta.tool_calls or ():
                            if call.id:
                                calls.append(call)
                            else:
                                calls[-1].function.arguments += call.function.arguments
        return texts, calls


@asynccontextmanager
async def enter(setup: Setup) -> AsyncIterator[Floor]:
    connector = aiohttp.TCPConnector(limit=0, ssl=setup.ssl_context or True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http:
        yield Floor(http)
