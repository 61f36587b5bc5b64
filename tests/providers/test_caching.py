"""Anthropic's cache needs marks, and a prefix whose bytes never change."""

from itertools import pairwise

import pytest

from retinue import Image
from support.vendors import Call, Say


@pytest.fixture
def anyio_backend():
    return "asyncio"


def look(at: str = "") -> list:
    """Take a picture."""
    return [at, Image(b"\x89PNG pixels")]


async def test_each_request_starts_with_the_bytes_of_the_last(spawn, server):
    call = {"id": "foreign.id", "function": {"name": "look"}}
    history = [{"role": "assistant", "tool_calls": [call]}]
    agent = spawn("anthropic", instructions="Be brief.", tools=[look], history=history)
    for turn in range(4):
        calls = [Call("look", {"at": f"{turn}{side}"}, id="same") for side in "lr"]
        server.script(Say("Looking.", thinking="Hm.", calls=calls), Say(["Seen.", ""][turn % 2]))
        await agent.ask("Go.")
    assert len(server.requests) == 8
    for earlier, later in pairwise(server.requests):
        assert later.raw.startswith(earlier.raw.removesuffix(b"]}]}"))
        assert later.raw.count(b"cache_control") == 2


async def test_the_part_that_agents_share_has_a_mark_of_its_own(spawn, server):
    await spawn("anthropic", instructions="Be brief.", tools=[look]).ask("Go.")
    await spawn("anthropic", tools=[look]).ask("Go.")
    await spawn("anthropic").ask("Go.")
    both, tools, bare = (seen.body for seen in server.requests)
    for marked in (both["system"][-1], tools["tools"][-1], both, tools, bare):
        assert marked["cache_control"] == {"type": "ephemeral"}


async def test_the_mark_can_be_changed_or_switched_off(spawn, server):
    hour = {"type": "ephemeral", "ttl": "1h"}
    agent = spawn("anthropic", instructions="Be brief.", params={"cache_control": hour})
    await agent.ask("Go.")
    body = server.requests[-1].body
    assert body["cache_control"] == body["system"][0]["cache_control"] == hour
    agent.update(params={"cache_control": False})
    await agent.ask("Go.")
    assert b"cache_control" not in server.requests[-1].raw
