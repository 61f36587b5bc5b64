"""Calling users' functions, which may be sync or async."""

from collections.abc import Callable
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any

import anyio
import anyio.to_thread


def is_async(fn: object) -> bool:
    while isinstance(fn, partial):
        fn = fn.func
    return iscoroutinefunction(fn) or iscoroutinefunction(type(fn).__call__)


async def settled(value: Any) -> Any:
    return await value if isawaitable(value) else value


async def call_unblocking(fn: Callable[[], Any], limiter: anyio.CapacityLimiter) -> Any:
    """Await an async function, or run a sync one in a thread that cancellation abandons."""
    if is_async(fn):
        return await fn()
    # Boxed, because trio refuses a thread that returns a coroutine.
    [value] = await anyio.to_thread.run_sync(lambda: [fn()], abandon_on_cancel=True, limiter=limiter)
    return await settled(value)
