import socket
import sys

import anyio
import pytest

from retinue import Retinue, RuntimeState, StateError
from retinue.redis import RedisKeys
from support.databases import PASSWORD, redis_server  # noqa: F401

pytestmark = pytest.mark.real

STATE = RuntimeState(runtime_id="a", session_id="acme", provider="openai", model="m")


@pytest.fixture
def redis(redis_server):  # noqa: F811
    return redis_server


@pytest.fixture
def client(redis):
    with redis.client() as client:
        client.flushall()
        client.config_resetstat()
        yield client


def look_ups(client):
    return client.info("commandstats").get("cmdstat_get", {}).get("calls", 0)


async def test_a_rotated_key_is_used_with_no_restart(redis, client, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url("openai"))
    with RedisKeys(redis.url, cache_seconds=0.05) as keys:
        async with Retinue(keys=[keys, lambda provider, state: "next-source"]) as team:
            agent = team.spawn("openai")
            for key in ("", "first", "second\n"):
                client.set("retinue:key:openai", key)
                await anyio.sleep(0.06)
                await agent.ask("hi")
    assert [seen.key for seen in server.requests] == ["next-source", "first", "second"]


@pytest.mark.parametrize(("cache_seconds", "expected"), [(0, 2), (60, 1)])
async def test_many_agents_share_one_look_up(redis, client, cache_seconds, expected):
    client.set("retinue:key:openai", "shared")
    found = []

    async def ask():
        found.append(await keys("openai", STATE))

    with RedisKeys(redis.url, cache_seconds=cache_seconds) as keys:
        with anyio.move_on_after(0):
            await ask()
        client.client_pause(100)
        async with anyio.create_task_group() as group:
            for _ in range(200):
                group.start_soon(ask)
        await ask()
    assert (found, look_ups(client)) == (["shared"] * 201, expected)


async def test_the_others_get_their_key_when_the_first_asker_is_cancelled(redis, client):
    client.set("retinue:key:openai", "shared")

    async def impatient():
        with anyio.move_on_after(0.03):
            await keys("openai", STATE)

    with RedisKeys(redis.url, timeout=5) as keys:
        client.client_pause(100)
        async with anyio.create_task_group() as group:
            group.start_soon(impatient)
            await anyio.sleep(0.01)
            assert await keys("openai", STATE) == "shared"


async def test_tenants_have_their_own_keys(redis, client):
    client.mset({"keys:acme:openai": "acmes", "keys:other:openai": "others"})
    other = RuntimeState(runtime_id="b", session_id="other", provider="openai", model="m")
    with RedisKeys(redis.url, name="keys:{session_id}:{provider}") as keys:
        assert [await keys("openai", state) for state in (STATE, other)] == ["acmes", "others"]
        assert await keys("gemini", STATE) is None
    with RedisKeys(
        redis.url, name=lambda _, s: {"a": "keys:acme:openai"}.get(s.runtime_id)
    ) as keys:
        assert [await keys("openai", state) for state in (STATE, other)] == ["acmes", None]


async def test_redis_can_hold_the_preferred_provider(redis, client):
    with RedisKeys(redis.url, cache_seconds=0) as keys:
        assert await keys.preferred_provider() is None
        client.set("retinue:provider", "gemini:flash")
        assert await keys.preferred_provider() == "gemini:flash"


async def test_a_value_that_is_not_text_is_passed_over(redis, client):
    client.lpush("retinue:key:openai", "a list")
    client.mset({"retinue:key:gemini": b"\xff", "retinue:key:groq": "fine"})
    with RedisKeys(redis.url) as keys:
        found = [await keys(name, STATE) for name in ("openai", "gemini", "groq")]
    assert found == [None, None, "fine"]


async def test_an_outage_gives_none_and_one_warning_until_redis_is_back(redis, client, caplog):
    with RedisKeys(redis.url, cache_seconds=0) as keys:
        client.set("retinue:key:openai", "before")
        assert await keys("openai", STATE) == "before"
        redis.stop()
        try:
            assert [await keys("openai", STATE) for _ in range(3)] == [None] * 3
        finally:
            redis.start()
        client.set("retinue:key:openai", "after")
        assert await keys("openai", STATE) == "after"
    assert len(caplog.records) == 1
    assert PASSWORD not in caplog.text + repr(keys)


async def test_a_silent_server_is_waited_for_once(redis):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        with RedisKeys(f"redis://127.0.0.1:{silent.getsockname()[1]}", timeout=0.05) as keys:
            assert [await keys(name, STATE) for name in ("openai", "gemini")] == [None, None]
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


@pytest.mark.parametrize(
    "options",
    [
        {"url": "http://:planted@127.0.0.1"},
        {"url": "redis://:planted/x@127.0.0.1"},
        {"url": "redis://:planted@127.0.0.1?nonsense=1"},
        {"url": None},
        {"name": "one-key-for-every-vendor"},
        {"name": "{tenant}:{provider}"},
        {"cache_seconds": -1},
        {"timeout": 0},
    ],
)
def test_bad_settings_are_refused_without_quoting_the_password(redis, options):
    with pytest.raises(StateError) as caught:
        RedisKeys(**{"url": redis.url, **options})
    assert (caught.value.code, caught.value.__context__) == ("keys.invalid", None)
    assert "planted" not in str(caught.value)


def test_a_missing_client_gives_the_install_command(redis, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(StateError, match=r'pip install "\.\[redis\]"'):
        RedisKeys(redis.url)
