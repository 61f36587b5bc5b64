"""The handle by which an application uses an agent on a worker."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, overload

from retinue import Limits, Message, Reply, Route, RuntimeState, StateError, Usage
from retinue.events import Event

from .errors import agent_closed, is_lost
from .family import Family
from .link import Call
from .options import check_id, check_spawn, new_id
from .protocol import Snapshot
from .recovery import Asked, Turns, finished_reply, mark_of
from .repeating import confirm_subscription, repeating
from .stream import RemoteStream, stop_reading
from .subscriptions import RemoteSubscription

T = TypeVar("T")
Target = str | Route | None


class RemoteAgent:
    """As `retinue.Agent`, awaited wherever it crosses the network.

    `state`, `usage`, `tree_usage` and `limits` are as the last call left them.
    """

    def __init__(self, family: Family, made_by: Call) -> None:
        assert made_by.snapshot is not None and made_by.snapshot.about is not None
        self._family = family
        self._snapshot: Snapshot = made_by.snapshot
        self._state, self._name, self._metadata = made_by.snapshot.about
        self._turns = Turns()
        self._turns.mark = mark_of(made_by)
        family.members[self.id] = self
        family.learn(self._state)

    def __repr__(self) -> str:
        return f"<RemoteAgent {self.name!r} on worker {self.worker}>"

    @property
    def id(self) -> str:
        return self._state.runtime_id

    @property
    def name(self) -> str:
        return self._name

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._metadata

    @property
    def worker(self) -> int:
        """The index of the worker that hosts its tree."""
        return self._family.link.index

    @property
    def state(self) -> RuntimeState:
        return self._state

    @property
    def usage(self) -> Usage:
        return self._snapshot.usage

    @property
    def tree_usage(self) -> Usage:
        return self._snapshot.tree_usage

    @property
    def limits(self) -> Limits:
        return self._snapshot.limits

    def _require_open(self) -> None:
        if self._family.is_closed(self.id):
            raise agent_closed(self.name)

    def _call(self, operation: str, /, *args: object, **options: object) -> Call:
        if operation != "close":
            self._require_open()
        call = self._family.call(operation, self.id, self._state.version, *args, **options)
        call.on_end.append(self._absorb)
        return call

    def _absorb(self, call: Call) -> None:
        if call.snapshot is not None:
            self._snapshot = call.snapshot
            if call.snapshot.about is not None:
                self._state = call.snapshot.about[0]
                self._family.keyring.confirm(self._state)

    async def _repeatable(self, operation: str, *args: object) -> Any:
        return (await repeating(partial(self._call, operation, *args))).value

    def _queue(self, operation: str, asked: Asked | None, *args: object) -> Call:
        options = {"output": asked.output, "route": asked.route} if asked else {}
        stop_reading()
        self._turns.watch(call := self._call(operation, *args, **options), asked)
        return call

    @overload
    async def ask(self, prompt: Any, *, output: type[T], route: Target = None) -> Reply[T]: ...
    @overload
    async def ask(self, prompt: Any, *, output: Any = None, route: Target = None) -> Reply[Any]: ...
    async def ask(self, prompt: Any, *, output: Any = None, route: Target = None) -> Reply[Any]:
        """Run one turn. Cancelling the caller cancels it."""
        reply: Reply[Any] = await self._queue("ask", Asked(prompt, output, route), prompt).result()
        return reply

    async def proceed(self, *, output: Any = None, route: Target = None) -> Reply[Any]:
        """Finish a turn that failed, wherever in it the worker died."""
        if isinstance(asked := await self._unfinished(output, route), Reply):
            return asked
        args = ("proceed", asked) if asked.prompt is None else ("ask", asked, asked.prompt)
        reply: Reply[Any] = await self._queue(*args).result()
        return reply

    async def _unfinished(self, output: Any, route: Target) -> Asked | Reply[Any]:
        if (last := self._turns.last) is not None:
            output, route = last.output if output is None else output, route or last.route
        if (lost := self._turns.lost) is not None:
            call = await repeating(partial(self._call, "history"))
            if self._turns.lost is lost:  # and not taken up by another task meanwhile
                self._turns.lost, self._turns.mark = None, mark_of(call)
                if lost.before == mark_of(call):  # nothing of it was stored, so nothing was done
                    return Asked(lost.prompt, output, route)
                if output is None and (reply := finished_reply(lost, call.value)):
                    return reply
        return Asked(last.prompt if last and last.refused else None, output, route)

    @overload
    def stream(
        self, prompt: Any = None, *, output: type[T], route: Target = None
    ) -> RemoteStream[T]: ...
    @overload
    def stream(
        self, prompt: Any = None, *, output: Any = None, route: Target = None
    ) -> RemoteStream[Any]: ...
    def stream(
        self, prompt: Any = None, *, output: Any = None, route: Target = None
    ) -> RemoteStream[Any]:
        """`ask`, seen as it happens; with no prompt, `proceed`. Use it with `async with`."""

        async def begin() -> Call | Reply[Any]:
            fresh = Asked(prompt, output, route)
            asked = await self._unfinished(output, route) if prompt is None else fresh
            return asked if isinstance(asked, Reply) else self._queue("stream", asked, asked.prompt)

        return RemoteStream(self.id, begin)

    async def update(self, target: Target = None, **changes: Any) -> RuntimeState:
        """Change the state atomically. Once this returns, the change is stored."""
        self._require_open()
        proposed = self._family.keyring.propose(self.id, target, changes)
        try:
            state: RuntimeState = await self._repeatable("update", target, changes)
        except StateError:
            self._family.keyring.withdraw(proposed)
            raise
        self._family.keyring.withdraw(proposed)  # the confirmed state has its secrets
        return state

    async def steer(self, text: str) -> None:
        """Add a user message at the next step. Once this returns, it is stored."""
        await self._call("steer", text).result()

    async def cancel(self) -> None:
        """End the running turn, and every descendant's. Queued turns still run."""
        if not self._family.is_closed(self.id):
            await self._repeatable("cancel")

    async def set_limits(self, limits: Limits) -> None:
        await self._repeatable("set_limits", limits)

    async def history(self) -> Sequence[Message]:
        history: Sequence[Message] = await self._repeatable("history")
        return history

    async def children(self) -> Sequence["RemoteAgent"]:
        family, children = self._family, []
        known = {id for id, parent_id in family.parents.items() if parent_id == self.id}
        ids = await self._repeatable("children")
        family.closed |= known - set(ids)  # tasks that have ended
        family.drop_closed()
        for id in ids:
            try:
                children.append(await handle_of(family, id))
            except StateError as error:
                if error.code != "agent.closed":  # a task may end at any moment
                    raise
        return tuple(children)

    async def rewind(self, turns: int = 1) -> None:
        await self._queue("rewind", None, turns).result()

    async def clear(self) -> None:
        await self._queue("clear", None).result()

    async def compact(self) -> None:
        await self._queue("compact", None).result()

    async def embed(self, texts: Sequence[str], *, model: str | None = None) -> list[list[float]]:
        stop_reading()
        vectors: list[list[float]] = await self._call("embed", texts, model=model).result()
        return vectors

    async def models(self) -> list[str]:
        stop_reading()
        models: list[str] = await self._repeatable("models")
        return models

    async def spawn(self, target: Target = None, **options: Any) -> "RemoteAgent":
        """A child, on this agent's worker. `tools` and `subagents` are names from `Setup`."""
        self._require_open()
        check_spawn(target, options, root=False)
        family, given_id = self._family, options.get("runtime_id")
        id = new_id() if given_id is None else check_id(given_id)
        call = family.call("spawn", self.id, 0, target, {**options, "runtime_id": id})
        if id != family.root_id and (id not in family.parents or id in family.closed):
            family.keyring.propose_child(self._state, id, target, options)
            call.on_end.append(partial(_forget_if_refused, family, id))
        await call.result()
        child = RemoteAgent(family, call)
        self._family.closed.discard(child.id)
        return child

    async def subscribe(
        self, fn: Callable[[Any], object], *types: type[Event], tree: bool = False
    ) -> RemoteSubscription:
        """Hear this agent's events, and with `tree` its descendants', from now on."""
        self._require_open()
        link = self._family.link
        id, unsubscribe = link.subscribers.add(fn, types, link.index, self.id, tree)
        (held := self._family.subscriptions)[id] = self.id

        def end() -> None:
            held.pop(id, None)
            unsubscribe()

        subscription = RemoteSubscription(end)
        await confirm_subscription(subscription, [link])
        return subscription

    async def close(self) -> None:
        """Stop this agent and its descendants. `cluster.agent` brings a root back."""
        family = self._family
        while (closing := family.closing.get(self.id)) is not None:
            await closing.wait()
        if family.is_closed(self.id):
            return
        family.closing[self.id] = asyncio.Event()
        try:
            await self._repeatable("close")
            family.closed.add(self.id)
        except StateError as error:
            if error.code not in ("agent.closed", "team.closed"):
                raise
            family.closed.add(self.id)
        finally:
            if self.id == family.root_id:  # a child that failed to close is still in its tree
                family.closed.add(self.id)
            family.closing.pop(self.id).set()
            family.drop_closed()


def _forget_if_refused(family: Family, child_id: str, spawning: Call) -> None:
    if spawning.snapshot is None and not is_lost(spawning.error):
        family.keyring.forget(child_id)


async def handle_of(family: Family, runtime_id: str) -> RemoteAgent:
    """The handle that the application holds, or else a new one."""
    if (agent := family.members.get(runtime_id)) is not None:
        return agent
    call = await repeating(partial(family.call, "open", runtime_id, 0))
    for state in call.value:
        if state.runtime_id not in family.parents:
            family.learn(state)
    return family.members.get(runtime_id) or RemoteAgent(family, call)
