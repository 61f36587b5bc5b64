"""What a program's output says, in terms that are the same for every program."""

from typing import Any

from msgspec import Struct

from ..messages import Outcome, Stop
from ..usage import Usage


class Wrote(Struct, frozen=True):
    """A piece of a message. One that is `whole` ends it, and may repeat the pieces before."""

    text: str
    whole: bool = False


class Thought(Struct, frozen=True):
    text: str


class ToolStarted(Struct, frozen=True):
    """One of the program's own tools. A repeat of an id is ignored."""

    id: str
    name: str
    arguments: Any
    harmless: bool = False  # it only reads


class CallingUs(Struct, frozen=True):
    """A call to one of the agent's tools is on its way to our MCP server."""

    id: str


class ToolEnded(Struct, frozen=True):
    id: str
    text: str
    outcome: Outcome


class Spent(Struct, frozen=True):
    """More usage, which counts if the run ends before its `Totals`."""

    usage: Usage


class Totals(Struct, frozen=True):
    """The usage of the whole session, resumes included. Tokens are taken from `run`, if given."""

    session: Usage
    run: Usage | None = None


class Named(Struct, frozen=True):
    session: str | None = None
    model: str | None = None


class Finished(Struct, frozen=True):
    stop: Stop = "end"


class Failed(Struct, frozen=True):
    """Ends the run at once. `detail` is searched for a retry delay."""

    message: str
    status: int | None = None
    code: str | None = None
    detail: Any = None


Report = (
    Wrote
    | Thought
    | ToolStarted
    | CallingUs
    | ToolEnded
    | Spent
    | Totals
    | Named
    | Finished
    | Failed
)


def text_of(content: Any) -> str:
    """The text of a tool's result, which is a string or a list of content blocks."""
    if isinstance(content, list):
        return "\n".join(block.get("text") or f"[{block.get('type')}]" for block in content)
    return str(content or "")
