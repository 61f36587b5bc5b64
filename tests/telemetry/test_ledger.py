import pytest

from retinue import ProviderError, Route, Usage
from retinue_telemetry import EventLog, UsageLedger, read_log
from support.vendors import Fail, Say


def tokens(totals):
    return {key: usage.total_tokens for key, usage in totals.items()}


async def test_usage_adds_up_along_every_dimension_and_again_from_a_log(
    team, server, spawn, tmp_path
):
    server.script(*(Say("ok", usage=(n - 1, 1)) for n in (10, 200, 3000, 40000)))
    with UsageLedger(team) as ledger, EventLog(team, tmp_path / "log"):
        lead = spawn("openai-chat:a", runtime_id="lead", metadata={"tenant": "acme"})
        child = lead.spawn(model="b", runtime_id="child")
        grandchild = child.spawn(runtime_id="grandchild", metadata={"tenant": ["x"]})
        other = spawn("anthropic:a", runtime_id="other")
        for agent in (lead, child, grandchild, other):
            await agent.ask("hi")
        await child.close()

    for counted in (ledger, UsageLedger().add(read_log(tmp_path / "log"))):
        assert tokens(counted.by_agent()) == dict(lead=10, child=200, grandchild=3000, other=40000)
        assert tokens(counted.by_subtree()) == dict(
            lead=3210, child=3200, grandchild=3000, other=40000
        )
        assert tokens(counted.by_session()) == dict(lead=3210, other=40000)
        assert tokens(counted.by_provider()) == {"openai-chat": 3210, "anthropic": 40000}
        assert tokens(counted.by_model()) == {
            "openai-chat:a": 10,
            "openai-chat:b": 3200,
            "anthropic:a": 40000,
        }
        assert list(tokens(counted.by_metadata("tenant")).items()) == [
            ("acme", 210),
            (["x"], 3000),
            (None, 40000),
        ]
        assert counted.by_subtree()["lead"] == lead.tree_usage
        assert counted.total.cost == pytest.approx(43.21)


async def test_failed_requests_and_fallbacks_count_where_they_went(team, server, spawn):
    spare = Route.of("anthropic:spare", base_url=server.url("anthropic"), api_key="test-key")
    server.script(Fail(503), Fail(503), Say(["a", "b"], usage=(70, 9), cut_after=1))
    with UsageLedger(team) as ledger, pytest.raises(ProviderError):
        await (agent := spawn("openai-chat:first", fallbacks=[spare])).ask("hi")
    by_model = ledger.by_model()
    assert by_model["openai-chat:first"].requests == 2
    assert by_model["anthropic:spare"].input_tokens == 70
    assert ledger.total == agent.usage


async def test_a_late_ledger_on_an_agent_knows_its_subtree_and_no_more(team):
    root = team.spawn("mock", metadata={"tenant": "acme"})
    middle = root.spawn()
    leaf = middle.spawn()
    with UsageLedger(middle) as ledger:
        await root.ask("not counted")
        usage = (await leaf.ask("counted")).usage
    assert ledger.by_subtree() == {middle.id: usage, leaf.id: usage}
    assert ledger.by_metadata("tenant") == {"acme": usage}


async def test_draining_starts_a_new_period(team):
    agent = team.spawn("mock", metadata={"tenant": "acme"})
    with UsageLedger(team) as ledger:
        first = await agent.ask("one")
        period = ledger.drain()
        assert ledger.total == Usage()
        second = await agent.ask("two words")
    assert period.total == first.usage
    assert ledger.by_metadata("tenant") == {"acme": second.usage}
