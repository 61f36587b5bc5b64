"""One request, as a worker carries it out."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from zlib import crc32

import anyio

from retinue import Agent, Limits, RetinueError, RuntimeState, StateError, StoreError

from .errors import ClusterError, agent_closed
from .protocol import WINDOW, Address, Ended, Request, Snapshot, Streamed, pack, pack_error, unpack
from .relay import Relay
from .residents import Residents, Tree

_ON_THE_TEAM = ("stored", "export", "flush")
_AWAITED = ("ask", "proceed", "rewind", "clear", "compact", "embed", "models")


class Operation:
    """Nothing is awaited between loading a tree and joining an agent's queue, so order holds."""

    def __init__(self, request: Request, residents: Residents, relay: Relay) -> None:
        self.scope = anyio.CancelScope()
        self._request = request
        self._residents = residents
        self._team = residents.team
        self._relay = relay
        self._agent: Agent | None = None
        self._version = 0  # of the state that the caller has
        self._credit = WINDOW
        self._credited: asyncio.Event | None = None

    def grant(self, events: int) -> None:
        self._credit += events
        if self._credited is not None:
            self._credited.set()

    async def run(self) -> None:
        failed, outcome = False, pack(None)
        try:
            with self.scope:
                outcome = pack(await self._perform(*unpack(self._request.arguments)))
        except Exception as error:
            failed, outcome = True, pack_error(error)
        except (asyncio.CancelledError, SystemExit, BaseExceptionGroup) as error:
            # From the application's code, such as a key source. Its caller must not wait for ever.
            message = f"Code on the worker raised {type(error).__name__}: look in your functions."
            failed, outcome = True, pack(ClusterError("worker.failed", message))
        try:
            snapshot = self._snapshot()
        except StateError as error:
            failed, outcome, snapshot = True, pack_error(error), None
        self._relay.send(Ended(self._request.call, failed, outcome, snapshot))

    def _snapshot(self) -> bytes | None:
        if (agent := self._agent) is None:
            return None
        known = agent.state.version == self._version
        about = None if known else (agent.state, agent.name, agent.metadata)
        history = agent.history
        summary = history[0].text if history and history[0].note == "summary" else ""
        extent = len(history), crc32(summary.encode(errors="replace"))
        return pack(Snapshot(agent.usage, agent.tree_usage, agent.limits, *extent, about))

    async def _perform(self, address: Address | None, args: Any, options: Any) -> Any:
        name = self._request.operation
        if address is None:
            assert name in _ON_THE_TEAM
            return await getattr(self._team, name)(*args)
        with self._residents.using(address.root_id) as tree:
            if name == "spawn_root":
                return await self._spawn_root(tree, args[0], options)
            if name == "delete":
                async with tree.lock:
                    return await self._team.delete(tree.id)
            async with tree.lock:
                if name == "close" and address.runtime_id == tree.id:
                    return await self._close_root(tree, address.keyring)
                await self._residents.load(tree, address.keyring, announce=name == "open")
            if (agent := self._team.agents.get(address.runtime_id)) is None:
                raise agent_closed(address.runtime_id)
            self._agent, self._version = agent, address.version
            try:
                if name in _AWAITED:
                    return await getattr(agent, name)(*args, **options)
                return await getattr(self, f"_{name}")(agent, *args, **options)
            except StoreError as error:
                if error.code == "store.fenced":  # the next call starts from what is stored
                    async with tree.lock:
                        await self._residents.unload(tree)
                raise

    async def _close_root(self, tree: Tree, keyring: bytes) -> None:
        """Under the tree's lock, so that the next call loads it afresh."""
        with suppress(StoreError):  # it is loaded only so that subscribers hear it close
            await self._residents.load(tree, keyring, announce=False, wait=False)
        if (root := self._residents.root_of(tree)) is not None:
            self._agent = root
            with anyio.CancelScope(shield=True):
                await root.close()

    async def _close(self, child: Agent) -> None:
        parent = self._team.agents[str(child.state.parent_id)]
        await child.close()
        await parent.flush()  # its journal is the one that says who has left

    async def _spawn_root(self, tree: Tree, target: Any, options: Mapping[str, Any]) -> None:
        async with tree.lock:
            options = self._residents.equipment.for_spawn(options, root=True)
            if "runtime_id" in options:
                await self._require_unused(tree.id)
            agent = self._team.spawn(target, **{**options, "runtime_id": tree.id})
            await self._store_new(agent)

    async def _require_unused(self, runtime_id: str) -> None:
        """Asked first, so that subscribers to the agent that has this id hear nothing."""
        try:
            await self._team.export(runtime_id)
        except StoreError as error:
            if error.code == "store.unknown":
                return
            raise
        raise StoreError(
            "store.duplicate",
            f"{runtime_id!r} is already stored, and was left as it was: reach it with "
            "cluster.agent(id), delete it, or spawn with another runtime_id.",
        )

    async def _store_new(self, agent: Agent, parent: Agent | None = None) -> None:
        try:
            await agent.flush()
            if parent is not None:  # its journal is the one that says who has joined
                await parent.flush()
        except BaseException:
            with suppress(RetinueError), anyio.CancelScope(shield=True):
                await agent.close()
            raise
        self._agent, self._version = agent, 0

    async def _spawn(self, parent: Agent, target: Any, options: Mapping[str, Any]) -> None:
        self._agent = None
        options = self._residents.equipment.for_spawn(options, root=False)
        await self._store_new(parent.spawn(target, **options), parent)

    async def _open(self, agent: Agent) -> list[RuntimeState]:
        """Its descendants' states: the next load needs their secrets too."""
        family = list(agent.children)
        for member in family:
            family += member.children
        return [member.state for member in family]

    async def _history(self, agent: Agent) -> Any:
        return agent.history

    async def _children(self, agent: Agent) -> list[str]:
        return [child.id for child in agent.children]

    async def _cancel(self, agent: Agent) -> None:
        agent.cancel()

    async def _update(self, agent: Agent, target: Any, changes: Mapping[str, Any]) -> Any:
        state = agent.update(target, **changes)
        await agent.flush()
        return state

    async def _steer(self, agent: Agent, text: str) -> None:
        agent.steer(text)
        await agent.flush()

    async def _set_limits(self, agent: Agent, limits: Limits) -> None:
        agent.limits = limits
        await agent.flush()

    async def _stream(self, agent: Agent, prompt: Any, **options: Any) -> Any:
        call, turn = self._request.call, agent.stream(prompt, **options)
        try:
            async with turn:
                self._relay.send(Streamed(call, None))
                async for event in turn:
                    self._relay.send(Streamed(call, event))
                    self._credit -= 1
                    while self._credit <= 0:
                        self._credited = asyncio.Event()
                        await self._credited.wait()
        except asyncio.CancelledError:
            if not self.scope.cancel_called:
                raise
        return turn.reply  # a reader who left early can still see how far the turn came
