import asyncio

import anyio
import pytest

from cluster import kit
from retinue import Bearer, LimitError, Limits, Route
from retinue.events import AgentClosed, AgentSpawned, TurnFinished
from support.proxy import Proxy
from support.vendors import Fail
from support.waiting import until

pytestmark = pytest.mark.real

OPTIONS = {"idle_seconds": 0.2}


async def test_an_idle_agent_is_unloaded_unseen_and_comes_back_the_same(cluster, folder):
    heard, own = [], []
    with await cluster.subscribe(heard.append, AgentSpawned, AgentClosed):
        agent = await cluster.spawn("mock", tools=["record"])
        await agent.subscribe(own.append, TurnFinished)
        await agent.ask("record one")
        await kit.unloaded(cluster)
        assert (await agent.ask("tools")).text == "record"  # and not the rest of Setup's
        assert len(await agent.history()) == 6
        assert len(own) == 2
        await kit.unloaded(cluster)
        assert list(map(type, heard)) == [AgentSpawned]
        await agent.close()
        assert list(map(type, heard)) == [AgentSpawned, AgentClosed]


async def test_a_running_turn_keeps_its_agent_loaded(cluster, folder):
    agent = await cluster.spawn("mock", tools=["hold"])
    turn = asyncio.create_task(agent.ask("hold it"))
    await anyio.sleep(1)
    (folder / "open").touch()
    assert (await turn).stop_reason == "end"
    assert kit.notes(folder) == ["it"]


async def test_a_background_child_keeps_its_tree_loaded(cluster, folder):
    agent = await cluster.spawn("mock", subagents=["aide"])
    await agent.ask("background hold it")
    await until(lambda: kit.notes(folder))
    await anyio.sleep(1)
    assert await kit.loaded(cluster) == 2
    (folder / "open").touch()
    await kit.unloaded(cluster)
    assert kit.notes(folder) == ["it"]
    await agent.ask("say more")
    assert any("finished" in m.text for m in await agent.history() if m.note == "task")


async def test_calls_that_meet_an_unloading_all_succeed(cluster):
    async def converse(number):
        agent = await cluster.spawn("mock")
        for _ in range(5):
            await anyio.sleep(0.2 + number * 0.004)
            assert (await agent.ask("say it")).stop_reason == "end"
        return len(await agent.history())

    assert await asyncio.gather(*map(converse, range(40))) == [10] * 40


async def test_the_handle_gives_back_key_headers_and_proxy_after_updates_too(cluster, server):
    with Proxy("user", "proxy-password") as proxy:
        agent = await cluster.spawn(
            "openai",
            base_url=server.url("openai"),
            api_key="first-key",
            headers={"x-tenant": "first"},
            proxy_url=proxy.url,
        )
        await kit.unloaded(cluster)
        server.script("one", Fail(503), "two")
        await agent.ask("Hello")
        spare = Route.of("gemini", base_url=server.url("gemini"), api_key="spare-key")
        await agent.update(
            "anthropic",
            base_url=server.url("anthropic"),
            api_key="second-key",
            headers={"x-tenant": "second"},
            fallbacks=[spare],
        )
        await kit.unloaded(cluster)
        assert (await agent.ask("Again")).text == "two"
        assert [(seen.key, seen.headers.get("x-tenant")) for seen in server.requests] == [
            ("first-key", "first"),
            ("second-key", "second"),
            ("spare-key", None),
        ]
        assert all(seen.port in proxy.upstream_ports for seen in server.requests)
    assert "-key" not in str(await cluster.export(agent.id))


async def test_a_child_keeps_its_own_secrets_and_tools(cluster, server):
    place = {"base_url": server.url("openai")}
    root = await cluster.spawn("openai", auth=Bearer(lambda: "root-token"), **place)
    child = await root.spawn(auth=Bearer("child-token"), tools=["record"])
    await kit.unloaded(cluster)
    server.script("one", "two")
    await child.ask("Hello")
    await root.ask("Hello")
    assert [(seen.key, seen.tools) for seen in server.requests] == [
        ("child-token", ["record"]),
        ("root-token", []),
    ]


async def test_proceed_keeps_the_output_and_deps_across_an_unloading(cluster, tmp_path):
    agent = await cluster.spawn(
        "mock", tools=["record"], limits=Limits(steps=1), deps=str(tmp_path)
    )
    await kit.unloaded(cluster)
    with pytest.raises(LimitError):
        await agent.ask("record one", output=kit.Verdict)
    await kit.unloaded(cluster)
    assert (await agent.proceed()).output == kit.Verdict(7)
    assert kit.notes(tmp_path) == ["one"]
