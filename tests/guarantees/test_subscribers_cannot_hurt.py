"""Guarantee 6."""

import asyncio
import gc

import anyio
import pytest

from retinue import Retinue, StateError
from retinue.events import AgentClosed, EventsDropped, StateChanged, TextDelta, TurnFinished
from retinue.testing import Script
from support.waiting import until


async def test_sync_subscribers_run_in_order_past_one_that_raises(team, caplog):
    agent, order = team.spawn("mock"), []
    for n in range(20):
        (team, agent)[n % 2].subscribe(
            lambda event, n=n: order.append(n) or 1 / (n - 3), TurnFinished
        )
    gc.collect()
    assert (await agent.ask("Hi")).stop_reason == "end"
    assert order == list(range(20))
    assert caplog.text.count("ZeroDivisionError:") == 1


async def test_raw_receivers_run_in_order_past_one_that_raises(team):
    agent, order = team.spawn("mock"), []
    for n in range(20):
        team.registry.changed.connect(
            lambda id, event, n=n: order.append(n) or 1 / (n - 3), weak=False
        )
    agent.update(model="other")
    assert order == list(range(20))


async def test_an_async_subscriber_gets_events_in_order_past_its_own_failures(team, events):
    heard = []

    async def listen(event):
        await anyio.sleep(0)
        heard.append(event)
        raise RuntimeError

    team.subscribe(listen)
    await team.spawn("mock").ask("one two three")
    await until(lambda: len(heard) == len(events))
    assert heard == events


async def test_a_stuck_subscriber_stalls_nothing_and_is_told_of_its_losses():
    stuck, heard, words = anyio.Event(), [], 12_000

    async def listen(event):
        await stuck.wait()
        heard.append(event)

    async with Script(" ".join(map(str, range(words)))).team() as team:
        team.subscribe(listen, TextDelta)
        await team.spawn("mock").ask("Count.")
        stuck.set()
    *kept, notice = heard
    assert isinstance(notice, EventsDropped)
    assert [int(event.text) for event in kept] == list(range(words - notice.count))


async def test_nothing_arrives_after_unsubscribing(team):
    agent, heard = team.spawn("mock"), []

    async def queued(event):
        heard.append(event)

    team.subscribe(lambda event: [end() for end in ends], StateChanged)
    ends = [team.subscribe(heard.append), agent.subscribe(heard.append)]
    with team.subscribe(queued):
        agent.update(model="other")
    await agent.ask("Hi")
    await anyio.wait_all_tasks_blocked()
    assert heard == []


async def test_an_update_from_a_thread_reaches_an_async_subscriber(team):
    agent, heard = team.spawn("mock"), anyio.Event()

    async def listen(event):
        heard.set()

    agent.subscribe(lambda event: listen(event), StateChanged)
    await anyio.to_thread.run_sync(lambda: agent.update(model="other"))
    await until(heard.is_set)


async def test_an_agents_subscriber_hears_descendants_only_with_tree(team):
    lead, own, tree = team.spawn("mock"), [], []
    lead.subscribe(own.append, TurnFinished)
    lead.subscribe(tree.append, TurnFinished, tree=True)
    grandchild = lead.spawn().spawn()
    for agent in (lead, grandchild, team.spawn("mock")):
        await agent.ask("Hi")
    assert [event.runtime_id for event in own] == [lead.id]
    assert [event.runtime_id for event in tree] == [lead.id, grandchild.id]


async def test_async_subscribers_hear_the_teams_last_events():
    heard = []

    async def listen(event):
        await anyio.sleep(0.01)
        heard.append(event.runtime_id)

    async with Retinue() as team:
        team.subscribe(listen, AgentClosed)
        team.spawn("mock", runtime_id="a").spawn(runtime_id="b")
    assert heard == ["b", "a"]


async def test_swapped_arguments_are_refused(team):
    with pytest.raises(StateError, match="function first"):
        team.subscribe(TextDelta, print)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_update_from_a_bare_callback_reaches_an_async_subscriber(team, anyio_backend):
    agent, heard = team.spawn("mock"), []

    async def listen(event):
        heard.append(event)

    agent.subscribe(listen)
    asyncio.get_running_loop().call_soon(agent.update, "mock:other")
    await until(lambda: heard)
