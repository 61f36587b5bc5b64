import gc
import tracemalloc

import anyio
import msgspec
import pytest

from retinue import Limits, ProviderError, Reply, Route, Subagent
from retinue.events import AgentClosed, AgentSpawned, TextDelta, ToolCalled
from retinue.testing import Call, Script
from support import vendors
from support.waiting import of_type, results_in, until

SCOUT = Subagent("scout", "Looks things up.", instructions="scout")


def task(prompt="Look.", subagent="scout", **more):
    return Call("task", {"subagent": subagent, "prompt": prompt, **more})


def play(lead, scout):
    """A script in which the lead takes its steps in order, and scouts answer by a function."""
    steps = iter(lead)
    return Script(then=lambda seen: scout(seen) if seen.system == "scout" else next(steps, "done"))


def reports(agent):
    return [message.text for message in agent.history if message.note == "task"]


async def test_tasks_run_in_parallel_each_with_its_own_state_and_history(spawn, server):
    def grep(): ...

    def deploy(): ...

    route = Route.of("gemini", base_url=server.url("gemini"), api_key="scouts")
    lead = spawn(tools=[deploy], subagents=[Subagent("scout", "Looks.", model=route, tools=[grep])])
    calls = [vendors.Call("task", {"subagent": "scout", "prompt": prompt}) for prompt in "ab"]
    server.script(calls)
    server.respond = lambda seen: vendors.Say(
        f"saw {seen.prompt}", hang_after=0 if seen.key == "scouts" else None
    )
    async with lead.stream("Go.") as turn:
        await until(lambda: len(server.requests) == 3)
        server.release()
        heard = [event async for event in turn]
    assert sorted((s.key, s.texts, s.tools) for s in server.requests[1:3]) == [
        ("scouts", [p], ["grep"]) for p in "ab"
    ]
    assert server.requests[3].results == ["saw a", "saw b"]
    spawned = of_type(heard, AgentSpawned)
    assert {e.call_id for e in spawned} == {e.call_id for e in of_type(heard, ToolCalled)}
    assert {e.runtime_id for e in of_type(heard, TextDelta) if e.parent_id} == {
        e.runtime_id for e in spawned
    }
    assert (lead.usage.requests, lead.tree_usage.requests, lead.tree_usage.input_tokens) == (
        2,
        4,
        40,
    )
    assert (len(of_type(heard, AgentClosed)), lead.children) == (2, ())


async def test_text_leaves_out_the_subagents():
    script = play([task()], lambda seen: "scouted")
    async with script.team() as team, team.spawn("mock", subagents=[SCOUT]).stream("Go.") as turn:
        assert [text async for text in turn.text()] == ["done"]


async def test_a_child_inherits_the_route_and_identity_but_no_tools_or_history(team):
    lead = team.spawn(
        "anthropic",
        api_key="k",
        session_id="s",
        metadata={"tenant": "t"},
        history=[{"role": "user", "content": "Hi"}],
    )
    child = lead.spawn("haiku", metadata={"role": "r"})
    assert (child.state.auth, child.state.session_id, child.state.parent_id) == (
        lead.state.auth,
        "s",
        lead.id,
    )
    assert (child.metadata, child.history, lead.children) == (
        {"tenant": "t", "role": "r"},
        (),
        (child,),
    )
    assert "haiku" in child.state.model
    child.update(model="other")
    assert "sonnet" in lead.state.model


async def test_a_subagent_can_start_from_a_copy_of_the_history_and_return_a_type():
    class Finding(msgspec.Struct):
        turns: int

    scout = Subagent("scout", "Looks.", instructions="scout", inherit_history=True, output=Finding)
    async with play(
        [task()], lambda seen: f'```json\n{{"turns": {len(seen.messages)}}}\n```'
    ).team() as team:
        lead = team.spawn("mock", subagents=[scout])
        await lead.ask("Go.")
    assert results_in(lead.history)[0].text == '{"turns":4}'


async def test_a_bad_task_is_an_error_that_lists_the_choices():
    async with play(
        [[task(subagent="scoot"), task(" "), Call("task_wait", {"task_id": "x"})]], None
    ).team() as team:
        lead = team.spawn("mock", subagents=[SCOUT])
        await lead.ask("Go.")
        assert lead.children == ()
    wrong, empty, unknown = results_in(lead.history)
    assert "Choose from scout" in wrong.text and "empty" in empty.text and "no task" in unknown.text


@pytest.mark.parametrize("fails", [False, True])
async def test_a_background_result_arrives_once_at_the_next_turn(fails):
    go = anyio.Event()

    async def scout(seen):
        await go.wait()
        return ProviderError("auth", "Refused.") if fails else "found"

    async with play([task(background=True)], scout).team() as team:
        lead = team.spawn("mock", subagents=[SCOUT])
        await lead.ask("Start.")
        assert "scout-1" in results_in(lead.history)[0].text and len(lead.children) == 1
        go.set()
        await until(lambda: not lead.children)
        for prompt in ("Next.", "Again."):
            await lead.ask(prompt)
    [report] = reports(lead)
    assert (
        ("scout-1 failed" in report and "Refused." in report) if fails else report.endswith("found")
    )


async def test_the_model_can_list_wait_for_cancel_and_follow_up():
    async def scout(seen):
        if seen.messages[-1].text == "Hang.":
            await anyio.sleep_forever()
        return "+".join(message.text for message in seen.messages if message.role == "user")

    steps = [
        task("One.", background=True),
        task("Hang.", background=True),
        Call("task_wait", {"task_id": "scout-1"}),
        Call("task_wait", {"task_id": "scout-2", "seconds": 0.01}),
        Call("task_cancel", {"task_id": "scout-2"}),
        Call("task_followup", {"task_id": "scout-1", "prompt": "Two."}),
        Call("task_list"),
    ]
    async with play(steps, scout).team() as team:
        lead = team.spawn("mock", subagents=[SCOUT])
        await lead.ask("Go.")
        assert lead.children == ()
    *_, waited, timed_out, cancelled, followed, listed = [r.text for r in results_in(lead.history)]
    assert "finished" in waited and "still running" in timed_out and "cancelled" in cancelled
    assert followed == "One.+Two."
    assert listed == "scout-1 (finished): Two.\nscout-2 (cancelled): Hang."
    assert [report.split("\n")[0] for report in reports(lead)] == [
        "[Task scout-1 finished]",
        "[Task scout-2 cancelled]",
    ]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_delegating_again_and_again_keeps_memory_flat(anyio_backend):
    script = Script(then=lambda seen: task() if seen.messages[-1].text == "Go." else "done")
    async with script.team() as team:
        lead = team.spawn("mock", subagents=[SCOUT])

        async def held_after(times):
            for _ in range(times):
                await lead.ask("Go.")
                await lead.clear()
            script.requests.clear()
            gc.collect()
            return tracemalloc.get_traced_memory()[0]

        tracemalloc.start()
        try:
            before, after = await held_after(50), await held_after(200)
        finally:
            tracemalloc.stop()
    assert after - before < 200 * 100


async def test_map_is_bounded_and_returns_results_or_errors_in_order():
    peak = 0

    async def answer(seen):
        nonlocal peak
        peak = max(peak, len(lead.children))
        [message] = seen.messages
        await anyio.sleep(0.01 / (1 + int(message.text)))
        return ProviderError("auth", "No.") if message.text == "3" else message.text

    async with Script(then=answer).team() as team:
        lead = team.spawn("mock", limits=Limits(subagents=3))
        results = await lead.map(map(str, range(8)), concurrency=3)
        assert lead.children == ()
    assert [r.text if isinstance(r, Reply) else r.kind for r in results] == [
        *"012",
        "auth",
        *"4567",
    ]
    assert (peak, lead.tree_usage.requests) == (3, 8)


async def test_cancel_stops_a_map():
    script = Script(then=lambda seen: lead.cancel() or anyio.sleep_forever())
    async with script.team() as team:
        lead = team.spawn("mock")
        first, *rest = await lead.map(["a", "b", "c"], concurrency=1)
    assert (first.stop_reason, [error.code for error in rest]) == (
        "cancelled",
        ["task.cancelled"] * 2,
    )
