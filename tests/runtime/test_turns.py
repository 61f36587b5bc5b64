import asyncio
from contextvars import ContextVar
from functools import partial

import anyio
import pytest

from retinue import OutputError, ProviderError, StateError, ToolContext
from retinue.events import ApiError, TextDelta, ToolCalled, TurnFinished, TurnStarted
from retinue.testing import Call as Scripted
from retinue.testing import Script
from support.vendors import Call, Fail, Say
from support.waiting import of_type, results_in, until


async def test_turns_run_one_at_a_time_in_arrival_order(spawn, server):
    agent = spawn()
    server.script(Say("first", hang_after=0))
    async with anyio.create_task_group() as group:
        for n in range(5):
            group.start_soon(agent.ask, str(n))
            await anyio.wait_all_tasks_blocked()
        await until(lambda: server.requests)
        server.release()
    assert [message.text for message in agent.history[::2]] == list("01234")


async def test_a_tool_that_asks_its_own_agent_or_an_ancestor_gets_an_error():
    async def ask_up(context: ToolContext):
        errors = []
        for agent in (context.agent, lead):
            with pytest.raises(StateError) as caught:
                await agent.ask("Hello?")
            errors.append(caught.value.code)
        return errors

    async def ask_down(context: ToolContext):
        return (await context.agent.spawn(tools=[ask_up]).ask("Go.")).text

    script = Script(
        Scripted("ask_down"), Scripted("ask_up"), then=lambda seen: seen.messages[-1].text
    )
    async with script.team() as team:
        lead = team.spawn("mock", tools=[ask_down])
        assert (await lead.ask("Go.")).text == '["turn.deadlock","turn.deadlock"]'


async def test_two_agents_that_ask_each_other_do_not_deadlock():
    both = anyio.Semaphore(0)

    async def ask_other(context: ToolContext):
        both.release()
        await until(lambda: both.value == 2)
        return (await team.agents[context.deps].ask("Hello?")).text

    async with Script(Scripted("ask_other"), Scripted("ask_other"), then="ok").team() as team:
        pair = [
            team.spawn("mock", runtime_id=me, deps=other, tools=[ask_other])
            for me, other in ("ab", "ba")
        ]
        await anyio.gather(*(agent.ask("Go.") for agent in pair))
    assert sorted(results_in(agent.history)[0].outcome for agent in pair) == ["error", "ok"]


async def test_a_slow_reader_slows_the_turn_and_loses_nothing():
    words = [f"{n} " for n in range(1000)]
    script = Script([*words, Scripted("unknown")], "end")
    async with script.team() as team, team.spawn("mock").stream("Go.") as turn:
        await anyio.wait_all_tasks_blocked()
        assert len(script.requests) == 1
        assert [text async for text in turn.text()] == [*words, "end"]


async def test_a_reader_may_queue_behind_its_own_stream():
    async with Script("word " * 1000, "second").team() as team:
        agent = team.spawn("mock")
        async with agent.stream("One.") as turn:
            await anext(turn)
            assert (await agent.ask("Two.")).text == "second"
            assert len([text async for text in turn.text()]) == 1000


async def test_a_stream_works_inside_an_async_generator(team):
    async def words():
        async with team.spawn("mock").stream("a b") as turn:
            async for text in turn.text():
                yield text

    generator = words()
    assert await anext(generator) == "[mock] "
    async with anyio.create_task_group() as group:
        group.start_soon(generator.aclose)


async def by_cancel(agent, shown):
    agent.subscribe(lambda event: agent.cancel(), TextDelta)
    reply = await agent.ask("Go.")
    assert (reply.stop_reason, reply.text) == ("cancelled", "shown")


async def by_thread(agent, shown):
    async with agent.stream("Go.") as turn:
        async for _ in turn.text():
            await anyio.to_thread.run_sync(agent.cancel)
    assert turn.reply.stop_reason == "cancelled"


async def by_leaving(agent, shown):
    async with agent.stream("Go.") as turn:
        await anext(turn.text())
    assert turn.reply.stop_reason == "cancelled"


async def by_scope(agent, shown):
    with anyio.CancelScope() as scope, agent.subscribe(lambda event: scope.cancel(), TextDelta):
        await agent.ask("Go.")
    assert scope.cancelled_caught


async def by_task(agent, shown):
    task = asyncio.create_task(agent.ask("Go."))
    await until(lambda: shown)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


CANCELLATIONS = [
    (b, how) for b in ("asyncio", "trio") for how in (by_cancel, by_thread, by_leaving, by_scope)
]


@pytest.mark.parametrize(("anyio_backend", "how"), [*CANCELLATIONS, ("asyncio", by_task)])
async def test_cancelling_keeps_shown_text_and_releases_the_connection(
    spawn, server, wire, events, how, anyio_backend
):
    agent, shown = spawn(wire), []
    agent.subscribe(shown.append, TextDelta)
    server.script(Say(["shown", "never"], thinking="hmm", hang_after=1), Say(""))
    await how(agent, shown)
    assert [message.text for message in agent.history] == ["Go.", "shown"]
    assert [event.kind for event in of_type(events, ApiError)] == ["cancelled"]
    assert [event.stop_reason for event in of_type(events, TurnFinished)] == ["cancelled"]
    await until(lambda: server.connections == 0)
    assert (await agent.ask("Again.")).stop_reason == "end"


async def test_cancel_spares_queued_turns_and_a_cancelled_waiter_leaves_no_trace(
    spawn, server, events
):
    agent = spawn()
    server.script(Say("never", hang_after=0))
    async with agent.stream("running"), agent.stream("queued") as queued:
        async with agent.stream("withdrawn"):
            await until(lambda: server.requests)
        agent.cancel()
        assert [text async for text in queued.text()] == ["ok"]
    assert [event.prompt for event in of_type(events, TurnStarted)] == ["running", "queued"]


async def test_a_cancelled_turn_that_owed_output_raises_and_proceed_remembers_it(spawn, server):
    agent = spawn()
    server.script(Say(["{", "}"], hang_after=1), '{"value": [1]}')
    with agent.subscribe(lambda event: agent.cancel(), TextDelta), pytest.raises(OutputError):
        await agent.ask("Go.", output=list[int])
    assert (await agent.proceed()).output == [1]


async def test_calls_cancelled_before_they_start_say_so(spawn, server):
    def launch():
        raise AssertionError

    agent = spawn(tools=[launch])
    agent.subscribe(lambda event: agent.cancel(), ToolCalled)
    server.script(Call("launch"))
    await agent.ask("Go.")
    assert [result.outcome for result in results_in(agent.history)] == ["not_started"]


async def test_proceed_does_not_repeat_the_prompt(spawn, server, wire):
    agent = spawn(wire)
    server.script(Fail(401))
    with pytest.raises(ProviderError):
        await agent.ask("Once.")
    assert (await agent.proceed()).text == "ok"
    assert server.requests[1].texts == ["Once."]
    with pytest.raises(StateError, match="No turn is unfinished"):
        await agent.proceed()


async def test_rewind_takes_back_whole_turns(spawn, server):
    agent = spawn()
    server.script("kept", Call("unknown"), Fail(400))
    await agent.ask("Good.")
    agent.subscribe(lambda event: agent.steer("Also."), ToolCalled)
    with pytest.raises(ProviderError):
        await agent.ask("Bad.")
    await agent.rewind()
    assert [message.text for message in agent.history] == ["Good.", "kept"]
    with pytest.raises(StateError, match="1 turns"):
        await agent.rewind(2)
    await agent.clear()
    assert agent.history == () and agent.usage.requests == 3


async def test_steering_lands_after_the_results_of_the_running_step(spawn, server, wire):
    def work(context: ToolContext):
        context.agent.steer("Be brief.")
        return "worked"

    server.script(Call("work"))
    await spawn(wire, tools=[work]).ask("Go.")
    assert (server.requests[1].prompt, server.requests[1].results) == ("Be brief.", ["worked"])


async def test_steering_during_the_last_answer_is_answered(spawn, server):
    agent = spawn()
    server.script("first", "second")
    agent.subscribe(lambda event: event.text == "first" and agent.steer("More."), TextDelta)
    assert (await agent.ask("Go.")).text == "second"


@pytest.mark.parametrize("prompt", ["", " \n", [], None, b"bytes", ["a", 3]])
async def test_a_bad_prompt_is_refused_before_anything_happens(team, prompt):
    agent = team.spawn("mock")
    with pytest.raises(StateError, match="prompt"):
        await agent.ask(prompt)
    assert agent.history == ()


async def test_tools_and_subscribers_see_the_callers_context():
    tenant, seen = ContextVar("tenant"), []

    def in_thread():
        seen.append(tenant.get())

    async with Script(Scripted("in_thread"), "ok").team() as team:
        team.subscribe(lambda event: seen.append(tenant.get()), TextDelta)
        agent = team.spawn("mock", tools=[in_thread])
        tenant.set("acme")
        async with agent.stream("Go.") as turn:
            [event async for event in turn]
    assert seen == ["acme", "acme"]


async def test_instructions_from_a_function_are_made_once_at_first_use():
    made, script = [], Script(then="ok")
    async with script.team() as team:
        agent = team.spawn(
            "mock",
            name="Ada",
            instructions=lambda agent: made.append(1) or f"You are {agent.name}.",
        )
        assert made == []
        for _ in range(2):
            await agent.ask("Hi")
    assert (made, [seen.system for seen in script.requests]) == ([1], ["You are Ada."] * 2)


async def test_a_reader_may_wait_for_the_slot_that_its_stream_holds():
    async with Script("word " * 1000, "second").team(max_concurrency=1) as team:
        async with team.spawn("mock").stream("One.") as turn:
            await anext(turn.text())
            [reply] = await anyio.gather(team.spawn("mock").ask("Two."))
        assert reply.text == "second"


async def test_instructions_that_ask_their_own_agent_get_an_error(team):
    with pytest.raises(StateError, match="waiting"):
        await team.spawn("mock", instructions=lambda agent: agent.ask("Who am I?")).ask("Hi")


async def test_clear_forgets_what_was_waiting_too(team):
    agent = team.spawn("mock")
    agent.steer("Stale.")
    await agent.clear()
    await agent.ask("Fresh.")
    assert agent.history[0].text == "Fresh."


async def test_agents_may_close_while_the_team_is_iterated(team):
    team.spawn("mock").spawn()
    for agent in team.agents.values():
        await agent.close()
    assert team.agents == {}


async def test_a_crowds_connections_close_with_it_and_spare_a_running_request(spawn, server):
    server.respond = lambda seen: Say("ok", hang_after=0)
    lead = spawn()
    async with anyio.create_task_group() as group:
        group.start_soon(partial(lead.map, ["Go."] * 80, concurrency=80))
        await until(lambda: server.active == 80)
        server.release()
        async with lead.stream("Still here.") as turn:
            await until(lambda: len(server.requests) == 81 and not lead.children)
            server.release()
            assert [text async for text in turn.text()] == ["ok"]
    await until(lambda: server.connections <= 1, seconds=10)
