import json
import pickle
from pathlib import Path

import pytest

from retinue import StateError
from retinue.context import EditorContext
from retinue.testing import Script
from support.vendors import Call

WHOLE = {"open_files": ["a.py", "b.py"], "active_file": "a.py", "cursor": {"line": 3, "column": 1}}


@pytest.fixture
def editor():
    return EditorContext(open_files=[Path("a.py"), "b.py"], active_file="a.py", cursor=(3, 1))


def notes(agent):
    return [json.loads(m.text.partition("\n")[2]) for m in agent.history if m.note == "editor"]


async def test_it_is_sent_whole_once_and_then_as_changes(team, editor):
    agent, selection = team.spawn("mock", context=[editor]), 'say("é")\r\n\ud800'
    for change in (
        {},
        {"open_files": ["b.py", "a.py"]},
        {"selection": selection},
        {"selection": selection},
        {"open_files": ["b.py", "c.py"], "active_file": "c.py"},
        {},
    ):
        editor.update(**change)
        await agent.ask("go")
    whole, selected, moved = notes(agent)
    assert whole == WHOLE and selected["selection"].startswith(selection[:-1])
    assert moved == dict(
        opened=["c.py"], closed=["a.py"], active_file="c.py", cursor=None, selection=None
    )


async def test_a_change_never_comes_between_a_call_and_its_result(spawn, server, wire, editor):
    def move() -> str:
        editor.update(cursor=(9, 9))
        return "moved"

    server.script([Call("move", {}), Call("move", {})], "done")
    agent = spawn(wire, tools=[move], context=[editor])
    await agent.ask("go")
    order = [message.note or message.role for message in agent.history]
    assert order == ["user", "editor", "assistant", "tool", "editor", "assistant"]


@pytest.mark.parametrize("edit", ["rewind", "clear", "compact"])
async def test_it_is_sent_whole_again_once_the_history_has_lost_it(editor, edit):
    async with Script(" ".join(map(str, range(2000))), then="ok").team() as team:
        agent = team.spawn("mock", context=[editor])
        await agent.ask("long")
        editor.update(selection="x")
        await agent.ask("short")
        await (agent.rewind(2) if edit == "rewind" else getattr(agent, edit)())
        assert WHOLE not in notes(agent)
        await agent.ask("go")
        assert notes(agent)[-1] == {**WHOLE, "selection": "x"}


async def test_a_rewound_change_is_sent_again(team, editor):
    agent = team.spawn("mock", context=[editor])
    await agent.ask("one")
    editor.update(selection="x")
    await agent.ask("two")
    await agent.rewind()
    await agent.ask("three")
    assert notes(agent) == [WHOLE, {"selection": "x"}]


async def test_each_agent_is_told_what_its_own_history_lacks(team, editor):
    first = team.spawn("mock", context=[editor])
    await first.ask("go")
    second = team.spawn("mock", context=[editor])
    copy = team.spawn("mock", context=[pickle.loads(pickle.dumps(editor))], history=first.history)
    for agent in (second, copy):
        await agent.ask("go")
        assert notes(agent) == [WHOLE]


def test_an_empty_editor_says_nothing_and_a_long_selection_is_cut():
    assert EditorContext().note([]) is None
    assert "characters were cut" in EditorContext(selection="x" * 100_000).note([])


@pytest.mark.parametrize("bad", [{"open_files": "a.py"}, {"cursor": 3}, {"files": []}])
def test_a_bad_update_changes_nothing(editor, bad):
    before = editor.note([])
    with pytest.raises(StateError, match=next(iter(bad))):
        editor.update(selection="x", **bad)
    assert editor.note([]) == before
