"""Guarantee 5."""

import asyncio
import threading

import anyio
import pytest

from retinue import Retinue, StateError, Subagent, ToolContext, tool
from retinue.events import AgentClosed, AgentSpawned, Retrying
from support.vendors import Call, Fail, Say
from support.waiting import of_type, results_in, until

LEAF = Subagent("leaf", "Hangs.")
MIDDLE = Subagent("middle", "Delegates.", subagents=[LEAF])


def task(name, background=False):
    return Call("task", {"subagent": name, "prompt": name, "background": background})


def grow(seen):
    if seen.prompt == "leaf":
        return Say("never", hang_after=0)
    below = "leaf" if seen.prompt == "middle" else "middle"
    return [task(below), task(below, background=True)]


@pytest.mark.parametrize("how", ["cancel", "close", "leave"])
async def test_stopping_the_root_stops_the_whole_tree(team, spawn, server, events, how):
    lead = spawn(subagents=[MIDDLE])
    await lead.ask("Warm up.")
    tasks_before, server.respond = len(anyio.get_running_tasks()), grow
    async with lead.stream("Go.") as turn:
        await until(lambda: sum(seen.prompt == "leaf" for seen in server.requests) == 4)
        if how != "leave":
            await lead.close() if how == "close" else lead.cancel()
            [event async for event in turn]
    assert turn.reply.stop_reason == "cancelled"
    await until(lambda: not server.active and not lead.children)
    await until(lambda: len(anyio.get_running_tasks()) <= tasks_before)
    assert len(team.agents) == (how != "close")
    assert len(of_type(events, AgentSpawned)) - len(of_type(events, AgentClosed)) == len(
        team.agents
    )


async def test_cancel_between_turns_stops_background_children(spawn, server):
    lead = spawn(subagents=[LEAF])
    server.script(task("leaf", background=True))
    server.respond = lambda seen: grow(seen) if seen.prompt == "leaf" else "started"
    await lead.ask("Go.")
    await until(lambda: len(server.requests) == 3)
    lead.cancel()
    await until(lambda: not server.active and not lead.children)


async def test_leaving_the_team_ends_turns_that_other_tasks_await(server):
    server.respond, replies = grow, []

    async def ask():
        replies.append(await lead.ask("Go."))

    async with anyio.create_task_group() as group:
        with anyio.CancelScope() as scope:
            async with Retinue() as team:
                lead = team.spawn("openai", base_url=server.url("openai"), subagents=[MIDDLE])
                group.start_soon(ask)
                await until(lambda: len(server.requests) == 7)
                scope.cancel()
    assert ([reply.stop_reason for reply in replies], len(team.agents)) == (["cancelled"], 0)
    await until(lambda: server.connections == 0)


async def test_a_childs_failure_is_one_tool_error(spawn, server):
    lead = spawn(subagents=[LEAF])
    server.script(task("leaf"), Fail(401, "Bad key."))
    assert (await lead.ask("Go.")).text == "ok"
    [result] = results_in(lead.history)
    assert result.is_error and "Bad key." in result.text


async def test_a_sync_tool_is_abandoned_and_a_finished_one_is_remembered(spawn, server, wire):
    started, release = threading.Event(), threading.Event()

    def stuck():
        started.set()
        release.wait(30)

    async def quick():
        return "paid"

    agent = spawn(wire, tools=[stuck, quick])
    server.script([Call("stuck"), Call("quick")])
    async with agent.stream("Go."):
        await until(started.is_set)
    await agent.ask("What happened?")
    release.set()
    unknown, paid = server.requests[1].results
    assert "effect is unknown" in unknown and paid == "paid"


async def test_a_tool_may_close_its_own_agent(team, spawn, server):
    async def quit(context: ToolContext):
        await context.agent.close()

    agent = spawn(tools=[quit])
    server.script(Call("quit"))
    assert (await agent.ask("Go.")).stop_reason == "cancelled"
    assert not team.agents


async def test_closing_fails_the_turns_that_were_queued(spawn, server):
    agent = spawn()
    server.script(Say("never", hang_after=0))
    async with agent.stream("running"), agent.stream("queued") as queued:
        await until(lambda: server.requests)
        await agent.close()
        with pytest.raises(StateError, match="closed"):
            await anext(queued)


async def test_the_applications_own_scope_reaches_into_the_block():
    with anyio.move_on_after(0) as scope:
        async with Retinue():
            await anyio.sleep(10)
    assert scope.cancelled_caught


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("timeout", [None, 0.05])
async def test_an_asyncio_tool_finishes_its_cleanup(spawn, server, timeout, anyio_backend):
    log = []

    async def transfer(context: ToolContext):
        try:
            if timeout is None:
                context.agent.cancel()
            await asyncio.sleep(30)
        finally:
            await asyncio.sleep(0.01)
            log.append("rolled back")

    agent = spawn(tools=[tool(transfer, timeout=timeout)])
    server.script(Call("transfer"))
    await agent.ask("Go.")
    assert (log, results_in(agent.history)[0].outcome) == (["rolled back"], "interrupted")


@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_an_embedding_in_progress_is_stopped_too(spawn, server, how):
    agent = spawn()
    server.script(Fail(429, headers={"retry-after": "1"}))

    async def stop(event):
        await agent.close() if how == "close" else agent.cancel()

    agent.subscribe(stop, Retrying)
    with pytest.raises(StateError, match="cancelled or closed"):
        await agent.embed(["text"])
    assert len(server.requests) == 1


async def test_a_cancel_from_a_thread_while_idle_spares_the_next_turn(spawn):
    agent = spawn()
    (thread := threading.Thread(target=agent.cancel)).start()
    thread.join()
    assert (await agent.ask("Go.")).stop_reason == "end"
