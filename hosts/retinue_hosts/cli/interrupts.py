"""Signals, turned into the orderly cancellation of whatever is under way."""

import asyncio
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

import anyio

_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


class Interrupts:
    """Ctrl-C cancels the innermost `scope()`. SIGTERM and SIGHUP cancel them all.

    A second signal that finds nothing left to cancel ends the process at once.
    """

    def __init__(self) -> None:
        self.exit_code = 0  # what a shell reports for the last signal
        self._scopes: list[anyio.CancelScope] = []
        self._previous: dict[int, Any] = {}
        self._pending = False

    def __enter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        for number in _SIGNALS:
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exc_info: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def scope(self) -> Iterator[anyio.CancelScope]:
        with anyio.CancelScope() as scope:
            self._scopes.append(scope)
            try:
                yield scope
            finally:
                self._scopes.pop()
                self._pending = self._pending and not self._scopes

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.exit_code = 128 + number
        if self._pending and number == signal.SIGINT:
            os._exit(self.exit_code)
        self._pending = True
        for scope in self._scopes[-1:] if number == signal.SIGINT else self._scopes:
            self._loop.call_soon_threadsafe(scope.cancel)
