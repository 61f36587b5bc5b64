"""SIGKILL at seeded points in a tree of agents. RETINUE_KILL_POINTS says at how many."""

import json
import os
import random
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import pytest

from retinue import Retinue, StateError, StoreError
from retinue.events import ToolCalled, ToolReturned
from support.vendors import WIRES, Call

from . import crew

POINTS = int(os.environ.get("RETINUE_KILL_POINTS", "4"))

HOLDER = """
import sys, anyio
from retinue import Retinue

async def main():
    async with Retinue(store=sys.argv[1]) as team:
        await team.spawn("mock", runtime_id="held").ask("hi")
        print("ready", flush=True)
        sys.stdin.read()

anyio.run(main)
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"  # the killed processes take turns with trio


@contextmanager
def python(*arguments):
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, *arguments], **pipes) as process:
        yield process


@pytest.fixture(scope="module")
def kill_at():
    with python(crew.__file__) as parent:
        events = int(parent.stdout.readline())

        def kill_at(point, store, folder):
            chance = random.Random(point)
            order = dict(
                store=str(store),
                folder=str(folder),
                event=int(events * chance.random()) if point else 0,
                delay=chance.uniform(0, 0.01) if point % 3 != 2 else 0,
                backend=chance.choice(["asyncio", "trio"]),
            )
            print(json.dumps(order), file=parent.stdin, flush=True)
            assert int(parent.stdout.readline()) == -signal.SIGKILL

        yield kill_at


def respond(seen):
    if not seen.system:
        return "valid"
    turns = [(turn.texts, bool(turn.calls)) for turn in seen.conversation.turns]
    answer = crew.answer_to(seen.system, turns)
    return answer if isinstance(answer, str) else [Call(*call) for call in answer]


def route(server, wire):
    return dict(provider=wire, base_url=server.url(wire), api_key="test-key")


async def recover(team, folder):
    try:
        await team.restore("lead", **crew.equipment(folder))
    except StoreError as error:
        assert error.code == "store.unknown"
        assert crew.lines_of(folder / "effects") == []
        crew.spawn_crew(team, folder)


async def finish(team, folder):
    for name in ("lead", "clerk"):
        try:
            await team.agents[name].proceed()
        except StateError as error:
            assert error.code == "turn.finished"
    await crew.do_jobs(team, folder)
    await team.agents["lead"].ask("Resume any background task.")
    await crew.wait_for_tasks(team)
    await team.agents["lead"].ask("Read their reports.")


def said(*agents):
    return [message.text for agent in agents for message in agent.history]


@pytest.mark.parametrize("point", range(POINTS))
async def test_a_kill_loses_no_answer_and_repeats_no_effect(
    place, kill_at, point, tmp_path, server, team
):
    kill_at(point, place.location, tmp_path)
    server.respond, events = respond, []
    async with Retinue(store=place.location) as heir:
        heir.subscribe(events.append, ToolCalled, ToolReturned)
        await recover(heir, tmp_path)
        lead, clerk = heir.agents["lead"], heir.agents["clerk"]
        assert set(crew.lines_of(tmp_path / "answers")) <= set(said(lead, clerk))
        for agent in heir.agents.values():
            for wire in WIRES:  # the server refuses what a vendor would
                await team.spawn(wire, history=agent.history, **route(server, wire)).ask("Valid?")
            agent.update(**route(server, WIRES[point % len(WIRES)]))
        await finish(heir, tmp_path)

    effects = Counter(crew.lines_of(tmp_path / "effects"))
    assert set(effects.values()) == {1}
    calls = {(e.runtime_id, e.call_id): e for e in events if isinstance(e, ToolCalled)}
    failed = [e for e in events if isinstance(e, ToolReturned) and e.outcome != "ok"]
    assert {(e.name, e.outcome) for e in failed} <= {
        ("pay", "interrupted"),
        ("sign", "interrupted"),
    }
    unknown = {calls[e.runtime_id, e.call_id].arguments["bill"] for e in failed}
    assert effects.keys() | unknown == crew.all_bills()
    reports = [message.text.split("\n")[1] for message in lead.history if message.note == "task"]
    assert sorted(reports) == [f"done {job}.far" for job in crew.JOBS]
    assert {f"done {job}{end}" for job in crew.JOBS for end in ("", ".clerk")} <= {
        *said(lead, clerk)
    }


async def test_another_process_is_refused_and_a_dead_one_does_not_block(place, fails, tmp_path):
    with python("-c", HOLDER, place.location) as holder:
        assert holder.stdout.readline() == "ready\n"
        async with place.team() as team:
            with fails("store.busy"):
                await team.restore("held")
            holder.kill()
            holder.wait()
            assert len((await team.restore("held")).history) == 2
    async with place.team():
        pass
    assert list(tmp_path.glob("*-owner-*")) == []
