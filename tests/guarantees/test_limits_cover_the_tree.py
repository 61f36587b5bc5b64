"""Guarantee 8."""

from itertools import count

import pytest

from retinue import LimitError, Limits, Price, Retinue, StateError, Subagent
from retinue.events import LoopDetected
from retinue.testing import Call as Scripted
from retinue.testing import Script
from support.vendors import Call, Say
from support.waiting import results_in

counter = count()


async def poll():
    return next(counter)


async def test_a_childs_spending_stops_it_and_then_its_parent(spawn, server):
    worker = Subagent("worker", "Polls.", tools=[poll], limits=Limits(tokens=10**9))
    lead = spawn(subagents=[worker], limits=Limits(tokens=500))
    server.script(
        Say(
            "Delegating.",
            calls=[Call("task", {"subagent": "worker", "prompt": "Go."})],
            usage=(90, 10),
        )
    )
    server.respond = lambda seen: Say(calls=[Call("poll")], usage=(90, 10))
    with pytest.raises(LimitError) as caught:
        await lead.ask("Go.")
    assert (caught.value.limit, caught.value.reply.text) == ("tokens", "Delegating.")
    assert (lead.tree_usage.total_tokens, len(server.requests)) == (500, 5)
    assert "tokens limit" in results_in(lead.history)[0].text
    lead.limits, server.respond = Limits(tokens=600), lambda seen: "finished"
    assert (await lead.proceed()).text == "finished"


async def test_a_request_that_waited_for_a_slot_checks_the_budget_again(server):
    async with Retinue(max_concurrency=1, prices={"m": Price(1e5, 0)}) as team:
        lead = team.spawn("openai:m", base_url=server.url("openai"), limits=Limits(cost=2))
        results = await lead.map(["Go."] * 6)
    assert [getattr(result, "limit", "ok") for result in results].count("cost") == 4
    assert lead.tree_usage.cost == 2


async def test_a_failed_request_counts_and_a_retry_is_a_request(spawn, server):
    agent = spawn("anthropic", limits=Limits(tokens=5))
    server.script(Say("lost", error_after=0))
    with pytest.raises(LimitError):
        await agent.ask("Go.")
    assert (len(server.requests), agent.usage.input_tokens) == (1, 10)


@pytest.mark.parametrize(("limits", "steps"), [(None, 50), (Limits(steps=3), 3)])
async def test_steps_are_limited_in_each_turn_and_a_child_cannot_loosen_them(limits, steps):
    script = Script(then=Scripted("poll"))
    async with script.team() as team:
        child = team.spawn("mock", limits=limits).spawn(tools=[poll], limits=Limits(steps=None))
        for turn in (lambda: child.ask("Go."), child.proceed):
            with pytest.raises(LimitError, match="steps"):
                await turn()
    assert len(script.requests) == 2 * steps


async def test_seconds_end_a_turn_with_its_text(spawn, server):
    agent = spawn()
    await agent.ask("Warm up.")
    agent.limits = Limits(seconds=1)
    server.script(Say(["so far", "never"], hang_after=1))
    with pytest.raises(LimitError) as caught:
        await agent.ask("Go.")
    assert (caught.value.limit, caught.value.reply.text) == ("seconds", "so far")


async def test_turns_count_over_the_agents_life(team):
    agent = team.spawn("mock", limits=Limits(turns=1))
    await agent.ask("One.")
    await agent.clear()
    with pytest.raises(LimitError, match="turns"):
        await agent.ask("Two.")


async def test_depth_and_live_subagents_are_limited_for_every_ancestor(team):
    with pytest.raises(LimitError):
        team.spawn("mock", limits=Limits(depth=0)).spawn()
    lead = team.spawn("mock", limits=Limits(depth=2, subagents=3))
    child = lead.spawn(limits=Limits(depth=9, subagents=9))
    grandchild = child.spawn()
    with pytest.raises(LimitError, match="deep"):
        grandchild.spawn()
    child.spawn()
    with pytest.raises(LimitError, match="live subagents"):
        child.spawn()
    await grandchild.close()
    assert child.spawn().state.parent_id == child.id


async def test_depth_and_subagents_have_finite_defaults(team):
    deep = wide = team.spawn("mock")
    with pytest.raises(LimitError, match="deep"):
        for _ in range(1000):
            deep = deep.spawn()
    with pytest.raises(LimitError, match="live"):
        for _ in range(1000):
            wide.spawn()


async def test_under_a_cost_limit_an_unpriced_model_is_refused_everywhere(spawn, server):
    unpriced = "openai-chat:unheard-of"
    lead = spawn(limits=Limits(cost=1))
    loose = spawn()
    earlier = loose.spawn(unpriced)
    for refused in (
        lambda: spawn(unpriced, limits=Limits(cost=1)),
        lambda: lead.update(unpriced),
        lambda: lead.update(fallbacks=[unpriced]),
        lambda: lead.spawn(unpriced),
        lambda: lead.stream("Go.", route=unpriced),
        lambda: setattr(earlier, "limits", Limits(cost=1)),
    ):
        with pytest.raises(StateError, match="no price is known"):
            refused()
    loose.limits = Limits(cost=1)
    with pytest.raises(StateError, match="no price is known"):
        await earlier.ask("Go.")
    assert (lead.state.version, server.requests) == (1, [])


@pytest.mark.parametrize(("cycle", "requests"), [("a", 5), ("ab", 10), ("abc", 15)])
async def test_the_same_calls_with_the_same_results_are_a_loop(cycle, requests):
    steps, heard = count(), []
    script = Script(then=lambda seen: Scripted(cycle[next(steps) % len(cycle)]))
    async with script.team() as team:
        team.subscribe(heard.append, LoopDetected)
        with pytest.raises(LimitError, match="loop"):
            await team.spawn("mock").ask("Go.")
    assert (len(script.requests), [set(event.tools) for event in heard]) == (requests, [set(cycle)])


async def test_endless_text_is_a_loop_unless_repeats_are_allowed():
    async with Script(then="I will now try that once more. " * 400).team() as team:
        with pytest.raises(LimitError, match="same text"):
            await team.spawn("mock").ask("Go.")
        assert (
            await team.spawn("mock", limits=Limits(repeats=None)).ask("Go.")
        ).stop_reason == "end"


async def test_a_long_table_is_not_a_loop():
    table = "".join(f"| row {n} | {'-' * 300} |\n" for n in range(300))
    async with Script(table).team() as team:
        assert (await team.spawn("mock").ask("Go.")).text == table


@pytest.mark.parametrize("limits", [Limits(turns=2), Limits(tokens=30)])
async def test_a_follow_up_gets_only_what_is_left_of_its_childs_limits(spawn, server, limits):
    lead = spawn(subagents=[Subagent("aide", "Helps.", limits=limits)])
    again = Call("task_followup", {"task_id": "aide-1", "prompt": "More."})
    server.script(Call("task", {"subagent": "aide", "prompt": "Go."}), "one", again, "two", again)
    await lead.ask("Go.")
    assert [result.outcome for result in results_in(lead.history)] == ["ok", "ok", "error"]


@pytest.mark.parametrize("limits", [Limits(turns=0), Limits(tokens=0)])
async def test_refused_prompts_do_not_pile_up_and_proceed_takes_the_last(team, limits):
    agent = team.spawn("mock", limits=limits)
    for prompt in ("Refund 7.", "Refund 7, please."):
        with pytest.raises(LimitError) as caught:
            await agent.ask(prompt)
    assert (agent.history, caught.value.reply.text) == ((), "")
    agent.limits = Limits()
    assert (await agent.proceed()).text == "[mock] Refund 7, please."
