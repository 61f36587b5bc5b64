"""Ids, reasoning and server-side blocks go back to their maker, and nowhere else."""

from itertools import permutations

import msgspec
import pytest

from retinue import Message, ProviderError
from support.streams import block, completed, message, stream
from support.vendors import WIRES, Call, Fail, Say, sdk_type_errors

TARGETS = (*WIRES, "mistral", "deepseek")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def move(server):
    def move(agent, target, api_key="test-key"):
        agent.update(target, base_url=server.url(target.partition(":")[0]), api_key=api_key)

    return move


def echo(text: str = "a") -> str:
    return text


def ids(seen):
    return [id for turn in seen.conversation.turns for id in turn.calls]


async def test_a_conversation_moves_between_any_two_providers_and_back(spawn, server, move):
    for here, there in permutations(TARGETS, 2):
        agent = spawn(here, tools=[echo])
        for step, target in enumerate((here, there, here)):
            move(agent, target)
            calls = [Call("echo", {"text": f"{step}{letter}"}) for letter in "ab"]
            server.script(Say("Looking.", thinking=f"At {target}.", calls=calls))
            await agent.ask("Go.")
        seen = server.requests[-1]
        assert seen.results == ["0a", "0b", "1a", "1b", "2a", "2b"]
        assert seen.thinking == [f"At {here}."] * 2, (here, there)


async def test_an_endpoint_gets_its_own_ids_back_unchanged(wire, spawn, server):
    server.script(Call("echo", id="Own_id-1"))
    await spawn(wire, tools=[echo]).ask("Go.")
    assert server.requests[-1].raw.count(b'"Own_id-1"') == 2


async def test_ids_reused_across_turns_are_paired_by_position(wire, spawn, server):
    server.script(*(Call("echo", {"text": text}, id="call_0") for text in "abc"))
    await spawn(wire, tools=[echo]).ask("Go.")
    assert server.requests[-1].results == ["a", "b", "c"]
    assert server.requests[-1].raw.count(b'"call_0"') == 2


@pytest.mark.parametrize("target", TARGETS)
async def test_foreign_ids_are_mapped_the_same_way_every_time(target, spawn, server):
    foreign = ["functions.echo:0", "x" * 90, "x" * 91, "same", "same", "é", "abcdefghi"]
    calls = [{"id": id, "function": {"name": "echo"}} for id in foreign]
    results = [
        {"role": "tool", "tool_call_id": id, "content": str(n)} for n, id in enumerate(foreign)
    ]
    history = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": calls},
        *results,
    ]
    first, second = spawn(target, history=history), spawn(target, history=history)
    for agent in (first, first, second):
        await agent.ask("Again.")
        assert server.requests[-1].results == list("0123456")
        assert ids(server.requests[-1]) == ids(server.requests[0])


async def test_reasoning_goes_only_to_its_endpoint_model_and_key(wire, spawn, server):
    server.script(Say(thinking="Private.", calls=[Call("echo")]))
    agent = spawn(wire, tools=[echo])
    await agent.ask("Go.")
    stored = msgspec.json.decode(msgspec.json.encode(agent.history), type=list[Message])
    elsewhere = server.url(wire).replace(f"/{wire}", f"/other/{wire}")
    for change in ({"model": "gemini-3-other"}, {"api_key": "other-key"}, {"base_url": elsewhere}):
        await spawn(wire, tools=[echo], history=stored, **change).ask("Again.")
        assert b"Private" not in server.requests[-1].raw
        assert server.requests[-1].thinking == [], change
    await spawn(wire, tools=[echo], history=stored).ask("Again.")
    assert server.requests[-1].thinking == ["Private."]
    assert b"test-key" not in msgspec.json.encode(stored)


def other() -> None: ...


EDITS = {
    "instructions": lambda history: dict(history=history, instructions="Changed."),
    "tools": lambda history: dict(history=history, tools=[other]),
    "vendor tools": lambda history: dict(
        history=history, params={"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    ),
    "an earlier message": lambda history: dict(
        history=[{"role": "user", "content": "Hm?"}, *history[1:]]
    ),
}


@pytest.mark.parametrize("edit", EDITS)
async def test_anthropic_thinking_is_dropped_once_its_prefix_changes(edit, spawn, server):
    server.script(Say("One.", thinking="Old."), Say("Two.", thinking="New."))
    agent = spawn("anthropic")
    await agent.ask("Go.")
    edited = spawn("anthropic", **EDITS[edit](agent.history))
    await edited.ask("Again.")
    await edited.ask("Once more.")
    assert server.requests[-1].thinking == ["New."]


async def test_a_schema_put_in_the_system_prompt_counts_as_a_changed_prefix(spawn, server):
    server.script(Say("One.", thinking="Plain."), Say('{"a": 1}', thinking="Typed."))
    agent = spawn("anthropic")
    await agent.ask("Go.")
    await agent.ask("As a dict.", output=dict[str, int])
    await agent.ask("Again.")
    assert [seen.thinking for seen in server.requests] == [[], [], ["Plain."]]


async def test_a_paused_turn_is_continued(spawn, server):
    server.script(
        Say("One. ", thinking="Hm.", stop="pause"),
        Say("Two. ", thinking="So.", stop="pause"),
        "Three.",
    )
    agent = spawn("anthropic")
    reply = await agent.ask("Go.")
    assert (reply.text, reply.stop_reason, reply.usage.requests) == ("One. Two. Three.", "end", 3)
    assert [m["role"] for m in server.requests[-1].body["messages"]] == ["user", "assistant"]
    await agent.ask("Again.")
    assert server.requests[-1].thinking == ["Hm.", "So."]
    assert server.requests[-1].raw.count(b"server_tool_use") == 2


@pytest.fixture
async def paused(spawn, server):
    server.script(Say("One. ", thinking="Hm.", stop="pause"), Fail(400))
    agent = spawn("anthropic")
    with pytest.raises(ProviderError):
        await agent.ask("Go.")
    return agent


async def test_a_pause_that_failed_can_be_carried_on(paused, server):
    await paused.proceed()
    assert server.requests[-1].raw == server.requests[-2].raw


async def test_an_abandoned_pause_keeps_only_its_text(paused, server):
    await paused.ask("Never mind.")
    assert server.requests[-1].texts == ["Go.", "One. ", "Never mind."]
    assert b"server_tool_use" not in server.requests[-1].raw


@pytest.mark.parametrize("target", [*TARGETS[1:], "anthropic:claude-opus-5-6"])
async def test_a_pause_can_move_to_another_model(paused, server, move, target):
    move(paused, target)
    server.script(Say("Two.", thinking="Mine."))
    await paused.proceed()
    await paused.ask("Again.")
    assert server.requests[-1].texts == ["Go.", "One. ", "Continue.", "Two.", "Again."]
    assert server.requests[-1].thinking == ["Mine."]
    move(paused, "anthropic:" + paused.history[1].model)
    await paused.ask("Back.")
    assert b"server_tool_use" not in server.requests[-1].raw


SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
QUERY = {"type": "input_json_delta", "partial_json": '{"query": "tides"}'}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
SOURCE = {
    "type": "web_search_result_location",
    "url": "u",
    "title": "t",
    "cited_text": "c",
    "encrypted_index": "e",
}
CITED = block(2, {"type": "text", "text": "High."}, {"type": "citations_delta", "citation": SOURCE})


async def test_server_side_tools_and_citations_are_replayed_only_to_their_maker(
    spawn, server, move
):
    hidden = {"type": "redacted_thinking", "data": "sealed"}
    server.script(
        stream(*message(*block(9, hidden), *block(0, SEARCH, QUERY), *block(1, FOUND), *CITED))
    )
    agent = spawn("anthropic")
    await agent.ask("Go.")
    await agent.ask("Again.")
    assert server.requests[-1].body["messages"][1]["content"] == [
        hidden,
        SEARCH | {"input": {"query": "tides"}},
        FOUND,
        {"type": "text", "text": "High.", "citations": [SOURCE]},
    ]
    assert sdk_type_errors(server.requests[-1]) == []
    move(agent, "anthropic", api_key="other-key")
    await agent.ask("Again.")
    assert server.requests[-1].body["messages"][1]["content"] == [{"type": "text", "text": "High."}]


async def test_a_server_side_call_that_was_cut_off_is_not_replayed(spawn, server):
    server.script(stream(*message(*CITED, *block(3, SEARCH), stop="max_tokens")))
    agent = spawn("anthropic")
    await agent.ask("Go.")
    await agent.ask("Again.")
    assert b"server_tool_use" not in server.requests[-1].raw


async def test_an_unfinished_turn_goes_back_to_its_container(spawn, server):
    call = {"type": "tool_use", "id": "a", "name": "echo", "input": {}}
    server.script(
        stream(*message(*block(0, SEARCH), stop="pause_turn", container={"id": "box"})),
        stream(*message(*block(0, call), stop="tool_use", container={"id": "box"})),
    )
    agent = spawn("anthropic", tools=[echo])
    await agent.ask("Go.")
    await agent.ask("Again.")
    assert [seen.body.get("container") for seen in server.requests] == [None, "box", "box", None]
    assert sdk_type_errors(server.requests[-1]) == []


async def test_responses_replays_server_side_items_but_not_calls_that_nobody_ran(spawn, server):
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    said = {"type": "message", "phase": "final_answer", "content": [{"text": "High."}]}
    server.script(stream(completed(search, said, {"type": "computer_call", "call_id": "c"})))
    agent = spawn("openai")
    await agent.ask("Go.")
    await agent.ask("Again.")
    assert server.requests[-1].body["input"][1:-1] == [
        search,
        {"type": "message", "role": "assistant", "content": "High.", "phase": "final_answer"},
    ]
