"""A worker's outgoing side: it picks the events that someone wants, and batches every report."""

import asyncio
import threading
from collections.abc import Iterable
from contextlib import suppress

from retinue import Subscription
from retinue.events import AgentClosed, Event, EventsDropped

from .protocol import Heard, Listen, Report, Unlisten
from .residents import Residents

BACKLOG = 100_000  # reports not yet fetched, beyond which subscribers' events are dropped
_LONGEST_POLL = 10


class Relay:
    def __init__(self, residents: Residents) -> None:
        self._residents = residents
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._reports: list[Report] = []
        self._ready = asyncio.Event()
        self._listeners: dict[str | None, dict[int, Listen]] = {}
        self._subjects: dict[int, str | None] = {}
        self._dropped: dict[int, tuple[Event, int]] = {}
        self._tap: Subscription | None = None
        self._guard = threading.Lock()  # a sync tool's `update` emits on the tool's thread

    def send(self, report: Report) -> None:
        with self._guard:
            self._reports.append(report)
        if threading.get_ident() == self._thread:
            self._ready.set()
        else:
            self._loop.call_soon_threadsafe(self._ready.set)

    async def take(self) -> list[Report]:
        """Everything so far. Whatever happens while one batch travels makes the next."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_POLL):
                await self._ready.wait()
        self._ready.clear()
        with self._guard:
            reports, self._reports = self._reports, []
            dropped, self._dropped = self._dropped, {}
        for id, (last, count) in dropped.items():
            stamp = last.runtime_id, last.parent_id, last.session_id, last.time
            reports.append(Heard([id], EventsDropped(*stamp, count)))
        return reports

    def listen(self, listener: Listen) -> None:
        self._listeners.setdefault(listener.runtime_id, {})[listener.subscription] = listener
        self._subjects[listener.subscription] = listener.runtime_id
        self._tap = self._tap or self._residents.team.subscribe(self._hear)

    def unlisten(self, subscription: int) -> None:
        if subscription in self._subjects:
            subject = self._subjects.pop(subscription)
            del self._listeners[subject][subscription]
            if not self._listeners[subject]:
                del self._listeners[subject]
        if not self._subjects and self._tap is not None:
            self._tap()
            self._tap = None

    def close(self) -> None:
        for subscription in list(self._subjects):
            self.unlisten(subscription)
        self._ready.set()

    def _hear(self, event: Event) -> None:
        lineage = self._residents.lineage(event)
        if self._residents.is_quiet(lineage[-1]):
            return
        if ids := sorted(self._audience(event, lineage)):
            if len(self._reports) < BACKLOG:
                self.send(Heard(ids, event))
            else:
                with self._guard:
                    for id in ids:
                        self._dropped[id] = event, self._dropped.get(id, (event, 0))[1] + 1
        if isinstance(event, AgentClosed):
            for subscription in list(self._listeners.get(event.runtime_id, ())):
                self.unlisten(subscription)
                self.send(Unlisten(subscription))

    def _audience(self, event: Event, lineage: list[str]) -> Iterable[int]:
        for subject in (None, *lineage):
            if listeners := self._listeners.get(subject):
                direct = subject is None or subject == event.runtime_id
                for id, listener in list(listeners.items()):
                    if (direct or listener.tree) and isinstance(event, listener.types or Event):
                        yield id
