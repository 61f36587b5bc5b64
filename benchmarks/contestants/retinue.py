"""Retinue, through its public API and with its default settings."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from benchmarks.contestants import MODEL, Setup
from benchmarks.script import DELTA, PROMPT, History, Tool
from retinue import Retinue

MODELS = {"anthropic": "claude-sonnet-4-5", "gemini": "gemini-2.5-flash"}


class Team:
    def __init__(self, team: Retinue, provider: str) -> None:
        self.team = team
        self.target = f"{provider}:{MODELS.get(provider, MODEL)}"

    def spawn(self, url: str, key: str, tools: Sequence[Tool], history: History) -> Any:
        return self.team.spawn(self.target, base_url=url, api_key=key, tools=tools, history=history)

    async def turn(self, agent: Any) -> int:
        deltas = 0
        async with agent.stream(PROMPT) as turn:
            async for text in turn.text():
                deltas += text == DELTA
        return deltas


@asynccontextmanager
async def enter(setup: Setup) -> AsyncIterator[Team]:
    async with Retinue(ssl_context=setup.ssl_context) as team:
        yield Team(team, setup.provider)
