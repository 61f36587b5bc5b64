"""One module per library. Each has `enter(setup)`, an async context that yields a `Contestant`."""

import ssl
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from benchmarks.script import History, Tool

MODEL = "gpt-4o-mini"


class Setup(NamedTuple):
    ssl_context: ssl.SSLContext | None
    aiohttp: bool
    """Whether a peer's shared client is the OpenAI SDK's aiohttp one."""
    provider: str
    """The wire format; only retinue is run on more than Chat Completions."""


class Contestant(Protocol):
    def spawn(self, url: str, key: str, tools: Sequence[Tool], history: History) -> Any:
        """Make what one tenant needs, sharing whatever the library lets tenants share."""

    async def turn(self, agent: Any) -> int:
        """Stream one turn, and return how many text deltas arrived, each alone and intact."""
