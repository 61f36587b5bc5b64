"""Requests that a vendor would refuse. The `server` fixture fails any test that sends one."""

import pytest

from retinue import StateError, tool
from support.vendors import WIRES, Call, Say, sdk_type_errors


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=[*WIRES, "mistral", "deepseek"])
def target(request):
    return request.param


def echo(text: str = "") -> str:
    """Say it back."""
    return text


async def test_a_whole_conversation_fits_the_sdks_request_types(wire, spawn, server):
    calls = [Call("echo", {"text": "a"}), Call("missing")]
    thinking = None if wire == "openai-chat" else "Hm."  # OpenAI's own Chat API sends none
    server.script(Say("Looking.", thinking=thinking, calls=calls), Say("Found.", thinking=thinking))
    params = {"max_tokens": 500, "stop": "END", "thinking": "low", "temperature": 0.5}
    agent = spawn(wire, instructions="Be brief.", tools=[echo], params=params)
    await agent.ask("Go.")
    await agent.ask("Again.")
    assert [error for seen in server.requests for error in sdk_type_errors(seen)] == []
    assert (server.requests[-1].system, server.requests[-1].tools) == ("Be brief.", ["echo"])


async def test_every_call_has_one_result_in_order(target, spawn, server):
    calls = [
        Call("echo", {"text": "a"}),
        Call("no such tool!"),
        Call("echo"),
        Call("echo", {"text": " "}),
    ]
    server.script(Say(" ", calls=calls), Say(thinking="Hm.", calls=calls[:1]))
    await spawn(target, tools=[echo], instructions=" ").ask("Go.")
    first, unknown, *blank, last = server.requests[-1].results
    assert (first, blank, last) == ("a", ["(no output)"] * 2, "a")
    assert "no such tool!" in unknown


async def test_a_prompt_may_follow_tool_results(target, spawn, server):
    server.script(Call("echo", {"text": "a"}), "")
    agent = spawn(target, tools=[echo])
    await agent.ask("Go.")
    await agent.ask("Well?")
    assert (server.requests[-1].prompt, server.requests[-1].results) == ("Well?", ["a"])


async def test_a_history_may_open_with_a_call(target, spawn, server):
    call = {"id": "a", "function": {"name": "echo", "arguments": "{}"}}
    await spawn(target, history=[{"role": "assistant", "tool_calls": [call]}]).ask("Well?")
    assert "interrupted" in server.requests[-1].results[0]


async def test_lone_surrogates_never_reach_the_body(target, spawn, server):
    def broken() -> str:
        return "a\udc80b"

    broken.__doc__ = "Returns \udc80."  # Python 3.13 cannot compile it as a docstring

    server.script(Call("broken"))
    await spawn(target, instructions="x\ud83d", tools=[broken]).ask("y\udc00")
    seen = server.requests[-1]
    assert (seen.system, seen.prompt, seen.results) == ("x\ufffd", "y\ufffd", ["a\ufffdb"])


async def test_tool_schemas_are_made_acceptable(target, spawn, server):
    def untyped(things: list, pair: tuple[int, str], maybe: list | None = None) -> None: ...

    def either(**arguments) -> None: ...

    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "oneOf": [{"properties": {"a": {"type": "array"}}}, {"$ref": "#/$defs/B"}],
        "$defs": {"B": {"properties": {"b": {"type": ["array", "null"]}}}},
    }
    await spawn(target, tools=[untyped, tool(either, schema=schema)]).ask("Go.")
    assert set(server.requests[-1].conversation.schemas[1]["properties"]) == {"a", "b"}


async def test_bad_or_repeated_tool_names_are_refused_before_any_request(spawn):
    for name in ("has space", "x" * 65, "echo"):
        with pytest.raises(StateError):
            spawn(tools=[echo, tool(lambda: None, name=name)])


async def test_chat_asks_for_usage_and_names_the_limit_as_the_model_wants(spawn, server):
    for model, field in (
        ("gpt-4.1", "max_tokens"),
        ("gpt-35-turbo", "max_tokens"),
        ("llama3:8b", "max_tokens"),
        ("o3", "max_completion_tokens"),
        ("gpt-6.2-sol", "max_completion_tokens"),
    ):
        reply = await spawn(f"openai-chat:{model}", params={"max_tokens": 9}).ask("Go.")
        assert (server.requests[-1].body[field], reply.usage.total_tokens) == (9, 15)


async def test_vendor_params_go_into_the_body_and_their_tools_join_ours(spawn, server):
    search = {"type": "web_search"}
    params = {
        "thinking": "low",
        "reasoning": {"summary": "detailed"},
        "tools": [search],
        "user": "u",
    }
    await spawn("openai", tools=[echo], params=params).ask("Go.")
    body = server.requests[-1].body
    assert body["reasoning"] == {"effort": "low", "summary": "detailed"}
    assert (body["tools"][0]["name"], body["tools"][1], body["user"]) == ("echo", search, "u")
