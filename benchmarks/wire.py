"""One streamed answer in each of the four wire formats, as a list of server-sent events."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.script import DELTA

Json = dict[str, Any]
INPUT_TOKENS = 100


class Call(NamedTuple):
    id: str
    name: str
    arguments: Json

    @property
    def fragments(self) -> tuple[str, str]:
        text = json.dumps(self.arguments)
        return text[:10], text[10:]


class Answer(NamedTuple):
    opening: list[bytes]
    deltas: list[bytes]
    closing: list[bytes]


def data(payload: Json) -> bytes:
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n".encode()


def named(kind: str, /, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + data({"type": kind, **fields})


def chat_completions(deltas: int, call: Call | None, serial: int) -> Answer:
    envelope = {
        "id": f"chatcmpl-{serial:029}",
        "object": "chat.completion.chunk",
        "created": 1_750_000_000,
        "model": "gpt-4o-mini",
        "service_tier": "default",
        "system_fingerprint": "fp_0123456789",
    }

    def chunk(delta: Json, finish: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        return data({**envelope, "choices": [choice], "usage": None})

    closing = []
    if call:
        function = {"name": call.name, "arguments": ""}
        pieces: list[Json] = [{"id": call.id, "type": "function", "function": function}]
        pieces += [{"function": {"arguments": text}} for text in call.fragments]
        closing = [chunk({"tool_calls": [{"index": 0, **piece}]}) for piece in pieces]
    usage = {
        "prompt_tokens": INPUT_TOKENS,
        "completion_tokens": deltas,
        "total_tokens": INPUT_TOKENS + deltas,
    }
    closing += [
        chunk({}, "tool_calls" if call else "stop"),
        data({**envelope, "choices": [], "usage": usage}),
        b"data: [DONE]\n\n",
    ]
    opening = [chunk({"role": "assistant", "content": ""})]
    return Answer(opening, [chunk({"content": DELTA})] * deltas, closing)


def anthropic_messages(deltas: int, call: Call | None, serial: int) -> Answer:
    message: Json = {
        "id": f"msg_{serial:024}",
        "type": "message",
        "role": "assistant",
        "model": "claude-sonnet-4-5",
        "content": [],
        "stop_reason": None,
        "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": 1},
    }
    opening = [
        named("message_start", message=message),
        named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
    ]
    text = named("content_block_delta", index=0, delta={"type": "text_delta", "text": DELTA})
    closing = [named("content_block_stop", index=0)]
    if call:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        closing.append(named("content_block_start", index=1, content_block=block))
        for fragment in call.fragments:
            delta = {"type": "input_json_delta", "partial_json": fragment}
            closing.append(named("content_block_delta", index=1, delta=delta))
        closing.append(named("content_block_stop", index=1))
    stop = {"stop_reason": "tool_use" if call else "end_turn", "stop_sequence": None}
    closing.append(named("message_delta", delta=stop, usage={"output_tokens": deltas}))
    closing.append(named("message_stop"))
    return Answer(opening, [text] * deltas, closing)


def openai_responses(deltas: int, call: Call | None, serial: int) -> Answer:
    response: Json = {"id": f"resp_{serial:048}", "object": "response", "model": "gpt-4o-mini"}
    message: Json = {"type": "message", "id": f"msg_{serial:048}", "role": "assistant"}
    place = {"item_id": message["id"], "output_index": 0, "content_index": 0}
    part = {"type": "output_text", "text": DELTA * deltas, "annotations": []}
    opening = [
        named("response.created", response={**response, "status": "in_progress", "output": []}),
        named("response.output_item.added", output_index=0, item={**message, "content": []}),
        named("response.content_part.added", **place, part={**part, "text": ""}),
    ]
    output = [{**message, "status": "completed", "content": [part]}]
    closing = [
        named("response.output_text.done", **place, text=part["text"]),
        named("response.content_part.done", **place, part=part),
        named("response.output_item.done", output_index=0, item=output[0]),
    ]
    if call:
        item = {"type": "function_call", "id": f"fc_{serial:048}", "call_id": call.id}
        item |= {"name": call.name, "arguments": ""}
        at = {"item_id": item["id"], "output_index": 1}
        arguments = "".join(call.fragments)
        output.append({**item, "arguments": arguments, "status": "completed"})
        closing += [
            named("response.output_item.added", output_index=1, item=item),
            *(
                named("response.function_call_arguments.delta", **at, delta=f)
                for f in call.fragments
            ),
            named("response.function_call_arguments.done", **at, arguments=arguments),
            named("response.output_item.done", output_index=1, item=output[1]),
        ]
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": deltas}
    response |= {"status": "completed", "output": output, "usage": usage}
    closing.append(named("response.completed", response=response))
    text = named("response.output_text.delta", **place, delta=DELTA, logprobs=[])
    return Answer(opening, [text] * deltas, closing)


def gemini_content(deltas: int, call: Call | None, serial: int) -> Answer:
    def chunk(part: Json, **finish: str) -> bytes:
        return data(
            {
                "candidates": [{"content": {"parts": [part], "role": "model"}, **finish}],
                "usageMetadata": {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": deltas},
                "modelVersion": "gemini-2.5-flash",
                "responseId": f"{serial:022}",
            }
        )

    last: Json = {"text": ""}
    if call:
        last = {"functionCall": {"name": call.name, "args": call.arguments}}
    return Answer([], [chunk({"text": DELTA})] * deltas, [chunk(last, finishReason="STOP")])


ENDPOINTS: dict[str, Callable[[int, Call | None, int], Answer]] = {
    "/chat/completions": chat_completions,
    "/v1/messages": anthropic_messages,
    "/responses": openai_responses,
    ":streamGenerateContent": gemini_content,
}
