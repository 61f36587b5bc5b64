import time

import pytest

from retinue import StateError
from retinue.context import Instructions
from retinue.testing import Script


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "project" / "src" / "app"
    (folder / "below").mkdir(parents=True)
    (tmp_path / "project" / ".git").write_text("gitdir: elsewhere")
    (tmp_path / "AGENTS.md").write_text("Above the project.")
    (tmp_path / "project" / "AGENTS.md").write_text("Root\nrules.\n", "utf-8-sig", newline="\r\n")
    (folder / "AGENTS.md").write_text("App rules.", "utf-16")
    (folder / "below" / "AGENTS.md").write_text("Below the folder.")
    return folder


def test_memory_is_read_from_the_project_root_down(folder):
    assert Instructions("Be brief.", memory=True, folder=folder)() == (
        "Be brief.\n\n# Project notes from AGENTS.md\nRoot\nrules.\n\n"
        "# Project notes from src/app/AGENTS.md\nApp rules."
    )


def test_nothing_is_added_unless_asked_for(folder):
    assert Instructions("Be brief.", folder=folder)() == "Be brief."


def test_outside_a_project_only_the_folder_is_read(folder, tmp_path):
    (tmp_path / "project" / ".git").unlink()
    text = Instructions(memory=True, folder=folder)()
    assert text == "# Project notes from AGENTS.md\nApp rules."


def test_a_link_out_of_the_project_is_left_out(folder, tmp_path, caplog):
    (folder.parent / "AGENTS.md").symlink_to(tmp_path / "AGENTS.md")
    assert "Above" not in Instructions(memory=True, folder=folder)()
    assert "links outside" in caplog.text


def test_the_environment_names_the_folder_that_was_current(folder, monkeypatch):
    monkeypatch.chdir(folder)
    instructions, before = Instructions(environment=True), time.strftime("%Y-%m-%d")
    monkeypatch.chdir(folder.parent)
    _, date, platform, where = instructions().split("\n")
    assert before <= date.removeprefix("Date: ") <= time.strftime("%Y-%m-%d")
    assert platform.startswith("Platform: ") and where == f"Working folder: {folder}"


async def test_the_prompt_is_assembled_late_and_then_kept_until_a_clear(folder):
    script = Script(then="ok")
    async with script.team() as team:
        agent = team.spawn("mock", instructions=Instructions(memory=True, folder=folder))
        for rules in ("First.", "Second."):
            (folder / "AGENTS.md").write_text(rules)
            await agent.ask("go")
        await agent.clear()
        await agent.ask("go")
    first, second, third = (request.system for request in script.requests)
    assert first == second and first.endswith("First.") and third.endswith("Second.")


async def introduce(agent):
    return f"You are {agent.name}."


@pytest.mark.parametrize("text", [introduce, lambda: "You are Ada."])
async def test_the_text_can_be_a_function(text):
    script = Script("ok")
    async with script.team() as team:
        await team.spawn("mock", name="Ada", instructions=Instructions(text, True)).ask("go")
    assert script.requests[0].system.startswith("You are Ada.\n\n# Environment")


async def test_a_missing_folder_is_named_and_the_prompt_is_kept(team, tmp_path):
    agent = team.spawn("mock", instructions=Instructions(memory=True, folder=tmp_path / "later"))
    with pytest.raises(StateError, match="later is not a folder"):
        await agent.ask("go")
    (tmp_path / "later").mkdir()
    assert (await agent.proceed()).text == "[mock] go"
