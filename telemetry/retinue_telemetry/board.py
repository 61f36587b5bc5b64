"""What each agent is doing now, as the events tell it."""

from collections import OrderedDict
from dataclasses import dataclass, field

from retinue import Agent, RuntimeState, Usage, events


@dataclass(slots=True)
class Card:
    id: str
    parent_id: str | None
    name: str
    state: RuntimeState  # masked
    model: str  # as last used, which after a fallback is not the state's
    activity: str = "idle"
    usage: Usage = field(default_factory=Usage)
    tree_usage: Usage = field(default_factory=Usage)
    retries: int = 0
    fallbacks: int = 0
    busy: bool = False
    closed: bool = False
    calls: dict[str, str] = field(default_factory=dict)  # the running ones' names, by id
    notice: events.Event | None = None  # the last retry, fallback, state change or the like


class Board:
    """A card for each live agent and the last few closed ones. Its owner does the locking."""

    def __init__(self, closed: int) -> None:
        self.cards: dict[str, Card] = {}
        self.total = Usage()
        self.forgotten = 0
        self._closed: OrderedDict[str, None] = OrderedDict()
        self._most_closed = closed

    def catch_up(self, agent: Agent) -> None:
        """Fill in what can be known of an agent that was there first."""
        card = self.cards[agent.id]
        card.usage, card.tree_usage, card.activity = agent.usage, agent.tree_usage, "unknown"
        self.total += card.usage

    def apply(self, event: events.Event) -> str | None:
        """Returns the id of a closed agent whose card has made way, if any."""
        id = event.runtime_id
        if isinstance(event, events.AgentSpawned):
            state = event.snapshot
            self._closed.pop(id, None)
            self.cards[id] = Card(id, event.parent_id, event.name, state, _target(state))
        elif (card := self.cards.get(id)) is None or card.closed:
            pass  # another thread's update can be delivered after the agent has closed
        elif isinstance(event, events.AgentClosed):
            return self._retire(card)
        else:
            if isinstance(event, events.ApiResponse | events.ApiError):
                self._spend(card, event.usage)
            _note(card, event)
            _follow(card, event)
        return None

    def _spend(self, card: Card, usage: Usage) -> None:
        card.usage += usage
        self.total += usage
        member: Card | None = card
        while member is not None and not member.closed:
            member.tree_usage += usage
            member = self.cards.get(member.parent_id or "")

    def _retire(self, card: Card) -> str | None:
        card.closed, card.busy = True, False
        card.activity = card.activity if card.activity.startswith("failed") else "closed"
        self._closed[card.id] = None
        if len(self._closed) <= self._most_closed:
            return None
        oldest, _ = self._closed.popitem(last=False)
        del self.cards[oldest]
        self.forgotten += 1
        return oldest


def _target(state: RuntimeState) -> str:
    return f"{state.provider}:{state.model}"


def _note(card: Card, event: events.Event) -> None:
    match event:
        case events.StateChanged():
            card.state, card.model = event.snapshot, _target(event.snapshot)
        case events.Retrying():
            card.retries += 1
        case events.FellBack():
            card.fallbacks += 1
        case events.Compacted() | events.LoopDetected():
            pass
        case _:
            return
    card.notice = event


def _follow(card: Card, event: events.Event) -> None:
    busy = True
    match event:
        case events.TextDelta():
            activity = "writing"
        case events.ThinkingDelta():
            activity = "thinking"
        case events.TurnStarted():
            activity = "starting"
        case events.ApiRequest():
            card.model = f"{event.provider}:{event.model}"
            doing = {"summary": "summarising", "embedding": "embedding"}
            activity = doing.get(event.purpose, "waiting for the model")
        case events.ApiResponse(turn_id=None) | events.ApiError(turn_id=None):
            busy = bool(card.calls)  # a tool may have asked for embeddings
            activity = _running(card) if busy else "idle"
        case events.Retrying():
            activity = f"retrying ({event.kind})"
        case events.ToolCalled():
            card.calls[event.call_id] = event.name
            activity = _running(card)
        case events.ApprovalRequested():
            activity = f"approval for {event.name}"
        case events.ToolReturned():
            card.calls.pop(event.call_id, None)
            activity = _running(card)
        case events.TurnFinished():
            card.calls.clear()
            busy, activity = False, f"failed ({event.error})" if event.error else "idle"
        case _:
            return
    card.busy, card.activity = busy, activity


def _running(card: Card) -> str:
    names = ", ".join(dict.fromkeys(card.calls.values()))
    if len(card.calls) > 1:
        return f"running {len(card.calls)} calls: {names}"
    return f"running {names}" if names else "working"
