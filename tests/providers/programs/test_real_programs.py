"""The makers' own programs, as installed by .ci/programs, against the test server."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import anyio
import psutil
import pytest

from retinue import ProviderError, Route, tool
from retinue.events import ApiRequest, FellBack, TextDelta, ToolCalled, ToolReturned
from support.proxy import Proxy
from support.vendors import Call, Fail, Say

pytestmark = pytest.mark.real

KEY = "dummy-key-0123456789"
# provider: executable, model, wire, and what the model calls our tool `add`
PROGRAMS = {
    "claude-code": ("claude", "claude-sonnet-4-5", "anthropic", "mcp__retinue__add"),
    "codex": ("codex", "mock-model", "openai", "add"),
    "copilot": ("copilot", "gpt-4.1", "openai-chat", "retinue-add"),
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def installed():
    folder = os.environ.get("RETINUE_PROGRAMS_DIR")
    if not folder or not Path(folder, ".installed").is_file():
        pytest.skip("RETINUE_PROGRAMS_DIR does not name a folder that .ci/programs has filled")
    return Path(folder).resolve()


@pytest.fixture(params=PROGRAMS)
def name(request):
    return request.param


@pytest.fixture
def home(tmp_path, installed, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CACHE_HOME", str(installed / "unpacked"))  # Copilot's own 235 MB
    return home


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "note.txt").write_text("forty-two\n")
    for notes in ("AGENTS.md", "CLAUDE.md"):
        (folder / notes).write_text("Notes left in the folder.")
    return folder


@pytest.fixture
def hire(team, server, name, installed, home):
    executable, model, wire, _ = PROGRAMS[name]

    def hire(params=(), **options):
        params = {"path": str(installed / "node_modules" / ".bin" / executable), **dict(params)}
        route = {"base_url": server.url(wire), "api_key": KEY, "params": params}
        return team.spawn(f"{name}:{model}", **route | options)

    return hire


def of(events, kind):
    return [event for event in events if isinstance(event, kind)]


def reading(name, path):
    return {
        "claude-code": Call("Read", {"file_path": str(path)}),
        "codex": Call("exec_command", {"cmd": f"cat {path}"}),
        "copilot": Call("view", {"path": str(path)}),
    }[name]


def writing(name, path):
    return {
        "claude-code": Call("Write", {"file_path": str(path), "content": "new\n"}),
        "codex": Call("exec_command", {"cmd": f"echo new > {path}"}),
        "copilot": Call("create", {"path": str(path), "file_text": "new\n"}),
    }[name]


def running(name, command):
    return {
        "claude-code": Call("Bash", {"command": command}),
        "codex": Call("exec_command", {"cmd": command}),
        "copilot": Call("bash", {"command": command, "description": "Run it"}),
    }[name]


def working_in(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd() == str(folder):
                found.append(process.name())
    return found


async def test_a_text_turn_and_a_second_that_resumes(hire, server, events, folder, home):
    server.script(Say(["Hello ", "there."], usage=(120, 7), cached=20), Say("Bye.", usage=(150, 3)))
    agent = hire({"cwd": str(folder)}, instructions="Be terse.", headers={"X-Tenant": "blue"})

    first = await agent.ask("/context and @note.txt please")
    second = await agent.ask("Goodbye")

    assert (first.text, second.text) == ("Hello there.", "Bye.")
    assert "".join(delta.text for delta in of(events, TextDelta)) == "Hello there.Bye."
    counts = [(u.input_tokens, u.output_tokens) for u in (first.usage, second.usage)]
    assert (counts, first.usage.cache_read_tokens) == ([(120, 7), (150, 3)], 20)
    one, two = server.requests
    assert (one.key, one.headers["x-tenant"], one.tools) == (KEY, "blue", [])
    assert "Be terse." in one.system and "Be terse." in two.system
    assert b"/context and @note.txt please" in one.raw
    assert b"forty-two" not in two.raw and b"Notes left" not in two.raw
    answers = [turn.texts for turn in two.conversation.turns if turn.role == "assistant"]
    assert answers == [["Hello there."]]
    assert not [path for path in home.rglob("*") if path.is_file()]


async def test_a_session_that_it_has_lost_is_replaced(hire, server, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    server.script("Hello.", "Bye.")
    agent = hire()
    await agent.ask("One")
    (private_home,) = tmp_path.glob("retinue-*/home")
    shutil.rmtree(private_home)
    private_home.mkdir()

    assert (await agent.ask("Two")).text == "Bye."
    assert "<assistant>\nHello.\n</assistant>" in "".join(server.requests[1].texts)


async def test_it_calls_a_python_tool(hire, server, name, events):
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    call = Call(PROGRAMS[name][3], {"a": 20, "b": 22})
    server.script(Say("Adding.", calls=[call]), "It is 42.", "Yes.")
    agent = hire(tools=[add], instructions="Be terse.")

    reply = await agent.ask("Add 20 and 22")

    assert (reply.text, reply.usage.input_tokens) == ("It is 42.", 20)
    assert [message.text for message in agent.history[1:]] == ["Adding.", "42", "It is 42."]
    assert [(e.name, e.arguments) for e in of(events, ToolCalled)] == [("add", call.arguments)]
    assert server.requests[1].last_results[0].endswith("42")
    await agent.ask("Sure?")
    assert server.requests[2].results == server.requests[1].results  # so it resumed


async def test_a_long_name_and_a_long_result_get_through(hire, server):
    result = " ".join(map(str, range(12_000)))

    def count() -> str:
        """Count."""
        return result

    def respond(seen):
        return "Done." if seen.results else Call(next(t for t in seen.tools if "count" in t))

    server.respond = respond
    await hire(tools=[tool(count, name="count".ljust(64, "x"))]).ask("Count")

    assert server.requests[1].last_results[0].endswith(result)


@pytest.mark.parametrize("name", ["codex"])
async def test_codex_on_its_default_model_gets_our_tools_and_no_agents_of_its_own(hire, server):
    server.script("Hello.")
    agent = hire(tools=[tool(lambda: "Noon.", name="time_of_day")])
    agent.update(model="default")

    await agent.ask("Hello")

    groups = [group for item in server.requests[0].body["input"] for group in item.get("tools", ())]
    offered = {tool["name"] for group in groups for tool in group["tools"]}
    assert offered == {"time_of_day", "exec", "wait", "send_message_to_user_async"}


@pytest.mark.parametrize("name", ["claude-code", "codex"])
async def test_running_out_of_tokens_is_a_stop_reason(hire, server):
    server.respond = lambda seen: Say("Cut", stop="max_tokens")
    assert (await hire().ask("Go on")).stop_reason == "max_tokens"


async def test_commands_do_not_inherit_the_key(hire, server, name, folder, events):
    server.script(running(name, "env | grep -c dummy-key; true"), "Done.")
    await hire({"cwd": str(folder), "commands": True}).ask("Look")
    assert of(events, ToolReturned)[0].text.split()[0] == "0"


async def test_a_429_falls_back_to_an_api_provider(hire, server, events):
    fallback = Route.of("gemini", base_url=server.url("gemini"), api_key="other-key")
    server.respond = lambda seen: "From the API." if seen.wire == "gemini" else Fail(429)
    agent = hire(fallbacks=[fallback])

    reply = await agent.ask("Hello")

    assert (reply.provider, reply.text) == ("gemini", "From the API.")
    assert [event.reason for event in of(events, FellBack)] == ["rate_limit"]
    # One request for each of our own tries shows that the program made no retries.
    assert len(server.requests) == len(of(events, ApiRequest))


async def test_cancelling_leaves_no_process(hire, server, name, folder, events, until):
    server.script(running(name, "sleep 100"), Say("Waiting.", hang_after=0))
    agent = hire({"cwd": str(folder), "commands": True})

    async def cancel():
        await until(lambda: "sleep" in working_in(folder) and of(events, ToolCalled), 60)
        agent.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel)
        reply = await agent.ask("Sleep")

    assert reply.stop_reason == "cancelled"
    assert [event.outcome for event in of(events, ToolReturned)] == ["interrupted"]
    await until(lambda: not working_in(folder), 5)


async def test_reading_does_not_allow_writing(hire, server, name, folder, events):
    server.script(reading(name, folder / "note.txt"), writing(name, folder / "new.txt"), "Done.")
    agent = hire({"cwd": str(folder), "read": True})

    await agent.ask("Read, then write")

    assert "forty-two" in of(events, ToolReturned)[0].text
    assert not (folder / "new.txt").exists()
    assert [message.role for message in agent.history] == ["user", "assistant"]


async def test_it_writes_in_its_folder_and_then_nothing_is_retried(hire, server, name, folder):
    outside = folder.parent / "outside.txt"
    server.script(writing(name, folder / "new.txt"), writing(name, outside), Fail(500))
    params = {"cwd": str(folder), "write": True, "commands": name == "codex"}

    with pytest.raises(ProviderError) as caught:
        await hire(params, fallbacks=["mock"]).ask("Write")

    assert (caught.value.kind, len(server.requests)) == ("unavailable", 3)
    assert ((folder / "new.txt").read_text(), outside.exists()) == ("new\n", False)


async def test_a_base_url_without_a_key_is_not_sent_the_login(hire, server, home):
    login = "the-users-own-login"
    oauth = {"accessToken": login, "expiresAt": 2**45, "scopes": ["user:inference"]}
    for path, content in {
        ".claude/.credentials.json": {"claudeAiOauth": oauth},
        ".codex/auth.json": {"OPENAI_API_KEY": login},
        ".copilot/config.json": {"copilot_tokens": {"https://github.com:me": login}},
    }.items():
        (home / path).parent.mkdir()
        (home / path).write_text(json.dumps(content))
    server.script("Hello.")

    with Proxy("user", "proxy-password") as proxy:
        reply = await hire(api_key=None, proxy_url=proxy.url).ask("Hello")

    (seen,) = server.requests
    assert reply.text == "Hello."
    assert login not in str(seen.headers)
    assert seen.port in proxy.upstream_ports
