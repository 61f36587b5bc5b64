"""A request as ChatML turns, with tools in the form that SmolLM2 was trained on."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from ..frozen import thaw
from ..jsontext import mend
from ..media import Media
from ..messages import Message, Part, Text, ToolCall, ToolResult
from ..provider import Request, ToolSpec
from ..schemas import follow, schema_instructions, tool_schema

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
CALLS_START, CALLS_END = "<tool_call>", "</tool_call>"

_DEFAULT_SYSTEM = "You are a helpful AI assistant."
_TOOLS = """You have access to the following tools:
<tools>{tools}</tools>

To call a tool, answer in this format, with no other text:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>"""
# Without this, a small model repeats its call instead of reading the result.
_AFTER_RESULTS = "Use this to answer my question in plain words."


class Prompt(Struct, frozen=True):
    turns: list[tuple[str, str]]  # role and text
    opening: str = ""  # the start of the answer, written for the model


def render(request: Request) -> Prompt:
    system, opening = request.system or _DEFAULT_SYSTEM, ""
    if request.tools:
        system += "\n\n" + _TOOLS.format(tools=_json([_tool(tool) for tool in request.tools]))
    if request.output_schema is not None:
        system = schema_instructions(system, request.output_schema)
        opening = "" if request.tools else _opening(request.output_schema)
    turns = [("system", system), *map(_turn, request.messages)]
    return Prompt([(role, mend(text)) for role, text in turns if text], opening)


def _json(value: Any) -> str:
    return json.dumps(thaw(value), ensure_ascii=False)


def _tool(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description}
    return {"type": "function", "function": {**function, "parameters": tool_schema(tool.schema)}}


def _opening(schema: Mapping[str, Any]) -> str:
    """Left alone, a small model answers in prose or recites the schema."""
    required = follow(schema, schema).get("required")
    return f"{{{_json(required[0])}:" if required else ""


def _turn(message: Message) -> tuple[str, str]:
    if message.role == "assistant":
        calls = _json([_call(call) for call in message.calls])
        return "assistant", message.text + (CALLS_START + calls + CALLS_END) * bool(message.calls)
    text = _text(message.parts)
    return "user", f"{text}\n{_AFTER_RESULTS}" if message.role == "tool" else text


def _call(call: ToolCall) -> dict[str, Any]:
    arguments = call.arguments if call.unparsed is None else call.unparsed
    return {"name": call.name, "arguments": arguments}


def _text(parts: Sequence[Part]) -> str:
    pieces = []
    for part in parts:
        if isinstance(part, Text):
            pieces.append(part.text)
        elif isinstance(part, Media):
            kind = type(part).__name__
            pieces.append(f"[{kind} ({part.media_type}) left out: this model reads only text.]")
        elif isinstance(part, ToolResult):
            result = "Error: " * part.is_error + _text([Text(part.text), *part.media])
            pieces.append(f"<tool_response>\n{result}\n</tool_response>")
    return "\n\n".join(pieces)
