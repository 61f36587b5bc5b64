"""Guarantees 5 and 8, on seeded random trees with random cancellations and failures."""

import random
from collections import Counter, defaultdict
from contextlib import suppress

import anyio
import pytest

from retinue import LimitError, Limits, ProviderError, Retinue, Retry, Subagent, Usage
from retinue import events as ev
from support.vendors import WIRES, Call, Fail, Say
from support.waiting import of_type, results_in, until


def definitions(rng, depth):
    limits = rng.choice([None, Limits(tokens=rng.randint(20, 150)), Limits(steps=2)])
    below = definitions(rng, depth - 1) if depth else []
    return [Subagent("helper", "Helps.", subagents=below, limits=limits)]


def answer(rng, seen):
    roll = rng.random()
    if roll < 0.12:
        return Fail(rng.choice([400, 503]))
    if roll < 0.2:
        return Say(["a", "b"], **{rng.choice(["cut_after", "error_after"]): rng.randint(0, 1)})
    if seen.tools and len(seen.results) < 3 and roll < 0.85:
        calls = [
            Call("task", {"subagent": "helper", "prompt": "Go.", "background": rng.random() < 0.4})
            for _ in range(rng.randint(1, 3))
        ]
        managing = Call(rng.choice(["task_wait", "task_cancel"]), {"task_id": "helper-1"})
        return [*calls, managing] if seen.results else calls
    return Say(["a", "b"], delay=rng.choice([0, 0.002]))


@pytest.mark.parametrize("seed", range(12))
async def test_any_tree_keeps_its_accounts_and_leaves_nothing(server, seed):
    rng, server_rng, events, agents = random.Random(seed), random.Random(-seed), [], {}
    server.respond = lambda seen: answer(server_rng, seen)

    def meddle(event):
        events.append(event)
        if isinstance(event, ev.AgentSpawned):
            agents[event.runtime_id] = team.agents[event.runtime_id]
        if team.agents and rng.random() < 0.01:
            rng.choice(list(team.agents.values())).cancel()

    async with Retinue(retry=Retry(base_delay=0)) as team:
        tasks_before = {task.id for task in anyio.get_running_tasks()}
        team.subscribe(meddle)
        wire, budget = rng.choice(WIRES), Limits(tokens=rng.choice([100, 400, 900]))
        lead = team.spawn(
            wire, base_url=server.url(wire), subagents=definitions(rng, 2), limits=budget
        )
        for _ in range(3):
            with suppress(ProviderError, LimitError):
                await lead.ask("Go.")
        await lead.close()
        assert not team.agents
        await until(lambda: not server.active)
        await until(lambda: {task.id for task in anyio.get_running_tasks()} <= tasks_before)

    spent, closed = defaultdict(Usage), set()
    for event in events:
        lineage = [agents[event.runtime_id]]
        while lineage[-1].state.parent_id:
            lineage.append(agents[lineage[-1].state.parent_id])
        for member in lineage:
            assert member.id not in closed
            if isinstance(event, ev.ApiResponse | ev.ApiError):
                spent[member.id] += event.usage
            if isinstance(event, ev.ApiRequest) and member.limits.tokens:
                assert spent[member.id].total_tokens < member.limits.tokens
        if isinstance(event, ev.AgentClosed):
            closed.add(event.runtime_id)
    assert closed == agents.keys()
    for id, agent in agents.items():
        assert agent.tree_usage == spent[id]
        assert len(results_in(agent.history)) == sum(
            len(message.calls) for message in agent.history
        )
    called, returned = (
        Counter(e.call_id for e in of_type(events, kind))
        for kind in (ev.ToolCalled, ev.ToolReturned)
    )
    assert called == returned
    assert len(of_type(events, ev.ApiRequest)) == lead.tree_usage.requests
