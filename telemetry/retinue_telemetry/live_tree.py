"""The console's tree, which rich redraws from a thread of its own."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from retinue import Usage, events

from .board import Card
from .terminal_text import one_line
from .wording import counted, describe, dollars

View = tuple[list[Card], Usage, int]  # the cards, the total, and how many cards have made way

_TITLES = ("agent", "model", "activity", "tokens", "cost", "subtree")
_WIDE = 100
_GAP = 2
_CELL_LENGTH = 200
_MOST_INDENTS = 6


class LiveTree:
    def __init__(self, file: TextIO, view: Callable[[], View]) -> None:
        self._view = view
        self._console = Console(
            file=file, force_terminal=True, markup=False, emoji=False, highlight=False
        )
        on_terminal = file.isatty()
        self._live = Live(
            console=self._console,
            get_renderable=self._draw,
            # Prints go above the tree, but output that is piped elsewhere must stay there.
            redirect_stdout=on_terminal and sys.stdout.isatty(),
            redirect_stderr=on_terminal and sys.stderr.isatty(),
        )

    def start(self) -> None:
        self._live.start(refresh=True)

    def stop(self) -> None:
        self._live.stop()

    def _draw(self) -> RenderableType:
        cards, total, forgotten = self._view()
        width, height = self._console.size
        shown = _most_telling(cards, max(height - 4, 2))
        rows = list(_branches(shown, self._console.options.ascii_only))
        subtrees = width >= _WIDE and any(card.tree_usage != card.usage for card in shown)
        widths = _widths(rows, width, [10, 9, 9] if subtrees else [10, 9])
        lines: list[RenderableType] = [_row(widths, (Text(title, "dim") for title in _TITLES))]
        for guide, under, card in rows:
            lines.append(_row(widths, _cells(guide, card)))
            if card.notice is not None:
                lines.append(_notice(under, card, card.notice))
        lines.append(_summary(cards, total, forgotten, len(shown)))
        return Group(*lines)


def _widths(rows: list[tuple[str, str, Card]], width: int, figures: list[int]) -> list[int]:
    """Figures keep their width, and the three columns of words share what is left."""
    room = max(width - sum(figures) - _GAP * (len(figures) + 2), 12)
    names = min(max([5, *(len(guide + card.name) for guide, _, card in rows)]), room * 35 // 100)
    models = min(max([5, *(len(card.model) for *_, card in rows)]), room * 45 // 100)
    return [names, models, room - names - models, *figures]


def _row(widths: list[int], cells: Iterator[Text]) -> Table:
    table = Table.grid(padding=(0, _GAP, 0, 0))
    for index, width in enumerate(widths):
        table.add_column(width=width, no_wrap=True, justify="left" if index < 3 else "right")
    table.add_row(*islice(cells, len(widths)))
    return table


def _cells(guide: str, card: Card) -> Iterator[Text]:
    activity = "" if card.activity == "unknown" else card.activity
    if activity.startswith("failed"):
        style = "red"
    elif activity.startswith(("retrying", "approval")):
        style = "yellow"
    else:
        style = "green" if card.busy else "dim"
    name = one_line(card.name, _CELL_LENGTH)
    yield Text.assemble((guide, "dim"), (name, "" if card.closed else "bold"))
    yield Text(one_line(card.model, _CELL_LENGTH), "cyan")
    yield Text(one_line(activity, _CELL_LENGTH), style)
    yield Text(f"{card.usage.total_tokens:,}")
    yield Text(dollars(card.usage).removeprefix("cost "))
    if card.tree_usage != card.usage:
        yield Text(dollars(card.tree_usage).removeprefix("cost "))


def _notice(guide: str, card: Card, event: events.Event) -> Text:
    counts = [counted(card.retries, "retry", "retries")] if card.retries else []
    counts += [counted(card.fallbacks, "fallback")] if card.fallbacks else []
    if isinstance(event, events.Retrying):
        words = f"last after {event.kind}"
    elif isinstance(event, events.FellBack):
        words = one_line(f"left {event.provider}:{event.model} ({event.reason})", _CELL_LENGTH)
    else:
        words = describe(event)
    text = "; ".join(filter(None, (", ".join(counts), words)))
    style = "magenta" if isinstance(event, events.StateChanged) else "yellow"
    return Text.assemble((guide, "dim"), (text, style), no_wrap=True, overflow="ellipsis")


def _summary(cards: list[Card], total: Usage, forgotten: int, shown: int) -> Text:
    count = len(cards) + forgotten
    parts = [
        counted(count, "agent") + (f" ({shown} shown)" if shown < count else ""),
        f"{sum(card.busy for card in cards):,} busy",
        counted(total.requests, "request"),
        counted(total.total_tokens, "token"),
        dollars(total),
    ]
    return Text(", ".join(parts), "bold", no_wrap=True, overflow="ellipsis")


def _most_telling(cards: list[Card], room: int) -> list[Card]:
    """Those that fit in `room` lines, busy ones first, each with its ancestors."""
    by_id = {card.id: card for card in cards}
    chosen: set[str] = set()
    for card in sorted(cards, key=lambda card: (not card.busy, card.closed)):
        lineage: dict[str, Card] = {}
        member: Card | None = card
        while member is not None and member.id not in chosen and member.id not in lineage:
            lineage[member.id] = member
            member = by_id.get(member.parent_id or "")
        for member in reversed(lineage.values()):
            room -= 1 + (member.notice is not None)
            if room >= 0:
                chosen.add(member.id)
        if room <= 0:
            break
    return [card for card in cards if card.id in chosen]


def _branches(cards: list[Card], ascii_only: bool) -> Iterator[tuple[str, str, Card]]:
    """In tree order: the guide before each card's name, the guide below it, and the card."""
    fork, end, stem = ("|- ", "`- ", "|  ") if ascii_only else ("├─ ", "└─ ", "│  ")
    ids = {card.id for card in cards}
    children: defaultdict[str | None, list[Card]] = defaultdict(list)
    for card in cards:
        children[card.parent_id if card.parent_id in ids else None].append(card)
    pending = [("", "", card) for card in reversed(children[None])]
    while pending:
        guide, indent, card = pending.pop()
        below = children[card.id]
        yield guide, indent + (stem if below else "   "), card
        indent = indent[-3 * _MOST_INDENTS :]
        for child in reversed(below):
            last = child is below[-1]
            pending.append(
                (indent + (end if last else fork), indent + ("   " if last else stem), child)
            )
