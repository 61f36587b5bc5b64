import asyncio
import threading
import weakref

import anyio
import pytest

from cluster import kit
from retinue import Bearer, LimitError, Limits, ProviderError, StateError, StoreError
from retinue.events import (
    AgentClosed,
    AgentSpawned,
    EventsDropped,
    StateChanged,
    TextDelta,
    TurnFinished,
    TurnStarted,
)
from retinue_hosts.cluster import ClusterError
from retinue_hosts.cluster.protocol import WINDOW
from support.vendors import MODELS, Fail, Say, embedding_of
from support.waiting import of_type, until

pytestmark = pytest.mark.real

OPTIONS = {"workers": 2}
LONG = "say " + "word " * (WINDOW * 4)


async def test_a_turn_runs_the_tools_picked_by_name(cluster, folder):
    agent = await cluster.spawn("mock", tools=["record"], name="ada", metadata={"tenant": 1})
    assert (await agent.ask("record one")).text == "done record one"
    assert (await agent.ask("tools")).text == "record"
    assert kit.notes(folder) == ["one"]
    assert (agent.name, agent.metadata, agent.usage.requests) == ("ada", {"tenant": 1}, 3)
    await agent.rewind()
    assert [m.role for m in await agent.history()] == ["user", "assistant", "tool", "assistant"]


async def test_typed_output_arrives_as_its_type(cluster):
    agent = await cluster.spawn("mock")
    assert (await agent.ask("judge", output=kit.Verdict)).output == kit.Verdict(7)


async def test_calls_on_one_agent_keep_their_order(cluster):
    agent = await cluster.spawn("mock")
    await asyncio.gather(*(agent.ask(f"say {n}") for n in range(30)))
    prompts = [m.text for m in await agent.history() if m.role == "user"]
    assert prompts == [f"say {n}" for n in range(30)]


async def test_errors_cross_the_network_as_themselves(cluster, server):
    agent = await cluster.spawn("openai", base_url=server.url("openai"), api_key="test-key")
    server.script(Fail(429))
    with pytest.raises(ProviderError) as caught:
        await agent.ask("Hello")
    assert type(caught.value) is ProviderError
    assert (caught.value.kind, caught.value.status) == ("rate_limit", 429)

    agent = await cluster.spawn("mock", tools=["record"], limits=Limits(steps=1))
    with pytest.raises(LimitError) as limit:
        await agent.ask("record one")
    assert limit.value.reply.usage.requests == 1
    await agent.set_limits(Limits(steps=5))
    assert (await agent.proceed()).text == "done record one"


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"tools": ["absent"]}, "tools.unknown"),
        ({"subagents": ["absent"]}, "subagents.unknown"),
        ({"tools": [kit.record]}, "tools.invalid"),
        ({"tools": "record"}, "tools.invalid"),
        ({"approver": print}, "update.unsupported"),
        ({"colour": "red"}, "update.unsupported"),
        ({"runtime_id": 3}, "runtimeId.missing"),
        ({"deps": threading.Lock()}, "cluster.unportable"),
    ],
)
async def test_a_bad_spawn_is_refused_and_leaves_nothing(cluster, options, code):
    before = len(await cluster.stored())
    with pytest.raises(StateError) as caught:
        await cluster.spawn("mock", **options)
    assert caught.value.code == code
    assert len(await cluster.stored()) == before


async def test_an_id_is_taken_until_its_agent_is_deleted(cluster):
    first = await cluster.spawn("mock", runtime_id="taken")
    await first.ask("say one")
    with pytest.raises(StoreError, match="already stored"):
        await cluster.spawn("mock", runtime_id="taken")
    assert await cluster.agent("taken") is first
    await first.close()
    with pytest.raises(StateError, match="is closed"):
        await first.ask("say two")
    again = await cluster.agent("taken")
    assert len(await again.history()) == 2
    await again.close()
    await cluster.delete("taken")
    with pytest.raises(StoreError, match="No stored agent"):
        await cluster.agent("taken")


async def test_a_stream_gives_every_event_in_order(cluster):
    agent = await cluster.spawn("mock")
    async with agent.stream(LONG) as turn:
        events = [event async for event in turn]
    assert (type(events[0]), type(events[-1])) == (TurnStarted, TurnFinished)
    assert "".join(e.text for e in of_type(events, TextDelta)) == turn.reply.text == f"done {LONG}"


async def test_a_slow_reader_slows_the_turn(cluster, server):
    agent = await cluster.spawn("openai", base_url=server.url("openai"), api_key="test-key")
    server.script(Say(["w "] * 20_000))
    made = []
    await agent.subscribe(made.append, TextDelta)
    async with agent.stream("Go") as turn:
        await until(lambda: len(made) > WINDOW)
        await anyio.sleep(1.5)
        assert len(made) < 10_000
        assert len([text async for text in turn.text()]) == 20_000


async def test_a_reader_can_queue_behind_its_own_stream(cluster, server):
    agent = await cluster.spawn("openai", base_url=server.url("openai"), api_key="test-key")
    server.script(Say(["w "] * 8000), "second")
    with anyio.fail_after(30):
        async with agent.stream("Go"):
            assert (await agent.ask("And?")).text == "second"


async def test_leaving_a_stream_cancels_the_turn(cluster, folder):
    agent = await cluster.spawn("mock", tools=["hold"])
    async with agent.stream("hold it") as turn:
        await until(lambda: kit.notes(folder))
    assert kit.notes(folder) == ["it", "cancelled it"]
    assert turn.reply.stop_reason == "cancelled"


async def test_a_stream_raises_a_bad_prompt_on_entry(cluster):
    agent = await cluster.spawn("mock")
    with pytest.raises(StateError, match="prompt is empty"):
        async with agent.stream(" "):
            pytest.fail("entered")


@pytest.mark.parametrize("how", ["task", "scope"])
async def test_cancelling_the_caller_cancels_the_remote_turn(cluster, folder, how):
    agent = await cluster.spawn("mock", tools=["hold"])
    scope = anyio.CancelScope()

    async def ask():
        with scope:
            await agent.ask("hold it")

    task = asyncio.create_task(ask())
    await until(lambda: kit.notes(folder))
    (task if how == "task" else scope).cancel()
    await asyncio.wait([task])
    assert kit.notes(folder) == ["it", "cancelled it"]
    assert (await agent.ask("say more")).stop_reason == "end"


async def test_cancel_reaches_subagents(cluster, folder):
    agent = await cluster.spawn("mock", subagents=["aide"])
    turn = asyncio.create_task(agent.ask("delegate hold it"))
    await until(lambda: kit.notes(folder))
    [child] = await agent.children()
    assert child.name == "aide"
    await agent.cancel()
    assert (await turn).stop_reason == "cancelled"
    assert kit.notes(folder) == ["it", "cancelled it"]
    assert await agent.children() == ()
    with pytest.raises(StateError, match="is closed"):
        await child.ask("say more")


async def test_steer_and_update_apply_in_the_middle_of_a_turn(cluster, folder):
    agent = await cluster.spawn("mock", tools=["hold"])
    changes = []
    await agent.subscribe(changes.append, StateChanged)
    turn = asyncio.create_task(agent.ask("hold it"))
    await until(lambda: kit.notes(folder))
    await agent.steer("be brief")
    assert await agent.update(model="other") == agent.state
    assert [change.changes["model"].new for change in changes] == ["other"]
    (folder / "open").touch()
    assert (await turn).model == "other"
    assert [m.text for m in await agent.history() if m.note == "steer"] == ["be brief"]


async def test_a_child_lives_with_its_root_and_spends_its_budget(cluster):
    root = await cluster.spawn("mock")
    children = [await root.spawn(name=f"child {n}") for n in range(6)]
    for child in children:
        await child.ask("say hello")
    assert list(await root.children()) == children
    assert {child.worker for child in children} == {root.worker}
    assert (root.usage.requests, root.tree_usage.requests) == (0, 6)
    await root.close()
    with pytest.raises(StateError, match="is closed"):
        await children[0].ask("say more")


async def test_subscribers_hear_what_they_chose_before_the_call_returns(cluster, caplog):
    agent, other = [await cluster.spawn("mock", subagents=["aide"]) for _ in range(2)]
    own, tree, everyone, slow = [], [], [], []

    async def hear_slowly(event):
        await anyio.sleep(0.01)
        slow.append(event)

    await agent.subscribe(lambda event: 1 / 0, TurnStarted)
    await agent.subscribe(own.append, TurnFinished)
    await agent.subscribe(tree.append, AgentSpawned, TurnFinished, AgentClosed, tree=True)
    await agent.subscribe(hear_slowly, AgentSpawned, TurnFinished, AgentClosed, tree=True)
    with await cluster.subscribe(everyone.append, TurnFinished):
        await agent.ask("delegate say hello")
        await other.ask("say hello")
    await other.ask("say more")
    assert [event.runtime_id for event in own] == [agent.id]
    assert list(map(type, tree)) == [AgentSpawned, TurnFinished, AgentClosed, TurnFinished]
    assert len(everyone) == 3
    assert "A subscriber failed" in caplog.text
    await agent.close()
    assert (type(tree[-1]), tree[-1].runtime_id) == (AgentClosed, agent.id)
    await until(lambda: slow == tree)


async def test_events_that_nobody_wants_stay_on_the_worker(cluster, monkeypatch):
    from retinue_hosts.cluster.subscriptions import Subscribers

    arrived = []
    monkeypatch.setattr(Subscribers, "deliver", lambda self, heard: arrived.append(heard.event))
    agent, other = [await cluster.spawn("mock") for _ in range(2)]
    await agent.subscribe(print, TurnFinished)
    await agent.ask(LONG)
    await other.ask(LONG)
    assert list(map(type, arrived)) == [TurnFinished]


async def test_a_stalled_subscriber_stalls_no_turn_and_is_told_what_it_missed(cluster, server):
    agent = await cluster.spawn("openai", base_url=server.url("openai"), api_key="test-key")
    server.script(Say(["w "] * 12_000))
    go, heard = asyncio.Event(), []

    async def stall(event):
        await go.wait()
        heard.append(event)

    await agent.subscribe(stall, TextDelta)
    await agent.ask("Go")
    go.set()
    await until(lambda: of_type(heard[-1:], EventsDropped))
    assert len(heard) - 1 + heard[-1].count == 12_000


async def test_embed_and_models_use_the_agents_own_route(cluster, server):
    agent = await cluster.spawn("openai", base_url=server.url("openai"), api_key="test-key")
    vectors = await agent.embed(["one", "two"], model="text-embedding-3-small")
    assert vectors == [pytest.approx(embedding_of(text)) for text in ("one", "two")]
    assert sorted(await agent.models()) == sorted(MODELS["openai"])
    assert {seen.key for seen in server.requests} == {"test-key"}


async def test_compact_and_clear_are_stored_when_they_return(cluster):
    agent = await cluster.spawn("mock")
    for number in range(8):
        await agent.ask(f"say {number} " + "word " * 50)
    await agent.compact()
    history = await agent.history()
    assert (history[0].note, agent.usage.requests) == ("summary", 9)
    assert len((await cluster.export(agent.id))["history"]) == len(history) < 16
    await agent.clear()
    assert not await agent.history()
    assert not (await cluster.export(agent.id))["history"]


async def test_a_task_that_a_reader_awaits_can_queue_behind_its_stream(cluster, server):
    agent = await cluster.spawn("openai", base_url=server.url("openai"), api_key="test-key")
    server.script(Say(["w "] * 8000), "second")
    with anyio.fail_after(10):
        async with agent.stream("Go"):
            assert (await asyncio.create_task(agent.ask("And?"))).text == "second"


async def test_a_subscription_to_an_agent_that_has_ended_is_let_go(cluster, folder):
    agent = await cluster.spawn("mock", subagents=["aide"])
    turn = asyncio.create_task(agent.ask("delegate hold it"))
    await until(lambda: kit.notes(folder))
    [child] = await agent.children()
    await child.subscribe(subscriber := lambda event: None, TurnFinished)
    held = weakref.ref(subscriber)
    del subscriber
    (folder / "open").touch()
    await turn
    assert held() is None


async def test_a_subscriber_that_meets_a_cancelled_future_stops_nothing(make_cluster):
    (future := asyncio.Future()).cancel()
    async with make_cluster(patience=5) as cluster:
        agent = await cluster.spawn("mock")
        await agent.subscribe(lambda event: future.result(), TurnStarted)
        reply = await asyncio.wait_for(agent.ask("say hello"), 5)
    assert reply.text == "done say hello"


async def test_a_cancellation_of_the_applications_own_making_ends_the_call(cluster, server):
    async def token():
        raise asyncio.CancelledError  # as awaiting a cancelled future does

    agent = await cluster.spawn("openai", base_url=server.url("openai"), auth=Bearer(token))
    with anyio.fail_after(5), pytest.raises(ClusterError, match="raised CancelledError"):
        await agent.ask("Hello")
