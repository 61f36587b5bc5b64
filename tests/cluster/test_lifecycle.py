import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import anyio
import psutil
import pytest

from cluster import kit
from retinue import Retinue, StateError, StoreError
from retinue.events import AgentClosed
from retinue_hosts.cluster import Cluster, ClusterError
from support.waiting import until

pytestmark = pytest.mark.real

EXAMPLE = Path(__file__).with_name("example.py")


async def test_a_new_driver_reaches_a_stored_agent(make_cluster, postgres_url, server, tmp_path):
    closed = []
    async with make_cluster() as cluster:
        await cluster.subscribe(closed.append, AgentClosed)
        place = {"base_url": server.url("openai"), "api_key": "own-key"}
        await cluster.spawn("openai", runtime_id="keyed", tools=["record"], **place)
        busy = await cluster.spawn("mock", runtime_id="busy", tools=["hold"])
        turn = asyncio.create_task(busy.ask("hold it"))
        await until(lambda: kit.notes(tmp_path))
        [worker] = await cluster.workers()
    assert (await turn).stop_reason == "cancelled"
    assert {event.runtime_id for event in closed} == {"keyed", "busy"}
    await until(lambda: not psutil.pid_exists(worker.pid))
    with pytest.raises(StateError, match="async with Cluster"):
        await busy.ask("say more")

    async with make_cluster() as cluster:
        with pytest.raises(StoreError, match="secrets are never stored"):
            await cluster.agent("keyed")
        server.script("Hello")
        await (await cluster.agent("keyed", api_key="own-key")).ask("Hello")
        assert (server.requests[-1].key, server.requests[-1].tools) == ("own-key", ["record"])

        async with Retinue(store=postgres_url) as team:
            owner = await team.restore("busy", tools=[kit.hold])
            waiting = asyncio.create_task(cluster.agent("busy"))
            await anyio.sleep(1)
            assert not waiting.done()
            await owner.close()
        assert (await (await waiting).proceed()).text == "done hold it"


async def test_an_error_in_setup_is_raised_as_itself(make_cluster, tmp_path):
    (tmp_path / "broken").touch()
    with pytest.raises(kit.OwnError, match="the vault is shut"):
        async with make_cluster():
            pytest.fail("entered")


async def test_setup_can_own_resources_for_the_life_of_the_worker(make_cluster, tmp_path):
    async with make_cluster(setup=partial(kit.owning_setup, tmp_path)) as cluster:
        agent = await cluster.spawn("mock", tools=["record"])
        await agent.ask("record one")
    assert kit.notes(tmp_path) == ["opened", "one", "closed"]


def test_trio_and_a_missing_extra_are_explained(monkeypatch):
    async def enter():
        async with Cluster(store="agents.db"):
            pytest.fail("entered")

    monkeypatch.setitem(sys.modules, "ray", None)
    with ThreadPoolExecutor() as threads:
        with pytest.raises(StateError, match="needs asyncio"):
            threads.submit(anyio.run, enter, backend="trio").result()
        with pytest.raises(ClusterError, match=r'pip install "\.\[ray\]"'):
            threads.submit(anyio.run, enter).result()


async def test_a_file_is_refused_as_the_store_of_several_machines(make_cluster):
    with pytest.raises(StateError, match="use PostgreSQL"):
        async with make_cluster(store="agents.db"):
            pytest.fail("entered")


@pytest.mark.parametrize(
    "options",
    [
        {"store": None},
        {"workers": 0},
        {"setup": "setup"},
        {"idle_seconds": 0},
        {"actor_options": {"max_task_retries": 1}},
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(StateError):
        Cluster(**{"store": "agents.db", **options})


def test_the_example_starts_a_ray_that_keeps_to_this_machine(ray_address, tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_AUTH_MODE"}
    inherited["HOME"] = str(tmp_path)  # where Ray has never run
    with subprocess.Popen(
        [sys.executable, EXAMPLE], cwd=tmp_path, env=inherited, stdout=subprocess.PIPE, text=True
    ) as example:
        assert example.stdout.readline() == "[mock] Hello from ada\n"
        started = psutil.Process(example.pid).children(recursive=True)
        [raylet] = [process for process in started if process.name() == "raylet"]
        settings = raylet.environ()
        assert "--node_ip_address=127.0.0.1" in raylet.cmdline()
        assert settings["RAY_USAGE_STATS_ENABLED"] == "0"
        for own in ("HOME", "RAY_USAGE_STATS_REPORT_URL"):
            assert settings[own] != inherited[own]
        assert settings["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1:")
        assert (Path(settings["HOME"]) / "ray_bootstrap_config.yaml").exists()
        assert example.stdout.read().splitlines()[-1] == "After the crash: 4 messages"
    assert example.returncode == 0
    _, alive = psutil.wait_procs(started, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
