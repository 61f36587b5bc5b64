"""Writes an answer as a chat completion, whole or in chunks."""

import os
import time
from typing import Any

import msgspec

from retinue import Usage
from retinue.messages import ToolCall

from .job import Answer
from .outlet import Outlet

Json = dict[str, Any]

_FINISH_REASONS = {"max_tokens": "length", "refusal": "content_filter"}


def _envelope(kind: str, provider: str, model: str) -> Json:
    return {
        "id": f"chatcmpl-{os.urandom(12).hex()}",
        "object": kind,
        "created": int(time.time()),
        "model": f"{provider}:{model}",
        "provider": provider,
    }


def _finish_reason(answer: Answer) -> str:
    return _FINISH_REASONS.get(answer.stop, "tool_calls" if answer.calls else "stop")


def _call(call: ToolCall) -> Json:
    arguments = call.unparsed or msgspec.json.encode(call.arguments).decode()
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def completion(answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.text, "refusal": None}
    if answer.calls:
        message |= {"content": answer.text or None, "tool_calls": list(map(_call, answer.calls))}
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(answer)}
    return _envelope("chat.completion", answer.provider, answer.model) | {
        "choices": [choice | {"logprobs": None}],
        "usage": _usage(answer.usage),
    }


class Chunks:
    """Sends nothing before the first text, so that an earlier failure gets its HTTP status."""

    def __init__(self, outlet: Outlet, include_usage: bool) -> None:
        self._outlet = outlet
        self._include_usage = include_usage
        self._envelope: Json = {}

    async def show(self, provider: str, model: str, text: str) -> None:
        if not self._envelope:
            self._envelope = _envelope("chat.completion.chunk", provider, model)
            await self._delta({"role": "assistant", "content": ""})
        if text:
            await self._delta({"content": text})

    async def finish(self, answer: Answer) -> None:
        if not self._envelope:
            await self.show(answer.provider, answer.model, answer.text)
        for index, call in enumerate(answer.calls):
            await self._delta({"tool_calls": [{"index": index, **_call(call)}]})
        await self._delta({}, _finish_reason(answer))
        if self._include_usage:
            usage = {"choices": [], "usage": _usage(answer.usage)}
            await self._outlet.event(self._envelope | usage)
        await self._outlet.end_events()

    async def _delta(self, delta: Json, finish_reason: str | None = None) -> None:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        await self._outlet.event(self._envelope | {"choices": [choice]})


def model_entry(target: str) -> Json:
    return {"id": target, "object": "model", "created": 0, "owned_by": target.partition(":")[0]}
