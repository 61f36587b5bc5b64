"""What a worker has that no store can hold."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from inspect import isawaitable
from typing import Any

from retinue import Retinue, RuntimeState, StateError, Subagent, tool


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What `setup` returns on each worker.

    Args:
        keys: Key sources, as for `Retinue`. The default is the worker's environment.
        tools: Functions and tool sources, which `spawn` picks by name.
        subagents: Definitions, which `spawn` picks by name.
        context: Context sources, for every root agent.
        approver: For every agent.
        deps: For every agent that is given none of its own.
        subscribers: Functions that hear every event on the worker, with no network between.
        team: Further arguments of `Retinue`, such as `retry` and `max_concurrency`.
    """

    keys: Iterable[Callable[[str, RuntimeState], Any]] | None = None
    tools: Sequence[Any] = ()
    subagents: Sequence[Subagent] = ()
    context: Sequence[Any] = ()
    approver: Callable[..., Any] | None = None
    deps: Any = field(default=None, repr=False)
    subscribers: Sequence[Callable[[Any], object]] = ()
    team: Mapping[str, Any] = field(default_factory=dict)


class Equipment:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        if not all(isinstance(item, Subagent) for item in setup.subagents):
            raise StateError("subagents.invalid", "Define each with Subagent(name, description).")
        tools = [item if hasattr(item, "connect") else tool(item) for item in setup.tools]
        self._named = {
            "tools": _by_name(tools, "tools"),
            "subagents": _by_name(setup.subagents, "subagents"),
        }

    def for_spawn(self, options: Mapping[str, Any], *, root: bool) -> dict[str, Any]:
        """Spawn's options, with each name replaced by what it names."""
        picked = {what: self._pick(what, options.get(what) or ()) for what in self._named}
        return {**(self._shared() if root else {}), **options, **picked}

    def for_restore(self) -> dict[str, Any]:
        pools = {what: list(items.values()) for what, items in self._named.items()}
        return {**self._shared(), **pools, "as_stored": True}

    def _shared(self) -> dict[str, Any]:
        return {name: getattr(self.setup, name) for name in ("context", "approver", "deps")}

    def _pick(self, what: str, names: Sequence[str]) -> list[Any]:
        known = self._named[what]
        for name in names:
            if name not in known:
                raise StateError(
                    f"{what}.unknown",
                    f"{name!r} is not in Setup({what}=...): add it there, or choose from "
                    f"{sorted(known)}.",
                )
        return [known[name] for name in names]


def _by_name(items: Sequence[Any], what: str) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for item in items:
        if item.name in named:
            raise StateError(
                f"{what}.duplicate", f"Two {what} are named {item.name!r}: rename one."
            )
        named[item.name] = item
    return named


async def open_team(
    stack: AsyncExitStack, store: str, make_setup: Callable[[], Any]
) -> tuple[Retinue, Equipment]:
    setup = make_setup()
    if isinstance(setup, AbstractAsyncContextManager):
        setup = await stack.enter_async_context(setup)
    elif isawaitable(setup):
        setup = await setup
    if not isinstance(setup, Setup):
        raise StateError(
            "setup.invalid", f"setup must return a Setup(...), not {type(setup).__name__}."
        )
    equipment = Equipment(setup)
    team = await stack.enter_async_context(Retinue(store=store, keys=setup.keys, **setup.team))
    for subscriber in setup.subscribers:
        team.subscribe(subscriber)
    return team, equipment
