"""Chat Completions, as OpenAI and the compatible servers speak it."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ..catalog import ProviderSpec
from ..classify import classify
from ..draft import Block, Draft
from ..http_provider import HttpProvider
from ..jsontext import decode
from ..link import Link
from ..media import Document, Image
from ..messages import Message, Part, Stop, Text, Thinking, ToolCall, ToolResult
from ..provider import Provider, Request
from ..quirks import Quirks
from ..transport.pools import Pools
from .adapter import (
    Decoder,
    Json,
    Wire,
    arguments_text,
    as_text,
    bearer_headers,
    openai_format,
    openai_usage,
    result_text,
    sampling,
    thinking_level,
)

_STOPS: Mapping[str, Stop] = {
    "length": "max_tokens",
    "model_length": "max_tokens",
    "content_filter": "refusal",
}


def _body(request: Request, link: Link, quirks: Quirks) -> Json:
    body: Json = {
        "model": link.route.model,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body |= sampling(link, quirks)
    setting = link.params.get("thinking")
    if setting and quirks.thinking == "toggle":
        body["thinking"] = {"type": "disabled" if setting == "off" else "enabled"}
    elif setting and quirks.thinking == "unified":
        body["reasoning"] = {"effort": "none" if setting == "off" else setting}
    elif level := thinking_level(link, quirks):
        body["reasoning_effort"] = level
    if request.output_schema is not None:
        schema = openai_format(request.output_schema)
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if request.tools:
        body["tools"] = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.schema},
            }
            for t in request.tools
        ]
    system = [{"role": "system", "content": request.system}] if request.system.strip() else []
    body["messages"] = system + render(request.messages, quirks)
    return body


def render(messages: Sequence[Message], quirks: Quirks) -> list[Json]:
    rendered: list[Json] = []
    for message in messages:
        parts = message.parts
        if len(parts) == 1 and type(first := parts[0]) is Text:
            rendered.append({"role": message.role, "content": first.text})
        elif message.role == "assistant":
            rendered.append(_assistant(message, quirks))
        elif message.role == "user":
            rendered.append({"role": "user", "content": [_content(part) for part in parts]})
        else:
            rendered += [
                {"role": "tool", "tool_call_id": part.call_id, "content": result_text(part)}
                for part in parts
                if type(part) is ToolResult
            ]
    return rendered


def _content(part: Part) -> Json:
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.as_url()}}
    if isinstance(part, Document):
        file = {"filename": part.name or "document.pdf", "file_data": part.as_url()}
        return {"type": "file", "file": file}
    return {"type": "text", "text": part.text if isinstance(part, Text) else ""}


def _assistant(message: Message, quirks: Quirks) -> Json:
    text = ""
    rendered: Json = {"role": "assistant"}
    for part in message.parts:
        if type(part) is ToolCall:
            function = {"name": part.name, "arguments": arguments_text(part)}
            call = {"id": part.id, "type": "function", "function": function, **part.echo}
            rendered.setdefault("tool_calls", []).append(call)
        elif type(part) is Text:
            text += part.text
        elif type(part) is Thinking:
            # Reasoning goes back in the field that it came in.
            if details := part.echo.get("details"):
                rendered["reasoning_details"] = details
            elif field := part.echo.get("field"):
                rendered[field] = part.text
    rendered["content"] = text if text.strip() else None
    if thought := rendered.pop("thinking", None):
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": thought}]}
        rendered["content"] = [thinking, *([{"type": "text", "text": text}] if text else [])]
    if quirks.reasoning_with_calls and "tool_calls" in rendered:
        rendered.setdefault("reasoning_content", "")
    return rendered


class _Delta(msgspec.Struct, gc=False):
    content: str | list[Any] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[Json] | None = None


class _Choice(msgspec.Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    model: str | None = None
    usage: Any = None
    x_groq: Any = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class _Decoder(Decoder):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._thought: Block | None = None
        self._by_index: dict[int | None, Block] = {}
        self._by_id: dict[tuple[int | None, str], Block] = {}

    def feed(self, data: bytes) -> None:
        if data[0] != 123 and data.strip() == b"[DONE]":
            self.complete = self.closed = True
            return
        chunk, draft = decode(data, _CHUNK), self.draft
        draft.model = chunk.model or draft.model
        if usage := chunk.usage or (chunk.x_groq and chunk.x_groq.get("usage")):
            draft.usage = openai_usage(usage, "prompt_tokens", "completion_tokens")
        if chunk.error:
            raise classify(chunk.error)
        for choice in chunk.choices or ():
            if choice.index:
                continue
            if choice.delta is not None:
                self._read(choice.delta, whole=False)
            elif choice.message is not None:
                self._read(choice.message, whole=True)
                self.complete = True
            if choice.error or choice.finish_reason == "error":
                raise classify(choice.error or "The server ended the answer with an error")
            if choice.finish_reason:
                self.complete = True
                draft.stop = _STOPS.get(choice.finish_reason, draft.stop)

    feed_whole = feed

    def _read(self, delta: _Delta, whole: bool) -> None:
        if delta.reasoning_content:
            self._think(delta.reasoning_content, "reasoning_content")
        elif delta.reasoning and isinstance(delta.reasoning, str):
            self._think(delta.reasoning, "reasoning")
        if delta.reasoning_details:
            self._read_details(
                delta.reasoning_details, bool(delta.reasoning or delta.reasoning_content)
            )
        if type(content := delta.content) is str:
            if content:
                self.draft.text(content)
        elif content:
            self._read_parts(content)
        if delta.refusal:
            self.draft.text(delta.refusal)
            self.draft.stop = "refusal"
        if delta.tool_calls:
            for position, piece in enumerate(delta.tool_calls):
                self._read_call(piece | {"index": position} if whole else piece)

    def _think(self, text: str, field: str) -> Block:
        if self._thought is None:
            self._thought = self.draft.open("thinking")
            self._thought.echo["field"] = field
        self.draft.write(self._thought, text)
        return self._thought

    def _read_parts(self, parts: Any) -> None:
        for part in parts:
            if isinstance(part, str) or part.get("type") == "text":
                self.draft.text(part if isinstance(part, str) else part.get("text") or "")
            elif part.get("type") == "thinking":
                pieces = part.get("thinking") or ()
                texts = pieces if isinstance(pieces, str) else (p.get("text", "") for p in pieces)
                self._think("".join(texts), "thinking")

    def _read_details(self, details: list[Json], shown: bool) -> None:
        for detail in details:
            text = "" if shown else detail.get("text") or detail.get("summary") or ""
            kept = self._think(text, "reasoning").echo.setdefault("details", [])
            last = kept[-1] if kept else {}
            if "data" in detail or any(last.get(k) != detail.get(k) for k in ("type", "index")):
                kept.append(detail)
                continue
            for key, value in detail.items():
                if value:
                    joined = key in ("text", "summary")
                    last[key] = (last.get(key) or "") + value if joined else value

    def _read_call(self, piece: Json) -> None:
        function = piece.get("function") or {}
        index, id, name = piece.get("index"), str(piece.get("id") or ""), function.get("name") or ""
        arguments = as_text(function.get("arguments"))
        block = self._by_id.get((index, id)) or self._by_index.get(index)
        if block is None or self._starts_anew(block, id, name, arguments):
            block = self.draft.call("")
        self._by_index[index] = block
        if id:
            block.id = id
            self._by_id[index, id] = block
        block.name = block.name or name
        if arguments:
            block.chunks.append(arguments)
        if piece.get("extra_content"):
            block.echo["extra_content"] = piece["extra_content"]

    @staticmethod
    def _starts_anew(block: Block, id: str, name: str, arguments: str) -> bool:
        """Whether a piece begins another call, for servers whose indexes and ids cannot tell."""
        if (id and block.id and id != block.id) or (name and block.name and name != block.name):
            return True
        opens = arguments.startswith("{") or (not arguments and not id)
        if not (name and opens and block.chunks[-1].rstrip().endswith("}")):
            return False
        return ToolCall.from_json("", "", "".join(block.chunks)).unparsed is None


WIRE = Wire("chat", "openai", lambda link: "/chat/completions", bearer_headers, _body, _Decoder)


def provider(spec: ProviderSpec, pools: Pools) -> Provider:
    return HttpProvider(WIRE, pools)
