"""The team's tasks, and the way onto its event loop from other threads."""

import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context, copy_context
from threading import get_ident
from typing import Any

import anyio
import anyio.lowlevel

logger = logging.getLogger("retinue")

Work = Callable[[], Coroutine[Any, Any, None]]


class Tasks:
    def __init__(self) -> None:
        self._group = anyio.create_task_group()
        self._thread = get_ident()
        # anyio's own way in blocks the calling thread, which deadlocks if the loop waits for it.
        loop: Any = anyio.lowlevel.current_token().native_token
        self._schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        self._running = 0
        self._idle: anyio.Event | None = None
        self._open = False

    async def open(self) -> None:
        await self._group.__aenter__()
        # A cancelled application still gets an orderly end, from `aclose`.
        self._group.cancel_scope.shield = True
        self._open = True

    @property
    def on_loop(self) -> bool:
        return get_ident() == self._thread

    def call(self, fn: Callable[..., object], *args: Any) -> None:
        """Run `fn` on the event loop: now if this is its thread, and otherwise soon."""
        if get_ident() == self._thread:
            fn(*args)
        else:
            with suppress(RuntimeError):  # the loop has ended, and the team with it
                self._schedule(fn, *args)

    def launch(self, work: Work, context: Context | None = None) -> None:
        """Start a task that ends with the team at the latest. Safe from any thread."""
        self.call(self._start, work, context or copy_context())

    def _start(self, work: Work, context: Context) -> None:
        if self._open:
            self._running += 1
            self._group.create_task(self._guarded(work), context=context)

    async def _guarded(self, work: Work) -> None:
        try:
            await work()
        except Exception:
            logger.exception("A background task failed.")
        except anyio.get_cancelled_exc_class():
            # A stray CancelledError from a user's code would take the whole team down.
            if self._group.cancel_scope.cancel_called:
                raise
        finally:
            self._running -= 1
            if self._idle is not None and not self._running:
                self._idle.set()

    async def settle(self, grace: float) -> None:
        """Give the remaining tasks some time to finish by themselves."""
        if self._running:
            self._idle = anyio.Event()
            with anyio.move_on_after(grace):
                await self._idle.wait()

    async def aclose(self) -> None:
        self._open = False
        self._group.cancel_scope.cancel()
        # The application's own error is not passed in, so it never becomes an exception group.
        await self._group.__aexit__(None, None, None)
