"""What `proceed` must do about a turn whose worker died, and with what output and route."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from retinue import LimitError, Message, Reply, StateError, Usage

from .errors import is_lost
from .link import Call

# Messages, their summary, and tokens written. A turn's progress changes it; an embedding does not.
Mark = tuple[int, int, int]


@dataclass
class Asked:
    prompt: Any  # None for `proceed`
    output: Any
    route: Any
    before: Mark | None = None  # None if it had to queue, so that where it began is unknown
    refused: bool = False  # by a limit, so that the prompt waits for `proceed` and is not stored


class Turns:
    """A handle's turns. Only the driver can remember these: the store has no types or keys."""

    __slots__ = ("_pending", "last", "lost", "mark")

    def __init__(self) -> None:
        self.mark: Mark | None = None
        self.last: Asked | None = None
        self.lost: Asked | None = None
        self._pending: dict[Call, Asked | None] = {}

    def watch(self, call: Call, asked: Asked | None) -> None:
        """`asked` is None for an edit of the history."""
        if asked is not None and not self._pending:
            asked.before = self.mark
        self._pending[call] = asked
        call.on_end.append(self._ended)

    def _ended(self, call: Call) -> None:
        if call not in self._pending:
            return
        asked = self._pending.pop(call)
        if is_lost(call.error):
            # Calls fail oldest first. The others were queued, or else ran after this one.
            if asked is not None and self._pending:
                asked.before = None
            self._pending.clear()
            self.mark, self.last = None, asked or self.last
            if asked is None or asked.prompt is not None or self.lost is None:
                self.lost = asked
        elif call.snapshot is not None and not isinstance(call.error, StateError):
            self.lost, self.last = None, asked and Asked(None, asked.output, asked.route)
            if asked and isinstance(call.error, LimitError) and asked.before == mark_of(call):
                self.last = Asked(asked.prompt, asked.output, asked.route, refused=True)
            self.mark = None if self._pending else mark_of(call)


def mark_of(call: Call) -> Mark:
    assert call.snapshot is not None
    return call.snapshot.messages, call.snapshot.summary, call.snapshot.usage.output_tokens


def finished_reply(lost: Asked, history: Sequence[Message]) -> Reply[Any] | None:
    """The lost turn's reply, if the worker had stored it and died before sending it."""
    last = history[-1] if history else None
    if last is None or last.role != "assistant" or last.stop not in ("end", "refusal", "marker"):
        return None
    if lost.prompt is not None:
        parts = lost.prompt if isinstance(lost.prompt, list | tuple) else [lost.prompt]
        text = "\n\n".join(part for part in parts if isinstance(part, str) and part.strip())
        prompts = (m.text for m in reversed(history) if m.role == "user" and m.note is None)
        if next(prompts, None) != text:
            return None
    stop = cast(Any, last.stop)
    return Reply(last.text, None, Usage(cost=0.0), last.provider or "", last.model or "", stop)
