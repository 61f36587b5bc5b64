import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from retinue import Retinue

NO_ROOM = """
import resource, sys, anyio
from retinue import Retinue, StoreError

async def main():
    async with Retinue(store=sys.argv[1]) as team:
        agent = team.spawn("mock", runtime_id="a")
        await agent.ask("first")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
        agent.steer("long " * 100_000)
        try:
            await team.flush()
        except StoreError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

anyio.run(main)
"""


async def test_a_new_store_is_private_uses_wal_and_leaves_one_file(sqlite, tmp_path):
    async with sqlite.team() as team:
        await team.spawn("mock").ask("hi")
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
    assert sqlite.sql("PRAGMA journal_mode") == [("wal",)]
    assert list(tmp_path.iterdir()) == [sqlite.location]


async def test_a_deleted_agent_is_not_left_in_the_file(sqlite):
    async with sqlite.team() as team:
        agent = team.spawn("mock")
        await agent.ask("confidential " * 2000)
        await agent.close()
        await team.delete(agent.id)
    assert b"confidential" not in sqlite.location.read_bytes()


async def test_two_paths_to_one_file_are_one_store(tmp_path, fails):
    path, link = tmp_path / "odd ?#% name.db", tmp_path / "link.db"
    link.symlink_to(path)
    async with Retinue(store=str(path)) as first, Retinue(store=link) as second:
        first.spawn("mock", runtime_id="a")
        await first.flush()
        with fails("store.busy"):
            await second.restore("a")


@pytest.mark.parametrize("content", [b"x", b"Dear diary\n" * 500, None], ids=["1", "text", "db"])
async def test_another_kind_of_file_is_refused_and_not_changed(tmp_path, fails, content):
    path = tmp_path / "theirs"
    if content is None:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("CREATE TABLE bookmarks (url)")
    else:
        path.write_bytes(content)
    before = path.read_bytes()
    with fails("store.foreign", "a new path"):
        await Retinue(store=path).__aenter__()
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


async def test_a_truncated_file_is_reported_as_damaged(sqlite, fails):
    async with sqlite.team() as team:
        await team.spawn("mock").ask("hi")
    sqlite.location.write_bytes(cut := sqlite.location.read_bytes()[:6000])
    with fails("store.damaged"):
        await sqlite.team().__aenter__()
    assert sqlite.location.read_bytes() == cut


async def test_a_place_that_cannot_be_a_store_is_explained(tmp_path, fails, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with fails("store.unavailable", "check its folder"):
        await Retinue(store="missing/agents.db").__aenter__()
    with fails("store.foreign"):
        await Retinue(store=tmp_path).__aenter__()
    for location in ("", ":memory:", 7, "mysql://u:planted@h/d", "host=h password=planted"):
        with fails("store.location") as caught:
            await Retinue(store=location).__aenter__()
        assert "planted" not in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_a_write_that_the_system_cuts_short_is_made_again_whole(sqlite):
    command = [sys.executable, "-c", NO_ROOM, sqlite.location]
    assert "disk space" in subprocess.check_output(command, text=True)
    assert sqlite.sql("PRAGMA integrity_check") == [("ok",)]
    assert sqlite.contents().count("long ") == 100_000


async def test_a_store_that_does_not_answer_is_not_waited_for_forever(sqlite, fails, monkeypatch):
    async with sqlite.team() as team:
        with sqlite.connect() as other_program, monkeypatch.context() as patch:
            other_program.execute("BEGIN IMMEDIATE")
            patch.setattr("retinue.store.writer._PATIENCE", 0.05)
            agent = team.spawn("mock")
            with fails("store.unavailable", "has not answered"):
                await agent.ask("hi")
        assert (await agent.proceed()).text == "ok"
