"""Guarantee 4."""

import pytest

from retinue import ProviderError, Retinue, Retry
from retinue.events import TextDelta, TextWithdrawn
from support.vendors import Call, Fail, Say
from support.waiting import of_type

FAULTS = {"cut_after": "connection", "end_after": "connection", "error_after": None}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_break_after_text_is_an_error_that_carries_it(spawn, server, wire, fault):
    agent, shown = spawn(wire, fallbacks=["mock"]), []
    server.script(Say(["one ", "two ", "three"], **{fault: 2}), "three")
    with pytest.raises(ProviderError) as caught:
        async with agent.stream("Count.") as turn:
            async for text in turn.text():
                shown.append(text)
    assert caught.value.kind == (FAULTS[fault] or "unavailable")
    assert caught.value.partial == "".join(shown) == agent.history[-1].text == "one two "
    assert len(server.requests) == 1
    assert (await agent.proceed()).text == "three"
    assert server.requests[1].texts[:2] == ["Count.", "one two "]


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_break_before_text_is_retried(spawn, server, wire, fault, events):
    server.script(Say(["lost"], **{fault: 0}), "kept")
    await spawn(wire).ask("Go.")
    assert [event.text for event in of_type(events, TextDelta)] == ["kept"]


async def test_shown_thinking_also_forbids_a_retry(spawn, server, wire):
    server.script(Say("text", thinking="hmm", cut_after=0))
    with pytest.raises(ProviderError):
        await spawn(wire).ask("Go.")
    assert len(server.requests) == 1


async def test_no_tool_runs_twice_or_from_a_broken_stream(spawn, server, wire):
    runs = []

    def pay(n: int):
        runs.append(n)

    agent = spawn(wire, tools=[pay])
    server.script(
        Say(calls=[Call("pay", {"n": 1})], end_after=9), Call("pay", {"n": 2}), Fail(503), Fail(400)
    )
    with pytest.raises(ProviderError):
        await agent.ask("Pay.")
    await agent.proceed()
    assert runs == [2]


async def test_restart_withdraws_the_text_first(server, wire):
    server.script(Say(["wrong ", "start"], cut_after=1), "right")
    async with Retinue(retry=Retry(base_delay=0, restart=True)) as team:
        agent = team.spawn(wire, base_url=server.url(wire))
        async with agent.stream("Go.") as turn:
            heard = of_type([event async for event in turn], TextDelta, TextWithdrawn)
    assert [(type(event), event.text) for event in heard] == [
        (TextDelta, "wrong "),
        (TextWithdrawn, "wrong "),
        (TextDelta, "right"),
    ]
    assert [message.text for message in agent.history] == ["Go.", "right"]


async def test_silence_is_a_timeout(server, wire):
    server.script(Say("late", hang_after=0), Say(["shown", "late"], hang_after=1))
    async with Retinue(retry=Retry(attempts=9, base_delay=0, idle_timeout=0.3)) as team:
        with pytest.raises(ProviderError) as caught:
            await team.spawn(wire, base_url=server.url(wire)).ask("Go.")
    assert (caught.value.kind, caught.value.partial) == ("timeout", "shown")
