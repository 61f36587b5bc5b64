"""A request and its answer, in the terms that both endpoints share."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from retinue import Tool, Usage
from retinue.messages import ToolCall


class Job(Struct, frozen=True, kw_only=True):
    provider: str | None
    model: str | None
    messages: Sequence[Mapping[str, Any]]
    params: Mapping[str, Any] = {}
    schema: dict[str, Any] | None = None
    tools: Sequence[Tool] = ()
    must_call: bool = False
    single_call: bool = False


class Answer(Struct, frozen=True, kw_only=True):
    provider: str
    model: str
    text: str
    output: Any
    calls: Sequence[ToolCall]
    stop: str
    usage: Usage
