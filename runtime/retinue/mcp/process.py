"""The SDK's stdio transport, made to leave no process behind."""

import os
import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any, TextIO

import anyio
from mcp import StdioServerParameters, stdio_client


@asynccontextmanager
async def stdio_transport(parameters: StdioServerParameters, log: TextIO) -> AsyncIterator[Any]:
    own: set[int] = set()
    try:
        # Cancelled while it starts a process, asyncio kills that one and orphans its children.
        with anyio.CancelScope(shield=True) as scope:
            async with stdio_client(parameters, log) as streams:
                own, scope.shield = set(_groups_writing_to(log)), False
                yield streams
    finally:
        # The SDK ends nothing after a server's own exit, nor when `asyncio.run` cuts it short.
        # Looking again, because an empty group's number may have gone to another.
        for group in own.intersection(_groups_writing_to(log)):
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)


def _groups_writing_to(log: TextIO) -> Iterator[int]:
    """The SDK keeps the pid to itself, but on Linux the server's stderr gives it away."""
    file = os.fstat(log.fileno())
    with suppress(OSError):
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError):
                if os.path.samestat(os.stat(f"/proc/{pid}/fd/2"), file):
                    yield os.getpgid(int(pid))
