"""Rebuilds a tree of agents from its journals. It happens whole or not at all."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict

from msgspec.structs import replace

from retinue_providers.route import Route
from retinue_providers.secrecy import Auth

from ..actor import Actor
from ..behaviour import ContextSource, InstructionsLike, ToolLike
from ..commons import Commons
from ..errors import StateError, StoreError
from ..spawning import announce, enlist
from ..state import RuntimeState, check_fallbacks, checked, route_of
from ..subagents.definition import Subagent
from ..tools.approval import Approver
from .equipping import Outfitter
from .journal import Journal
from .rekeying import rekey
from .replay import Replay


class RestoreOptions(TypedDict, total=False):
    api_key: str | None
    auth: Auth | None
    proxy_url: str | None
    routes: Sequence[str | Route] | None
    instructions: InstructionsLike | None
    tools: Iterable[ToolLike] | None
    subagents: Iterable[Subagent] | None
    context: Iterable[ContextSource] | None
    approver: Approver | None
    deps: Any
    as_stored: bool  # the root too takes only the tools and subagents that it had


class _Restoration:
    def __init__(self, commons: Commons, options: Mapping[str, Any]) -> None:
        self._commons = commons
        self._options = options
        self._routes = check_fallbacks(options.get("routes"))
        self.journals: list[Journal] = []
        self.replays: list[Replay] = []

    async def run(self, runtime_id: str) -> None:
        outfitter = Outfitter(self._options)
        await self._claim(runtime_id, None)
        root, *children = self.replays
        if (parent_id := root.actor.state.parent_id) is not None:
            raise StoreError(
                "store.subagent",
                f"{runtime_id!r} is a subagent: restore {parent_id!r}, which brings it back.",
            )
        outfitter.equip_root(root, children)
        bare = self._bare_key(root)
        masked = {replay.actor: _all_routes(replay.actor.state) for replay in self.replays}
        await self._rekey(root.actor, bare)
        for child in children:
            definition, parent = outfitter.equip_child(child), child.actor.parent
            assert parent is not None
            # A child gets its parent's key only if that is the key that it had.
            had = {route.auth for route in masked[child.actor]}
            routes = [
                real if was.auth in had else replace(real, auth=None)
                for was, real in zip(masked[parent], _all_routes(parent.state), strict=True)
            ]
            if definition is not None and isinstance(definition.model, Route):
                routes.insert(0, definition.model)
            await self._rekey(child.actor, routes)

    async def _claim(self, runtime_id: str, parent: Actor | None) -> Actor:
        journal, stored = await self._commons.store.claim(runtime_id)
        self.journals.append(journal)
        self.replays.append(replay := Replay(self._commons, parent, stored))
        actor = replay.actor
        actor.journal = journal
        tasks = actor.delegation.unfinished() if actor.delegation else ()
        pending = {task.started.runtime_id: task for task in tasks}
        for child_id in {**replay.children, **pending}:
            child = await self._claim(child_id, actor)
            if task := pending.get(child_id):
                task.child, task.dormant = child, True
        return actor

    async def _rekey(self, actor: Actor, own: list[Route]) -> None:
        proxies = [self._options.get("proxy_url")]
        routes = [*own, *self._routes]
        actor.state = checked(await rekey(actor.state, routes, proxies, self._commons.keys))

    def _bare_key(self, root: Replay) -> list[Route]:
        secrets = {key: self._options[key] for key in ("api_key", "auth") if self._options.get(key)}
        if not secrets:
            return []
        state = root.actor.state
        if root.moved:
            raise StoreError(
                "store.secret.ambiguous",
                f"{state.runtime_id!r} has changed provider or base_url, so a bare key could go "
                f"to the wrong place. It is now on {state.provider}: restore with "
                f'routes=[Route.of("{state.provider}", api_key=..., base_url=...)].',
            )
        route = Route.of(Route(state.provider, state.model, base_url=state.base_url), **secrets)
        root.actor.state = replace(state, auth=state.auth or route.masked().auth)
        return [route]


def _all_routes(state: RuntimeState) -> tuple[Route, ...]:
    return route_of(state), *state.fallbacks


async def restore(commons: Commons, runtime_id: str, options: Mapping[str, Any]) -> Actor:
    commons.require_loop()
    if unknown := sorted(options.keys() - RestoreOptions.__annotations__):
        raise StateError(
            "update.unsupported", f"restore takes no {', '.join(unknown)}: the stored state wins."
        )
    if not isinstance(runtime_id, str):
        raise StateError("runtimeId.missing", "Give restore an agent's id, as a string.")
    _require_absent(commons, runtime_id)
    restoration = _Restoration(commons, options)
    try:
        await restoration.run(runtime_id)
        commons.require_loop()
        for replay in restoration.replays:
            _require_absent(commons, replay.actor.state.runtime_id)
    except BaseException as error:
        for journal in restoration.journals:
            journal.release()
        if isinstance(error, Exception) and restoration.journals:
            with suppress(StoreError):  # so that another team can have it at once
                await restoration.journals[-1].flush()
        raise
    for replay in restoration.replays:
        enlist(replay.actor)
    for replay in restoration.replays:
        announce(replay.actor, replay.spawned.call_id)
    return restoration.replays[0].actor


def _require_absent(commons: Commons, runtime_id: str) -> None:
    if runtime_id in commons.registry:
        raise StateError(
            "runtimeId.duplicate", f"{runtime_id!r} is live: take it from team.agents."
        )
