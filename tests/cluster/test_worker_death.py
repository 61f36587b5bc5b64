import asyncio
import os
import signal
from collections import Counter

import anyio
import pytest

from cluster import kit
from cluster.nodes import add_node
from retinue.events import StateChanged, TurnFinished
from retinue_hosts.cluster import ClusterError
from support.waiting import results_in, until

pytestmark = pytest.mark.real

OPTIONS = {"workers": 2}


async def finish(agent, prompt, lost):
    try:
        return await agent.ask(prompt)
    except ClusterError as error:
        assert error.code == "worker.lost"
        lost.add(agent.id)
        return await agent.proceed()


async def test_200_conversations_are_whole_after_a_worker_is_killed(cluster, folder):
    first, second = await cluster.workers()
    assert first.node_id != second.node_id
    agents = await asyncio.gather(
        *(
            cluster.spawn("mock", runtime_id=f"a{n}", tools=["record", "hold"], subagents=["aide"])
            for n in range(200)
        )
    )
    assert all(70 < worker.agents < 130 for worker in await cluster.workers())
    # The kill finds them in a tool, in a request after a tool, and in a subagent's request.
    verbs = ("hold", "ponder", "delegate ponder")
    prompts = {
        agent: [f"record {agent.id}.0", f"{verbs[n % 3]} {agent.id}.1", f"record {agent.id}.2"]
        for n, agent in enumerate(agents)
    }
    lost = set()

    async def converse(agent):
        return [(await finish(agent, prompt, lost)).text for prompt in prompts[agent]]

    conversations = asyncio.gather(*map(converse, agents))
    await until(lambda: len(kit.notes(folder)) == 400, 60)
    os.kill(first.pid, signal.SIGKILL)
    await until(lambda: lost)
    (folder / "open").touch()

    assert await conversations == [[f"done {p}" for p in prompts[agent]] for agent in agents]
    assert lost == {agent.id for agent in agents if agent.worker == 0}
    assert Counter(kit.notes(folder)) == {
        f"a{n}.{turn}": 1 for n in range(200) for turn in range(3)
    }
    for agent in agents:
        history = await agent.history()
        assert [m.role for m in history] == ["user", "assistant", "tool", "assistant"] * 3
        assert [m.text for m in history[::4]] == prompts[agent]
        cut_short = agent.id in lost and prompts[agent][1].startswith("hold")
        assert (results_in(history)[1].outcome != "ok") == cut_short
    restarted, untouched = await cluster.workers()
    assert (restarted.pid != first.pid, untouched.pid) == (True, second.pid)


async def test_a_kill_at_no_chosen_moment_loses_and_repeats_nothing(cluster, folder):
    agents = await asyncio.gather(*(cluster.spawn("mock", tools=["record"]) for _ in range(100)))
    victim, lost = (await cluster.workers())[1], set()

    async def converse(number, agent):
        await anyio.sleep(number * 0.003)
        prompts = [f"record {agent.id}.{turn}" for turn in range(10)]
        for prompt in prompts:
            assert (await finish(agent, prompt, lost)).text == f"done {prompt}"
        assert [m.text for m in await agent.history() if m.role == "user"] == prompts

    conversations = asyncio.gather(*(converse(*pair) for pair in enumerate(agents)))
    await until(lambda: len(kit.notes(folder)) > 300, 60)
    os.kill(victim.pid, signal.SIGKILL)
    await conversations
    assert lost
    assert set(Counter(kit.notes(folder)).values()) == {1}


@pytest.mark.parametrize("moment", ["TurnStarted", "TurnFinished"])
async def test_proceed_finishes_a_turn_lost_at_its_very_start_or_end(cluster, folder, moment):
    agent = await cluster.spawn("mock", tools=["record"])
    heard = []
    await agent.subscribe(heard.append, TurnFinished)
    (folder / f"die-on-{moment}").touch()
    with pytest.raises(ClusterError, match=r"proceed\(\)"):
        async with agent.stream("record one") as turn:
            async for _ in turn:
                pass
    assert (await agent.proceed()).text == "done record one"
    assert kit.notes(folder) == ["one"]
    assert len(await agent.history()) == 4
    await agent.ask("say more")
    assert heard[-1].text == "done say more"


async def test_secrets_notes_and_subscriptions_outlive_a_worker(cluster, folder, server):
    agent = await cluster.spawn("openai", base_url=server.url("openai"), api_key="first-key")
    heard = []
    with await cluster.subscribe(heard.append, TurnFinished, StateChanged):
        await agent.steer("remember this")
        (folder / "die-on-StateChanged").touch()
        await agent.update(api_key="second-key")
        assert not (folder / "die-on-StateChanged").exists()
        server.script("Yes")
        await agent.ask("Well?")
    assert server.requests[-1].key == "second-key"
    assert "remember this" in server.requests[-1].texts[0]
    assert heard[-1].text == "Yes"


async def test_calls_fail_clearly_while_a_worker_cannot_restart(make_cluster, tmp_path):
    async with make_cluster(patience=8) as cluster:
        agent = await cluster.spawn("mock")
        (tmp_path / "broken").touch()
        await kit.kill(cluster, 0)
        with pytest.raises(ClusterError, match="has not come back") as caught:
            await agent.history()
        assert caught.value.code == "worker.unavailable"
        (tmp_path / "broken").unlink()
        assert (await agent.ask("say hello")).text == "done say hello"


async def test_a_worker_moves_to_another_node_when_its_own_dies(make_cluster, nodes, tmp_path):
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    doomed = add_node(nodes)
    only_there = NodeAffinitySchedulingStrategy(doomed.node_id, soft=False)
    await ray.remote(lambda: None).options(scheduling_strategy=only_there).remote()  # it is known
    there = {"scheduling_strategy": NodeAffinitySchedulingStrategy(doomed.node_id, soft=True)}
    async with make_cluster(actor_options=there) as cluster:
        assert (await cluster.workers())[0].node_id == doomed.node_id
        agent = await cluster.spawn("mock", tools=["record"])
        turn = asyncio.create_task(finish(agent, "ponder one", lost := set()))
        await until(lambda: kit.notes(tmp_path))
        nodes.remove_node(doomed, allow_graceful=False)
        await until(lambda: lost, 60)
        (tmp_path / "open").touch()
        assert (await turn).text == "done ponder one"
        assert kit.notes(tmp_path) == ["one"]
        assert (await cluster.workers())[0].node_id != doomed.node_id
