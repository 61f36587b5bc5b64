"""format-1.db was written by the first version of the format, and must stay readable.

Never write it again. For a new format, add a file beside it: `python test_format.py format-N.db`.
"""

import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import anyio

from retinue import Approve, Image, Limits, Route, Subagent, tool
from retinue.testing import Call, Script

PICTURE = Image(b"\x89PNG\0\xff")


async def add(a: int, b: int) -> int:
    return a + b


GIVEN = dict(
    api_key="a-key-that-is-never-stored",
    proxy_url="http://user:password@127.0.0.1:1",
    tools=[tool(add, approval=True)],
    subagents=[Subagent("scout", "Looks.")],
    approver=lambda request: Approve({"a": 2, "b": 2}),
)


async def write(path):
    """Makes a record of every kind."""
    task = Call("task", {"subagent": "scout", "prompt": "look"})
    steps = ("A summary.", Call("add", {"a": 1, "b": 2}), task, "seen", "four", "undone", "noted")
    old = [{"role": role, "content": "old " * 300} for role in ("user", "assistant")]
    async with Script(*steps).team(store=path) as team:
        lead = team.spawn(
            "anthropic:first-model",
            runtime_id="lead",
            instructions=lambda: "Be brief.",
            metadata={"tenant": "acme"},
            fallbacks=[Route.of("gemini:other-model")],
            history=old,
            **GIVEN,
        )
        await lead.compact()
        lead.steer("Use the tools.")
        await lead.ask(["Add up \0 日本語", PICTURE])
        await lead.ask("Undo this.")
        await lead.rewind()
        await lead.spawn(runtime_id="clerk").ask("Note it.")
        lead.update(model="second-model", params={"temperature": 0.5})
        lead.limits = Limits(turns=9)
        lead.tools = GIVEN["tools"]


async def test_a_store_of_the_first_format_is_restored_and_carried_on(place, tmp_path):
    copy = shutil.copy(Path(__file__).with_name("format-1.db"), tmp_path / "agents.db")
    if isinstance(place.location, str):  # PostgreSQL holds the same rows
        async with place.team():
            pass
        with closing(sqlite3.connect(copy)) as file:
            tables = ("retinue_agents", "retinue_records")
            place.go_back_to([file.execute(f"SELECT * FROM {t}").fetchall() for t in tables])
    async with place.team("welcome back") as team:
        lead = await team.restore("lead", **GIVEN)
        summary, steer, prompt, _, added, _, seen, answer = lead.history
        assert (summary.note, steer.text) == ("summary", "Use the tools.")
        assert (prompt.text, prompt.parts[1]) == ("Add up \0 日本語", PICTURE)
        assert (added.text[-1], seen.text, answer.text) == ("4", "seen", "four")
        assert (lead.state.model, lead.state.params) == ("second-model", {"temperature": 0.5})
        assert (lead.metadata, lead.limits) == ({"tenant": "acme"}, Limits(turns=9))
        assert (lead.usage.requests, lead.tree_usage.requests) == (5, 7)
        assert [(child.id, child.history[-1].text) for child in lead.children] == [
            ("clerk", "noted")
        ]
        assert (await lead.ask("Hello again.")).text == "welcome back"
    assert place.script.requests[0].system == "Be brief."


if __name__ == "__main__":
    anyio.run(write, sys.argv[1])
