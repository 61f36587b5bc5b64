"""A tree's secrets. The store has none, so the driver keeps them and sends them with each call."""

from collections.abc import Mapping
from typing import Any

from retinue import Agent, Route, RuntimeState, StateRegistry

from .protocol import pack, unpack

Secrets = tuple[dict[str, Any], list[RuntimeState]]


class Keyring:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = dict(given)  # options of `restore`
        # For each agent, its last known state and those of updates that may have been stored.
        self._states: dict[str, list[RuntimeState]] = {}
        self._packed: bytes | None = None

    def packed(self) -> bytes:
        if self._packed is None:
            states = [state for known in self._states.values() for state in known]
            self._packed = pack((self._given, states))
        return self._packed

    def confirm(self, state: RuntimeState) -> None:
        later = [s for s in self._states.get(state.runtime_id, ()) if s.version > state.version]
        self._states[state.runtime_id], self._packed = [state, *later], None
        for bare in ("api_key", "auth"):  # the state has it now, bound to its endpoint
            self._given.pop(bare, None)

    def propose(self, runtime_id: str, target: Any, changes: Mapping[str, Any]) -> RuntimeState:
        """Keep an update's secrets before it is sent: it may be stored and its answer lost."""
        known = self._states[runtime_id]
        registry = StateRegistry()
        registry.add(known[-1])
        state = registry.update(runtime_id, target, **changes)
        pack(state)
        known.append(state)
        self._packed = None
        return state

    def withdraw(self, state: RuntimeState) -> None:
        if known := self._states.get(state.runtime_id):
            known[1:], self._packed = [other for other in known[1:] if other is not state], None

    def forget(self, runtime_id: str) -> None:
        self._states.pop(runtime_id, None)
        self._packed = None


def restore_options(packed: bytes) -> tuple[dict[str, Any], list[RuntimeState]]:
    secrets: Secrets = unpack(packed)
    given, states = secrets
    routes: list[str | Route] = [route for state in states for route in _routes(state)]
    more = given.get("routes") or ()
    routes += [more] if isinstance(more, str | Route) else more
    return {**given, "routes": routes}, states


def correct_secrets(agent: Agent, known: RuntimeState) -> None:
    """`restore` matches secrets by their masks, and two keys or headers can share a mask."""
    state = agent.state
    if state.version == known.version and _routes(state.masked()) == _routes(known.masked()):
        agent.update(
            auth=known.auth,
            headers=known.headers,
            proxy_url=known.proxy_url,
            fallbacks=known.fallbacks,
        )


def _routes(state: RuntimeState) -> tuple[Route, ...]:
    own = Route(
        state.provider, state.model, state.auth, state.base_url, state.proxy_url, state.headers
    )
    return own, *state.fallbacks
