import json

import pytest

from retinue import MissingRuntimeStateError
from retinue_telemetry import Diagnostics
from support.vendors import Call, Fail


async def test_a_snapshot_is_masked_json_with_the_recent_past(team, server, spawn):
    def look() -> str:
        return diagnostics.snapshot(agent)["activity"]

    agent = spawn(name="lead", api_key="sk-0123456789abcdefwxyz", tools=[look])
    child = agent.spawn()
    with Diagnostics(agent, recent=2) as diagnostics:
        for model in "abc":
            agent.update(model=model)
        server.script(Fail(429), Call("look"), "done")
        await agent.ask("hi")
    snapshot = json.loads(json.dumps(diagnostics.snapshot(agent.id)))
    assert server.requests[-1].last_results == ["running look"]
    assert (snapshot["format"], snapshot["name"], snapshot["activity"]) == (1, "lead", "idle")
    assert snapshot["state"]["auth"]["key"] == "***wxyz"
    assert snapshot["state"]["version"] == 4
    assert [(change["version"], change["fields"]) for change in snapshot["changes"]] == [
        (3, {"model": {"old": "a", "new": "b"}}),
        (4, {"model": {"old": "b", "new": "c"}}),
    ]
    assert [error["status"] for error in snapshot["errors"]] == [429]
    assert (snapshot["retries"], snapshot["usage"]["requests"]) == (1, 3)
    assert snapshot["children"] == [child.id]


async def test_only_the_last_closed_agents_are_remembered(team):
    with Diagnostics(team, closed=1) as diagnostics:
        for id in ("old", "new"):
            await (agent := team.spawn("mock", runtime_id=id)).ask("hi")
            await agent.close()
    assert diagnostics.snapshot("new")["closed"]
    assert diagnostics.snapshot("new")["usage"]["requests"] == 1
    with pytest.raises(MissingRuntimeStateError):
        diagnostics.snapshot("old")
