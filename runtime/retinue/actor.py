"""An agent's insides: its possessions, its place in the tree, and its end."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import anyio

from retinue_providers.usage import NO_USAGE, Usage

from .behaviour import Behaviour
from .commons import Commons
from .errors import StateError
from .events import AgentClosed, Event, StateChanged
from .history import History
from .limits import Limits, check_priced
from .state import RuntimeState, routes_of
from .store import records
from .store.journal import NO_JOURNAL, Journal
from .subscriptions import Channel, Subscription, deliver, in_order

if TYPE_CHECKING:
    from .agent import Agent
    from .stream import Feed
    from .subagents.delegation import Delegation
    from .tools.connections import Connection
    from .turn_queue import Ticket

Stamp = tuple[str, str | None, str, float]


class Actor:
    """Whatever an idle agent does not need stays None or empty, to keep it small."""

    __slots__ = (
        "agent", "behaviour", "cancellations", "channel", "children", "closing", "commons",
        "connections", "delegation", "descendants", "history", "journal", "last_call", "limits",
        "metadata", "name", "parent", "queue", "state", "system", "tree_cost", "tree_usage",
        "usage", "window",
    )  # fmt: skip

    agent: "Agent"

    def __init__(
        self,
        commons: Commons,
        parent: "Actor | None",
        state: RuntimeState,
        name: str,
        metadata: Mapping[str, Any],
        behaviour: Behaviour,
        limits: Limits,
    ) -> None:
        self.commons = commons
        self.parent = parent
        self.state = state  # the registry's, kept here so that it outlives `close`
        self.name = name
        self.metadata = metadata
        self.behaviour = behaviour
        self.limits = limits
        self.history = History()
        self.journal: Journal = NO_JOURNAL
        self.system: str | None = None
        self.window: tuple[str, int] | None = None  # a model, and the window that it showed
        self.usage = self.tree_usage = NO_USAGE
        self.tree_cost = 0.0  # unlike tree_usage.cost, never unknown
        self.children: dict[str, Actor] = {}
        self.descendants = 0
        self.queue: list[Ticket] = []
        self.last_call: Any = None  # the last turn's output type and route, for `proceed`
        self.channel: Channel | None = None
        self.connections: tuple[Connection, ...] = ()
        self.delegation: Delegation | None = None
        self.cancellations = 0
        self.closing: anyio.Event | None = None

    def lineage(self) -> Iterator["Actor"]:
        """This agent, then its ancestors."""
        actor: Actor | None = self
        while actor is not None:
            yield actor
            actor = actor.parent

    def require_open(self) -> None:
        if self.closing is not None:
            raise StateError("agent.closed", f"{self.name} is closed: spawn or restore an agent.")

    def record(self, record: records.Record) -> None:
        self.history.apply(record)
        self.journal.write(record)

    def adopt(self, state: RuntimeState) -> None:
        """Take the state that the registry is about to commit, or refuse it."""
        self.require_open()
        check_priced(self, routes_of(state))
        self.state = state
        if self.journal is not NO_JOURNAL:
            self.journal.write(records.StateSet(state.masked()))

    def count(self, spent: records.Spent) -> None:
        if not spent.by_descendant:
            self.usage += spent.usage
        self.tree_usage += spent.usage
        self.tree_cost += spent.usage.cost or 0

    def spend(self, usage: Usage) -> None:
        for member in self.lineage():
            member.count(spent := records.Spent(usage, member is not self))
            member.journal.write(spent)

    def stamp(self) -> Stamp:
        state = self.state
        return state.runtime_id, state.parent_id, state.session_id, time.time()

    def listeners(self) -> tuple[list["Feed"], Sequence[Subscription]]:
        """The streams and the subscribers that hear this agent."""
        feeds = []
        subscriptions = self.commons.channel.everyone
        member: Actor | None = self
        while member is not None:
            for running in member.queue[:1]:  # a slice, as another thread may be asking
                if running.feed is not None:
                    feeds.append(running.feed)
            if member.channel is not None:
                more = member.channel.everyone if member is self else member.channel.tree
                subscriptions = in_order(subscriptions + more) if subscriptions else more
            member = member.parent
        return feeds, subscriptions

    def emit(self, *events: Event) -> None:
        feeds, subscriptions = self.listeners()
        for feed in feeds:
            feed.extend(events)
        if subscriptions:
            for event in events:
                for subscription in subscriptions:
                    deliver(subscription, event)

    def on_state_changed(self, event: StateChanged) -> None:
        self.emit(event)

    def cancel(self) -> None:
        """End the running turn, here and in every descendant."""
        self.cancellations += 1
        if self.queue:
            self.queue[0].scope.cancel()
        self.cancel_children()

    def cancel_children(self) -> None:
        for child in list(self.children.values()):
            child.cancel()

    def begin_closing(self) -> anyio.Event:
        """Stop everything. The event is set once the last of it has gone."""
        if self.closing is None:
            self.closing = anyio.Event()
            for ticket in self.queue:
                ticket.scope.cancel()
            for connection in self.connections:
                connection.scope.cancel()
            for child in list(self.children.values()):
                child.begin_closing()
            self.finish_closing()
        return self.closing

    def finish_closing(self) -> None:
        """Called whenever a turn, a connection or a child ends, so that closing needs no task."""
        commons, id = self.commons, self.state.runtime_id
        if self.closing is None or self.queue or self.connections or self.children:
            return
        if commons.agents.get(id) is not self.agent:
            return
        del commons.agents[id]
        commons.registry.remove(id)  # which also ends this agent's subscription to its state
        commons.proxies.review(id)
        self.journal.release()
        if (parent := self.parent) is not None:
            del parent.children[id]
            for ancestor in parent.lineage():
                ancestor.descendants -= 1
            if parent.closing is None:  # otherwise it comes back when its parent is restored
                parent.journal.write(records.ChildLeft(id))
        self.emit(AgentClosed(*self.stamp()))
        self.channel = None
        self.closing.set()
        if parent is not None:
            parent.finish_closing()
