"""The trees that a worker has in memory: loaded on first use, and unloaded when idle."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from retinue import Agent, Retinue, StoreError
from retinue.events import Event, TurnFinished, TurnStarted

from .equipment import Equipment
from .errors import not_a_root
from .keyring import correct_secrets, restore_options

logger = logging.getLogger("retinue")

_UNLOADS_AT_ONCE = 256
_FIRST_PAUSE = 0.1


class Tree:
    __slots__ = ("id", "lock", "quiet", "used", "users")

    def __init__(self, id: str) -> None:
        self.id = id
        self.lock = asyncio.Lock()  # first come, first served, which keeps calls in order
        self.users = 0  # calls in flight, and turns running anywhere in the tree
        self.used = time.monotonic()
        self.quiet = False  # moving to or from the store, which subscribers are not told

    @contextmanager
    def quietly(self, quiet: bool = True) -> Iterator[None]:
        self.quiet = quiet
        try:
            yield
        finally:
            self.quiet = False


class Residents:
    def __init__(self, team: Retinue, equipment: Equipment, patience: float) -> None:
        self.team = team
        self.equipment = equipment
        self._patience = patience
        self._trees: dict[str, Tree] = {}
        team.subscribe(self._count_turn, TurnStarted, TurnFinished)

    def lineage(self, event: Event) -> list[str]:
        """The ids of the event's agent and its ancestors, ending with the root."""
        ids, parent_id = [event.runtime_id], event.parent_id
        while parent_id is not None:
            ids.append(parent_id)
            parent = self.team.agents.get(parent_id)
            parent_id = parent.state.parent_id if parent else None
        return ids

    def is_quiet(self, root_id: str) -> bool:
        return (tree := self._trees.get(root_id)) is not None and tree.quiet

    def _count_turn(self, event: Event) -> None:
        if (tree := self._trees.get(self.lineage(event)[-1])) is not None:
            tree.users += 1 if isinstance(event, TurnStarted) else -1
            tree.used = time.monotonic()

    @contextmanager
    def using(self, root_id: str) -> Iterator[Tree]:
        if (tree := self._trees.get(root_id)) is None:
            tree = self._trees[root_id] = Tree(root_id)
        tree.users += 1
        try:
            yield tree
        finally:
            tree.users -= 1
            tree.used = time.monotonic()
            self._forget_if_gone(tree)

    def _forget_if_gone(self, tree: Tree) -> None:
        if not tree.users and self.root_of(tree) is None:
            del self._trees[tree.id]

    def root_of(self, tree: Tree) -> Agent | None:
        """None if it is not loaded, or if a caller gave a subagent's id as a root's."""
        agent = self.team.agents.get(tree.id)
        return agent if agent is not None and agent.state.parent_id is None else None

    async def load(self, tree: Tree, keyring: bytes, *, announce: bool, wait: bool = True) -> None:
        """Call it with the tree's lock held."""
        if self.root_of(tree) is not None:
            return
        if tree.id in self.team.agents:
            raise not_a_root(tree.id)
        given, states = restore_options(keyring)
        options = {**self.equipment.for_restore(), **given}
        with tree.quietly(not announce):
            root = await self._restore(tree.id, options, self._patience if wait else 0)
        with tree.quietly():
            correct_secrets(root, states)

    async def _restore(self, runtime_id: str, options: dict[str, object], patience: float) -> Agent:
        """A dead worker's hold lapses only once the database has noticed its death."""
        deadline, pause = time.monotonic() + patience, _FIRST_PAUSE
        while True:
            try:
                return await self.team.restore(runtime_id, **options)  # type: ignore[arg-type]
            except StoreError as error:
                if error.code != "store.busy" or time.monotonic() >= deadline:
                    raise
            if pause == _FIRST_PAUSE and (await self.team.export(runtime_id))["state"]["parent_id"]:
                raise not_a_root(runtime_id)
            await anyio.sleep(min(pause, deadline - time.monotonic()))
            pause = min(pause * 2, 2)

    async def unload(self, tree: Tree) -> None:
        """Call it with the tree's lock held."""
        if (root := self.root_of(tree)) is not None:
            with tree.quietly(), anyio.CancelScope(shield=True):
                try:
                    await root.close()
                except StoreError as error:
                    logger.warning("Unloading %r: %s", tree.id, error)

    async def unload_idle(self, idle_seconds: float) -> None:
        """Runs for the life of the worker."""
        while True:
            await anyio.sleep(min(idle_seconds / 2, 5))
            before = time.monotonic() - idle_seconds
            idle = [tree for tree in self._trees.values() if not tree.users and tree.used < before]
            for start in range(0, len(idle), _UNLOADS_AT_ONCE):
                async with anyio.create_task_group() as group:
                    for tree in idle[start : start + _UNLOADS_AT_ONCE]:
                        group.start_soon(self._unload_if_idle, tree, before)

    async def _unload_if_idle(self, tree: Tree, before: float) -> None:
        # With no user the lock is free, so nothing can come between this check and the closing.
        if not tree.users and tree.used < before and self._trees.get(tree.id) is tree:
            with self.using(tree.id):
                async with tree.lock:
                    await self.unload(tree)
