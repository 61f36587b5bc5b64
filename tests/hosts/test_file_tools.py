import os

import anyio
import psutil
import pytest

from retinue.testing import Call, Script
from retinue_hosts.file_tools import read_tools, shell_tool, write_tools


@pytest.fixture
def root(tmp_path):
    root, outside = tmp_path / "work", tmp_path / "work outside"
    (root / "src").mkdir(parents=True)
    outside.mkdir()
    (outside / "secret.txt").write_text("needle of the outside")
    (root / "src/a.py").write_text("one\nNeedle two\nthree\n")
    (root / "file link").symlink_to(outside / "secret.txt")
    (root / "folder link").symlink_to("../work outside")
    (root / "dangling").symlink_to(outside / "new.txt")
    (root / "inner link").symlink_to("src")
    return root


@pytest.fixture
def tools(root):
    return {tool.name: tool for tool in (*read_tools(root), *write_tools(root), shell_tool(root))}


@pytest.mark.parametrize(
    "path",
    [
        "file link",
        "dangling",
        "folder link",
        "folder link/secret.txt",
        "folder link/new/file",
        "absent/../folder link/secret.txt",
        "../work outside/secret.txt",
        "{outside}/secret.txt",
    ],
)
def test_no_path_or_link_leaves_the_folder(tools, tmp_path, path):
    outside = tmp_path / "work outside"
    for name, arguments in {
        "read_file": {},
        "list_files": {},
        "search_files": {"text": "needle"},
        "write_file": {"content": "changed"},
        "edit_file": {"old": "needle", "new": "changed"},
    }.items():
        with pytest.raises(PermissionError, match="outside the working folder"):
            tools[name](path=path.format(outside=outside), **arguments)
    assert [file.read_text() for file in outside.iterdir()] == ["needle of the outside"]


def test_a_link_that_appears_after_the_check_is_not_followed(tools, monkeypatch):
    monkeypatch.setattr(os.path, "realpath", os.path.abspath)  # a check that saw no link
    for path in ("file link", "folder link/secret.txt"):
        with pytest.raises(OSError):
            tools["read_file"](path)
        with pytest.raises(OSError):
            tools["write_file"](path, "changed")


def test_walking_skips_links_to_the_outside_and_what_is_not_text(tools, root):
    (root / ".env").write_text("needle")
    (root / "binary").write_bytes(b"needle\0")
    os.mkfifo(root / "pipe")
    assert tools["search_files"]("needle") == "src/a.py:2:Needle two"
    assert tools["search_files"]("NEEDLE") == "[No matches.]"
    assert tools["list_files"](pattern="**/*.py") == "src/a.py"
    assert tools["list_files"](pattern="*.txt") == "[No files.]"
    assert {"src/", "folder link@", ".env"} <= {*tools["list_files"]().splitlines()}
    for path in ("pipe", "binary", "src", "absent"):
        with pytest.raises((OSError, ValueError), match=path):
            tools["read_file"](path)


def test_reading_pages_through_a_file(tools, root):
    read = tools["read_file"]
    assert read("inner link/a.py", 2, 1) == "Needle two\n[There is more: use start_line=3.]"
    assert read(str(root / "src/a.py"), 3) == "three\n"
    (root / "wide").write_text("é\n" + "x" * 10**6, encoding="utf-16")
    assert read("wide").startswith("é\nxx") and len(read("wide")) < 60_000


def test_an_edit_keeps_the_mode_the_mark_and_the_line_endings(tools, root):
    script = root / "run.sh"
    script.write_bytes(b"\xef\xbb\xbfa\r\nb\r\nb\r\n")
    script.chmod(0o755)
    with pytest.raises(ValueError, match="2 times"):
        tools["edit_file"]("run.sh", "b", "c")
    tools["edit_file"]("run.sh", "a\nb", "c\nd")
    assert script.read_bytes() == b"\xef\xbb\xbfc\r\nd\r\nb\r\n"
    assert script.stat().st_mode & 0o777 == 0o755
    tools["write_file"]("new/deep/é.txt", "é")
    assert [file.read_text() for file in (root / "new/deep").iterdir()] == ["é"]


async def test_writing_and_the_shell_need_approval(tools, root):
    calls = [
        Call("write_file", {"path": "made", "content": ""}),
        Call("edit_file", {"path": "src/a.py", "old": "one", "new": "1"}),
        Call("run_shell", {"command": "touch made"}),
        Call("read_file", {"path": "src/a.py"}),
    ]
    async with Script(calls, "Done.").team() as team:
        agent = team.spawn("mock", tools=tools.values())
        await agent.ask("Go")
    assert [result.outcome for result in agent.history[2].parts] == [*["denied"] * 3, "ok"]
    assert not (root / "made").exists()


async def test_the_shell_hides_keys_bounds_output_and_leaves_nothing_running(root, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "secret")
    monkeypatch.setenv("MINE", "secret")
    shell = shell_tool(root, hidden=["MINE"])
    assert await shell('echo "[$SOME_API_KEY$MINE]" >&2; exit 3') == "[]\n[Exit code 3.]"
    output = await shell("seq 100000")
    assert output.endswith("100000\n[Exit code 0.]") and len(output) < 41_000
    for ending, report in (("", "Exit code 0"), ("wait", "Stopped after")):
        pid, verdict = (await shell(f"sleep 60 & echo $!; {ending}", 0.5)).splitlines()
        assert report in verdict
        with anyio.fail_after(10):
            while is_alive(int(pid)):
                await anyio.sleep(0.01)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
