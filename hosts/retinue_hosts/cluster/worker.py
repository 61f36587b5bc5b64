"""The Ray actor: one `Retinue`, with many agents."""

import asyncio
import os
import pickle
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Any

import anyio

from .equipment import open_team
from .operations import Operation
from .protocol import (
    UNLIMITED,
    Abandon,
    Command,
    Credit,
    Ended,
    Listen,
    Request,
    Unlisten,
    WorkerStatus,
    pack,
    pack_error,
    unpack,
)
from .relay import Relay
from .residents import Residents


class Worker:
    """Serves one session at a time. After any failure the driver starts another.

    So a batch is never sent twice, and never reaches a restarted worker that missed the one before.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._session = 0
        self._opened: asyncio.Future[Residents] | None = None
        self._relay: Relay | None = None
        self._operations: dict[int, Operation] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._stop: Request | None = None
        self._stopping = asyncio.Event()

    async def attach(self, session: int, settings: bytes) -> bytes | None:
        """Start a session, and the team if need be. Returns the error if that fails."""
        if self._opened is None:
            self._opened = asyncio.get_running_loop().create_future()
            self._start(self._host(settings, self._opened))
        try:
            self._residents = await asyncio.shield(self._opened)
        except Exception as error:
            self._opened = None
            return pack_error(error)
        if session > self._session:
            for operation in self._operations.values():
                operation.scope.cancel()  # its caller has been told that it failed
            if self._relay is not None:
                self._relay.close()
            self._session, self._relay = session, Relay(self._residents)
        return None

    async def post(self, session: int, batch: bytes) -> None:
        relay = self._relay_of(session)
        for command in pickle.loads(batch):
            self._obey(command, relay)

    async def fetch(self, session: int) -> bytes:
        return pickle.dumps(await self._relay_of(session).take())

    def _relay_of(self, session: int) -> Relay:
        if self._relay is None or session != self._session:
            raise ConnectionResetError("The session is over.")
        return self._relay

    def _obey(self, command: Command, relay: Relay) -> None:
        match command:
            case Request(call, "status"):
                relay.send(Ended(call, False, pack(self._status())))
            case Request(_, "stop"):
                self._stop = command
                self._stopping.set()
            case Request(call):
                self._operations[call] = Operation(command, self._residents, relay)
                self._start(self._perform(call))
            case Abandon(call) if call in self._operations:
                self._operations[call].scope.cancel()
            case Credit(call, events) if call in self._operations:
                self._operations[call].grant(events)
            case Listen():
                relay.listen(command)
            case Unlisten(subscription):
                relay.unlisten(subscription)

    def _status(self) -> WorkerStatus:
        import ray

        node_id = ray.get_runtime_context().get_node_id()
        return WorkerStatus(self._index, node_id, os.getpid(), len(self._residents.team.agents))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _perform(self, call: int) -> None:
        try:
            await self._operations[call].run()
        finally:
            del self._operations[call]

    async def _host(self, settings: bytes, opened: asyncio.Future[Residents]) -> None:
        """The one task that enters and leaves the team."""
        failure: Exception | None = None
        try:
            async with AsyncExitStack() as stack:
                store, setup, idle_seconds, patience = unpack(settings)
                opened.set_result(Residents(*await open_team(stack, store, setup), patience))
                async with anyio.create_task_group() as group:
                    if idle_seconds is not None:
                        group.start_soon(opened.result().unload_idle, idle_seconds)
                    await self._stopping.wait()
                    group.cancel_scope.cancel()
                for operation in self._operations.values():
                    operation.grant(UNLIMITED)
        except Exception as error:
            if not opened.done():
                return opened.set_exception(error)
            failure = error
        if others := self._tasks - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=2)  # their answers go ahead of the last one
        if self._relay is not None and self._stop is not None:
            outcome = pack(None) if failure is None else pack_error(failure)
            self._relay.send(Ended(self._stop.call, failure is not None, outcome))
