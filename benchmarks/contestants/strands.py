# mypy: disable-error-code="import-not-found"
"""Strands, with its printing handler off and the tools' schemas built once.

Its default window of 40 messages is off too, since every contestant must send the whole history.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import httpx2
from strands import Agent, tool
from strands.agent.conversation_manager import NullConversationManager
from strands.models.openai import OpenAIModel

from benchmarks.contestants import MODEL, Setup
from benchmarks.contestants.shared_client import keyed_client, shared_client
from benchmarks.script import DELTA, PROMPT, History, Tool


@cache
def shared_tools(tools: Sequence[Tool]) -> list[Any]:
    return [tool(function) for function in tools]


class Strands:
    def __init__(self, http: httpx2.AsyncClient) -> None:
        self.http = http

    def spawn(self, url: str, key: str, tools: Sequence[Tool], history: History) -> Any:
        return Agent(
            model=OpenAIModel(client=keyed_client(self.http, url, key), model_id=MODEL),
            tools=shared_tools(tools),
            messages=[{"role": m["role"], "content": [{"text": m["content"]}]} for m in history],
            callback_handler=None,
            conversation_manager=NullConversationManager(),
        )

    async def turn(self, agent: Any) -> int:
        deltas = 0
        async for event in agent.stream_async(PROMPT):
            deltas += event.get("data") == DELTA
        return deltas


@asynccontextmanager
async def enter(setup: Setup) -> AsyncIterator[Strands]:
    async with shared_client(setup) as http:
        yield Strands(http)
