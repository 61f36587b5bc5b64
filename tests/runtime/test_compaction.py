import pytest

from retinue import Limits, ProviderError
from retinue.events import ApiError, Compacted, TextDelta
from support.vendors import Call, Fail, Say
from support.waiting import of_type

LONG = [
    {"role": role, "content": f"{n} " + "words " * 60}
    for n in range(30)
    for role in ("user", "assistant")
]


def summarising(answer):
    return lambda seen: "SUMMARY" if seen.system.startswith("Summarise") else answer(seen)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("given", "turns"), [(True, 1000), (False, 200)])
async def test_a_long_conversation_stays_under_a_small_window(
    spawn, server, events, given, turns, anyio_backend
):
    async def look():
        return "a result " * 20

    server.window = 2000
    server.respond = summarising(
        lambda seen: (
            Call("look")
            if seen.prompt.endswith("0") and not seen.last_results
            else "an answer " * 10
        )
    )
    agent = spawn(
        "openai-chat:small", tools=[look], params={"context_window": 2000} if given else {}
    )
    for n in range(turns):
        assert (await agent.ask(f"Question {n}")).text.startswith("an answer")
    # A window that is not given is learnt from the first refusal.
    assert len(of_type(events, ApiError)) <= (0 if given else 2)
    assert len(of_type(events, Compacted)) > turns // 50
    assert not any("SUMMARY" in event.text for event in of_type(events, TextDelta))


async def test_a_context_length_error_is_cured_by_summaries_that_fit(spawn, server, wire, events):
    server.window, server.respond = 1500, summarising(lambda seen: Say("ok", thinking="hmm"))
    agent = spawn(wire, history=LONG)
    assert (await agent.ask("The question.")).text == "ok"
    assert "SUMMARY" in agent.history[0].text and agent.history[-2].text == "The question."
    assert agent.usage.requests == len(server.requests)


async def test_a_switch_to_a_smaller_model_compacts_first_and_drops_stale_thinking(
    spawn, server, events
):
    server.respond = summarising(lambda seen: Say("ok", thinking="hmm"))
    agent = spawn("anthropic", history=LONG)
    await agent.ask("One.")
    server.window = 2000
    agent.update(params={"context_window": 2000})
    await agent.ask("Two.")
    assert (len(of_type(events, Compacted)), of_type(events, ApiError)) == (1, [])
    assert "One." in server.requests[-1].texts and server.requests[-1].thinking == []


async def test_one_long_turn_keeps_its_prompt_word_for_word(spawn, server, wire):
    async def read(page: int):
        return f"page {page} " * 150

    pages = iter(range(20))
    server.respond = summarising(
        lambda seen: "end" if (page := next(pages, None)) is None else Call("read", {"page": page})
    )
    agent = spawn(wire, tools=[read], params={"context_window": 2000}, limits=Limits(steps=30))
    await agent.ask("Read it all.")
    assert "SUMMARY" in server.requests[-1].texts[0] and "Read it all." in server.requests[-1].texts


@pytest.mark.parametrize("failure", [Fail(400), Say(""), Say("The user", stop="max_tokens")])
async def test_a_failed_summary_leaves_the_history_as_it_was(spawn, server, events, failure):
    agent = spawn(history=LONG)
    before = agent.history
    server.script(failure)
    with pytest.raises(ProviderError):
        await agent.compact()
    assert (agent.history, of_type(events, Compacted)) == (before, [])
    await agent.compact()
    assert len(agent.history) < len(before) / 2 and agent.history[-1] == before[-1]


async def test_a_prompt_that_can_never_fit_is_an_error_to_rewind(spawn, server):
    server.window = 1000
    agent = spawn()
    with pytest.raises(ProviderError) as caught:
        await agent.ask("word " * 2000)
    assert (caught.value.kind, len(server.requests)) == ("context_length", 1)
    await agent.rewind()
    assert (await agent.ask("Short.")).text == "ok"


async def test_a_summary_is_not_bound_by_the_answers_max_tokens(spawn, server):
    await spawn("openai-chat:small", history=LONG, params={"max_tokens": 5, "stop": "."}).compact()
    assert not {"max_tokens", "stop"} & server.requests[0].body.keys()
