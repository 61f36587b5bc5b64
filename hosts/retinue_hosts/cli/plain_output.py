"""The lead's answer as plain text on stdout, and activity on stderr."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from retinue import Reply, Retinue
from retinue.events import ApiError, ApiResponse, Event, TextDelta
from retinue_telemetry import Console, EventLog, neutralise

from .exits import Exit
from .settings import Settings

_ENDINGS = {
    "max_tokens": (Exit.LIMIT, "The answer was cut off at its length limit: raise max_tokens."),
    "refusal": (Exit.PROVIDER, "The model refused to answer."),
    "cancelled": (Exit.INTERRUPTED, "Cancelled."),
}


class AnswerPrinter:
    """Prints from a subscriber, to stay in order with the activity on a shared terminal."""

    def __init__(self, team: Retinue) -> None:
        self.failure: OSError | None = None
        self._team = team
        self._mid_line = False
        team.subscribe(self._hear, TextDelta, ApiResponse, ApiError)

    def _hear(self, event: Event) -> None:
        if event.parent_id is not None or self.failure is not None:
            return
        text = neutralise(event.text) if isinstance(event, TextDelta) else "\n" * self._mid_line
        if not text:
            return
        self._mid_line = not text.endswith("\n")
        try:
            sys.stdout.write(text)
            sys.stdout.flush()
        except OSError as error:
            self.failure = error
            self._team.agents[event.runtime_id].cancel()

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure


@contextmanager
def telemetry(team: Retinue, settings: Settings, activity: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if settings.log is not None:
            stack.enter_context(EventLog(team, settings.log))
        if activity:
            # Not live: a display that redraws itself would write over the answer, or a question.
            stack.enter_context(Console(team, file=sys.stderr, live=False))
        yield


def ending_of(reply: Reply[Any]) -> tuple[Exit, str]:
    """A script must be able to tell a whole answer from a part of one."""
    return _ENDINGS.get(reply.stop_reason, (Exit.OK, ""))
