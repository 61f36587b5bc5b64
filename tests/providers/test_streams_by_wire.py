"""What only one wire's servers do."""

import pytest

from retinue import ProviderError
from retinue.events import ThinkingDelta, ToolCalled
from support.streams import DONE, block, candidate, chunk, completed, message, stream


@pytest.fixture
def anyio_backend():
    return "asyncio"


def note(n: int = 0) -> str:
    return f"noted {n}"


def jot(n: int = 0) -> str:
    return f"jotted {n}"


def piece(index=None, id=None, name=None, arguments=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


ONE, TWO = '{"n": 1}', '{"n": 2}'
HEAD, TAIL = ONE[:4], ONE[4:]
SINGLE, BOTH = ["noted 1"], ["noted 1", "noted 2"]
PIECES = {
    "no index": (
        [(None, "a", "note", HEAD), (None, None, None, TAIL), (None, "b", "note", TWO)],
        BOTH,
    ),
    "one index, new id": ([(0, "a", "note", ONE), (0, "b", "note", TWO)], BOTH),
    "id and name repeated": (
        [(0, "a", "note", HEAD), (0, "a", "note", TAIL), (0, "a", "note", "")],
        SINGLE,
    ),
    "no id": ([(0, None, "note", ONE), (1, None, "note", TWO)], BOTH),
    "neither": ([(None, None, "note", ONE), (None, None, "note", TWO)], BOTH),
    "neither, heads apart": (
        [
            (None, None, "note", ""),
            (None, None, None, ONE),
            (None, None, "note", ""),
            (None, None, None, TWO),
        ],
        BOTH,
    ),
    "neither, no arguments": (
        [(None, None, "note", "{}"), (None, None, "jot", "")],
        ["noted 0", "jotted 0"],
    ),
    "one id for all": ([(0, "a", "note", ONE), (1, "a", "note", TWO)], BOTH),
    "equal calls": ([(0, "a", "note", ONE), (0, "b", "note", ONE)], SINGLE * 2),
    "interleaved": ([(0, "a", "note", HEAD), (1, "b", "note", TWO), (0, None, None, TAIL)], BOTH),
    "interleaved by id": (
        [(None, "a", "note", HEAD), (None, "b", "note", TWO), (None, "a", None, TAIL)],
        BOTH,
    ),
    "index counts pieces": (
        [(0, "a", "note", ""), (1, None, None, HEAD), (2, None, None, TAIL)],
        SINGLE,
    ),
    "fresh id on each piece": (
        [(0, "a", "note", ""), (0, "b", None, HEAD), (0, "c", None, TAIL)],
        SINGLE,
    ),
    "name in pieces": ([(0, "a", "no", ""), (0, None, "te", ""), (0, None, None, ONE)], SINGLE),
    "name last": ([(0, "a", None, ONE), (0, None, "note", None)], SINGLE),
    "sent again whole": (
        [(0, "a", "note", HEAD), (0, None, None, TAIL), (0, "a", "note", ONE)],
        SINGLE,
    ),
    "closed by its name": ([(0, "a", "note", ONE), (0, None, "note", "")], SINGLE),
    "placeholder arguments": ([(0, "a", "note", "{}"), (0, None, None, ONE)], SINGLE),
    "blank pieces": ([(0, "", "", ""), (0, "a", "note", ONE), (1, "", "", "")], SINGLE),
    "an object and a numeric id": ([(0, 7, "note", {"n": 1})], SINGLE),
}


async def test_chat_pieces_make_the_right_calls(spawn, server):
    for name, (pieces, results) in PIECES.items():
        agent, called = spawn(tools=[note, jot]), []
        agent.subscribe(called.append, ToolCalled)
        chunks = [chunk({"tool_calls": [piece(*fields)]}) for fields in pieces]
        server.script(stream(*chunks, chunk(finish="stop"), DONE))
        await agent.ask("Go.")
        assert server.requests[-1].results == results, name
        assert len({event.call_id for event in called}) == len(results), name


def item_event(kind, item, index=0):
    return {"type": f"response.output_item.{kind}", "output_index": index, "item": item}


def function_call(call_id, arguments="", id=None):
    return dict(type="function_call", id=id, call_id=call_id, name="note", arguments=arguments)


def arguments(delta, index=0, id=None):
    kind = "response.function_call_arguments.delta"
    return {"type": kind, "output_index": index, "item_id": id, "delta": delta}


A, B = function_call("a", ONE), function_call("b", TWO)
RESPONSES_CALLS = {
    "only in the final list": [completed(A, B)],
    "one only in the final list": [item_event("done", A), completed(A, B)],
    "only done, under one index": [item_event("done", A), item_event("done", B), completed()],
    "added, then done twice under one index": [
        item_event("added", A),
        item_event("done", A),
        item_event("done", B),
        completed(),
    ],
    "other ids in the final list": [
        item_event("done", A),
        item_event("done", B, 1),
        completed(A | {"call_id": "x"}, B | {"call_id": "y"}),
    ],
    "interleaved under one index": [
        item_event("added", function_call("a", id="i")),
        item_event("added", function_call("b", id="j")),
        arguments(ONE, id="i"),
        arguments(TWO, id="j"),
        completed(),
    ],
    "interleaved under one item id": [
        item_event("added", function_call("a", id="i")),
        item_event("added", function_call("b", id="i"), 1),
        arguments(ONE, 0, "i"),
        arguments(TWO, 1, "i"),
        completed(),
    ],
    "arguments only in their done event": [
        item_event("added", function_call("a")),
        {"type": "response.function_call_arguments.done", "output_index": 0, "arguments": ONE},
        item_event("done", B, 1),
        completed(),
    ],
}


async def test_responses_items_make_the_right_calls(spawn, server):
    for name, events in RESPONSES_CALLS.items():
        server.script(stream(*events))
        await spawn("openai", tools=[note]).ask("Go.")
        assert server.requests[-1].results == BOTH, name


HI = chunk({"content": "Hi"})
SAID = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}
DELTA = {"type": "response.output_text.delta", "output_index": 0, "delta": "Hi"}
TEXT_BLOCK = block(1, {"type": "text", "text": None}, None, {"type": "text_delta", "text": "Hi"})
SAYS_HI = {
    "[DONE] alone": ("openai-chat", [HI, DONE]),
    "finish_reason alone": ("openai-chat", [HI, chunk(finish="stop")]),
    "tool stop with no call": ("openai-chat", [HI, chunk(finish="tool_calls"), DONE]),
    "empty and null lists": (
        "openai-chat",
        [{"choices": []}, {"choices": None}, chunk({"content": "Hi", "tool_calls": None}), DONE],
    ),
    "content in parts": (
        "openai-chat",
        [chunk({"content": [{"type": "reference"}, {"type": "text", "text": "Hi"}]}), DONE],
    ),
    "the message again": ("openai-chat", [HI, {"choices": [{"message": {"content": "Hi"}}]}, DONE]),
    "unknown block": (
        "anthropic",
        message(*block(0, {"type": "novel"}, {"type": "novel_delta"}), *TEXT_BLOCK),
    ),
    "tool_use with no call": ("anthropic", message(*TEXT_BLOCK, stop="tool_use")),
    "text only when done": ("openai", [item_event("done", SAID), completed(SAID)]),
    "text only at the end": (
        "openai",
        [item_event("done", {"type": "reasoning"}), completed(SAID)],
    ),
    "text three times": ("openai", [DELTA, item_event("done", SAID), completed(SAID)]),
    "empty incomplete_details": ("openai", [DELTA, completed(incomplete_details={"reason": None})]),
    "null fields": (
        "gemini",
        [
            {"candidates": None},
            candidate({"text": "Hi", "functionCall": None}, {"thought": True}, {}, finish="STOP"),
        ],
    ),
}


async def test_odd_shapes_are_read_or_skipped(spawn, server):
    for name, (wire, events) in SAYS_HI.items():
        server.script(stream(*events))
        agent = spawn(wire)
        reply = await agent.ask("Go.")
        assert (reply.text, reply.stop_reason, reply.usage.requests) == ("Hi", "end", 1), name
        assert (await agent.ask("Again.")).text == "ok", name


async def test_content_sent_as_a_number_is_text(spawn, server):
    server.script(stream(chunk({"content": 4}), chunk({"content": 0}), DONE))
    assert (await spawn().ask("Go.")).text == "40"


async def test_a_blocked_prompt_is_a_refusal(spawn, server):
    server.script(stream({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}))
    assert (await spawn("gemini").ask("Go.")).stop_reason == "refusal"


async def test_an_answer_that_the_server_gave_up_on_is_not_finished(spawn, server):
    for wire, events in (
        ("openai-chat", [HI, chunk(finish="insufficient_system_resource"), DONE]),
        ("openai", [DELTA, completed(status="cancelled")]),
    ):
        server.script(stream(*events))
        with pytest.raises(ProviderError) as caught:
            await spawn(wire).ask("Go.")
        assert (caught.value.kind, caught.value.partial) == ("unavailable", "Hi")


@pytest.mark.parametrize("stop", ["refusal", "schema_enforcement_failed"])
async def test_calls_that_the_vendor_disowns_do_not_run(spawn, server, events, stop):
    call = {"type": "tool_use", "id": "a", "name": "note", "input": {}}
    server.script(stream(*message(*block(0, call), stop=stop)))
    await spawn("anthropic", tools=[note]).ask("Go.")
    assert not any(isinstance(event, ToolCalled) for event in events)


async def test_reasoning_details_go_back_joined(spawn, server, events):
    text = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "sealed"}
    details = [text | {"text": "One, "}, text | {"text": "two."}, text | {"signature": "s"}, sealed]
    server.script(stream(*(chunk({"reasoning_details": [d]}) for d in details), HI, DONE))
    agent = spawn()
    await agent.ask("Go.")
    await agent.ask("Again.")
    assert "".join(e.text for e in events if isinstance(e, ThinkingDelta)) == "One, two."
    sent = server.requests[-1].body["messages"][1]["reasoning_details"]
    assert sent == [text | {"text": "One, two.", "signature": "s"}, sealed]
