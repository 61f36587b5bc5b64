"""Each rule refuses a body that breaks it, starting from one that is accepted."""

import json

import httpx2
import pytest

from support.vendors import WIRES, VendorServer, sdk_type_errors, violations
from support.vendors.samples import PATHS, tool_round

GONE = object()
TEXT = {"type": "text", "text": "hi"}
MARKED = TEXT | {"cache_control": {"type": "ephemeral"}}
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": "3"}
ROUND = tool_round("anthropic")["messages"]
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "AAAA"}
# For each wire: its history, its tool list, the first tool, that tool's schema, the first text.
PLACES = {
    "anthropic": ("messages", "tools", "tools.0", "input_schema", "messages.0.content"),
    "openai": ("input", "tools", "tools.0", "parameters", "input.0.content"),
    "openai-chat": ("messages", "tools", "tools.0.function", "parameters", "messages.1.content"),
    "gemini": (
        "contents",
        "tools.0.functionDeclarations",
        "tools.0.functionDeclarations.0",
        "parametersJsonSchema",
        "contents.0.parts.0.text",
    ),
}


def edited(wire, edits):
    """The sample with each dotted place replaced, removed (GONE) or passed through a function."""
    body = tool_round(wire)
    for place, value in edits.items():
        *parents, last = [int(step) if step.isdigit() else step for step in place.split(".")]
        holder = body
        for step in parents:
            holder = holder[step]
        if value is GONE:
            del holder[last]
        else:
            holder[last] = value(holder[last]) if callable(value) else value
    return body


def shared_cases():
    for wire, (history, tools, tool, schema, text) in PLACES.items():
        yield wire, {history: lambda h: h[:-1]}, "has no result"
        yield wire, {history: lambda h: [*h[:-1], h[-3], h[-1]]}, "has no result"
        yield wire, {history: lambda h: [*h[:-2], h[-1]]}, "has no call"
        yield wire, {history: lambda h: [*h, h[-1]]}, "has no call"
        yield wire, {history: []}, "no messages"
        yield wire, {history: 7}, "malformed"
        yield wire, {text: ""}, "empty message"
        yield wire, {text: "\ud83d"}, "lone surrogate"
        yield wire, {f"{tool}.name": "a.b"}, "must match"
        yield wire, {f"{tool}.name": "a" * 65}, "must match"
        yield wire, {tools: lambda listed: listed * 2}, "must be unique"
        yield wire, {f"{tool}.{schema}.properties.terms.items": GONE}, "no items"


def after_reasoning(**changes):
    return {"input": lambda items: [items[0], REASONING | changes, *items[1:]]}


CASES = [
    *shared_cases(),
    ("anthropic", {"messages.1.content.0.id": "a:b"}, "must match"),
    ("anthropic", {"messages": ROUND + ROUND[1:]}, "unique in the conversation"),
    ("anthropic", {"messages.2.content": [TEXT, RESULT]}, "must come first"),
    ("anthropic", {"messages.1.content.0.input": "{}"}, "must be an object"),
    ("anthropic", {"messages.0.content": " \n"}, "whitespace"),
    ("anthropic", {"messages.2.content.0.content": [TEXT | {"text": ""}]}, "whitespace"),
    ("anthropic", {"system": [MARKED] * 2, "messages.0.content": [MARKED] * 3}, "at most 4"),
    ("anthropic", {"tools.0.input_schema.anyOf": []}, "schema's root"),
    ("anthropic", {"messages.1.content.0": {"type": "thinking", "thinking": ""}}, "no signature"),
    ("anthropic", {"messages": [*ROUND, {"role": "assistant", "content": "A"}]}, "last message"),
    ("anthropic", {"max_tokens": GONE}, "max_tokens"),
    ("anthropic", {"temperature": 0.2}, "temperature"),
    ("anthropic", {"temperature": 0, "model": "claude-opus-4-7"}, "temperature"),
    ("anthropic", {"thinking": {"type": "enabled"}, "model": "claude-haiku-5"}, "enabled"),
    ("anthropic", {"thinking": {"type": "disabled"}}, "disabled"),
    ("anthropic", {"tool_choice": {"type": "any"}}, "forced"),
    ("openai-chat", {"messages.2.tool_calls.0.id": "c" * 41}, "longer than 40"),
    ("openai-chat", {"messages.2.tool_calls": []}, "empty tool_calls"),
    ("openai-chat", {"messages.2.tool_calls.0.function.arguments": {}}, "JSON string"),
    ("openai-chat", {"messages.2.tool_calls": lambda calls: calls * 2}, "distinct ids"),
    ("openai-chat", {"max_tokens": 5}, "max_completion_tokens"),
    ("openai-chat", {"max_tokens": 5, "model": "o3"}, "max_completion_tokens"),
    ("mistral", {"messages.2.tool_calls.0.id": "call_1234"}, "exactly 9"),
    ("mistral", {"messages": lambda history: [*history, history[1]]}, "directly follow"),
    ("deepseek", {"messages.2.reasoning_content": GONE}, "reasoning_content"),
    ("openai", {"input.1.call_id": "c" * 65}, "longer than 64"),
    ("openai", {"input.1.id": "fc_1"}, "without its reasoning"),
    ("openai", after_reasoning(summary=None), "needs its summary"),
    ("openai", after_reasoning(encrypted_content=None), "needs its encrypted_content"),
    ("openai", after_reasoning(status="completed"), "no status"),
    ("openai", {"input": lambda items: [*items, REASONING]}, "following item"),
    ("gemini", {"contents.1.parts": lambda parts: parts * 2}, "has no result"),
    ("gemini", {"contents.0.role": "model"}, "must follow a user"),
    ("gemini", {"contents.0.parts": []}, "empty parts"),
    ("gemini", {"contents.2.parts.0.functionResponse.response": "3"}, "must be an object"),
    ("gemini", {"tools.0.functionDeclarations.0.parameters": {}}, "parametersJsonSchema"),
    ("gemini", {"tools.0.functionDeclarations.0.parametersJsonSchema.$schema": "x"}, "$schema"),
    ("gemini", {"contents.1.parts.0.thoughtSignature": GONE}, "no thoughtSignature"),
]
ACCEPTED = [
    *((wire, {}) for wire in PATHS),
    ("anthropic", {"system": [MARKED] * 4}),
    ("anthropic", {"temperature": 0, "model": "claude-opus-4-20250514"}),
    ("anthropic", {"thinking": {"type": "enabled"}, "model": "claude-sonnet-4-6"}),
    ("anthropic", {"tools.0.input_schema.default": {"type": "array"}}),
    ("openai-chat", {"max_tokens": 5, "model": "gpt-4.1"}),
    ("openai-chat", {"messages": lambda history: [*history, history[1]]}),
    ("gemini", {"contents.1.parts.0.thoughtSignature": GONE, "contents": lambda h: [*h, h[0]]}),
]


@pytest.fixture(scope="module")
def send():
    with VendorServer() as server, httpx2.Client(trust_env=False) as http:

        def send(wire, edits):
            server.refused.clear()
            raw = json.dumps(edited(wire, edits)).encode()
            status = http.post(server.url(wire) + PATHS[wire], content=raw).status_code
            assert server.refused == violations(wire, PATHS[wire], {}, raw)
            return status, "\n".join(server.refused), server.requests[-1]

        yield send


@pytest.mark.parametrize(("wire", "edits", "words"), CASES)
def test_a_body_that_breaks_a_rule_is_refused(send, wire, edits, words):
    status, reasons, _ = send(wire, edits)
    assert status == 400
    assert words in reasons


@pytest.mark.parametrize(("wire", "edits"), ACCEPTED)
def test_a_body_within_the_rules_is_accepted(send, wire, edits):
    status, reasons, seen = send(wire, edits)
    assert (status, reasons) == (200, "")
    assert (seen.wire, seen.tools, seen.prompt, seen.results) == (wire, ["add"], "Add.", ["3"])


@pytest.mark.parametrize("wire", WIRES)
def test_invalid_utf8_is_refused(wire):
    assert violations(wire, PATHS[wire], {}, b'{"a": "\xff"}') == ["the body is not valid UTF-8"]


@pytest.mark.parametrize(
    ("wire", "deep"),
    [
        ("anthropic", "messages.1.content.0.name"),
        ("openai", "input.1.name"),
        ("openai-chat", "messages.2.tool_calls.0.function.name"),
        ("gemini", "contents.1.parts.0.functionCall.name"),
    ],
)
def test_sdk_types_find_unknown_keys_and_wrong_types_at_any_depth(send, wire, deep):
    def errors(edits):
        return sdk_type_errors(send(wire, edits)[2])

    assert errors({}) == []
    assert send(wire, {})[2].system == "Be brief."
    assert errors({"bogus": 1}) == ["body.bogus: unknown key"]
    assert errors({deep + "x": 1}) == [f"body.{deep}x: unknown key"]
    assert [error.partition(":")[0] for error in errors({deep: 7})] == [f"body.{deep}"]
    if wire != "gemini":
        assert errors({deep: GONE}) == [f"body.{deep}: missing"]
