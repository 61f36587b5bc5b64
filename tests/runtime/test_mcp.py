import asyncio
import gc
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import anyio
import psutil
import pytest
import trustme

from retinue import Approve, Deny, Retinue, StateError, Subagent, load_subagents
from retinue.mcp import McpServer
from retinue.testing import Call, Script
from support import vendors
from support.proxy import Proxy
from support.waiting import until

SUPPORT = Path(__file__).parents[1] / "support"
SDK_SERVER = SUPPORT / "mcp_server.py"
SECRET = "tok-0123456789abcdef"


def small(*args, **options):
    program = ["-I", "-S", SUPPORT / "small_mcp_server.py", *args]
    return McpServer("s", command=sys.executable, args=program, **options)


def obedient():
    """A model that makes the call spelled out in its prompt, and then stops."""

    def step(request):
        last = request.messages[-1]
        return "done" if last.role == "tool" else Call(*json.loads(last.text))

    return Script(then=step)


async def call(agent, name, **arguments):
    await agent.ask(json.dumps([name, arguments]))
    return agent.history[-2].parts[0]


async def whoami(agent):
    result = await call(agent, "s_whoami")
    assert result.outcome == "ok", result.text
    return json.loads(result.text)


async def together(fn, agents):
    async with anyio.create_task_group() as group:
        tasks = [group.create_task(fn(agent)) for agent in agents]
    return [await task for task in tasks]


class HttpServer:
    def __init__(self, parent, pem=""):
        self._parent, self._pem, self.port = parent, pem, 0

    def start(self):
        print(self.port, self._pem, file=self._parent.stdin, flush=True)
        self.port, pid = map(int, self._parent.stdout.readline().split())
        self.process = psutil.Process(pid)
        self.url = f"http{'s' if self._pem else ''}://127.0.0.1:{self.port}/mcp"
        return self

    def stop(self):
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
            self.process.wait(20)

    __enter__ = start

    def __exit__(self, *raised):
        self.stop()


@pytest.fixture(scope="module")
def forker():
    command, pipe = [sys.executable, SDK_SERVER, "--http"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        yield process


@pytest.fixture(scope="module")
def http(forker):
    with HttpServer(forker) as server:
        yield server


# The SDK's server is slow to start. On trio, the small one is killed and recovers further down.
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_two_tenants_over_stdio_and_a_killed_server_recovers(tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-operators-key")
    ledger = tmp_path / "ledger"

    def server(tenant):
        env = {"TENANT": tenant, "SERVICE_TOKEN": SECRET}
        return McpServer("s", command=sys.executable, args=[SDK_SERVER], env=env, cwd=tmp_path)

    async with obedient().team() as team:
        ann, bob = (team.spawn("mock", tools=[server(tenant)]) for tenant in ("ann", "bob"))
        first, second = await together(whoami, [ann, bob])
        assert (first["tenant"], second["tenant"]) == ("ann", "bob")
        assert first["secret"] == "***" and first["cwd"] == str(tmp_path)
        assert "PATH" in first["env"] and "ANTHROPIC_API_KEY" not in first["env"]

        lost = await call(ann, "s_crash", ledger=str(ledger))
        assert lost.outcome == "error" and "effect is unknown" in lost.text
        again = await whoami(ann)
        assert again["tenant"] == "ann" and again["pid"] not in (first["pid"], second["pid"])
        assert (await whoami(bob))["pid"] == second["pid"]
        assert ledger.read_text() == "ran\n"
    assert not any(psutil.pid_exists(facts["pid"]) for facts in (first, second, again))


async def test_two_tenants_over_http_and_a_killed_server_recovers(http, tmp_path):
    ledger = tmp_path / "ledger"
    async with obedient().team() as team:
        ann, bob = (
            team.spawn("mock", tools=[McpServer("s", url=http.url, headers={"X-Tenant": tenant})])
            for tenant in ("ann", "bob")
        )
        assert [facts["tenant"] for facts in await together(whoami, [ann, bob])] == ["ann", "bob"]

        with_sessions = {
            status: team.spawn(
                "mock", tools=[McpServer("s", url=http.url, headers={"X-Lost-Session": status})]
            )
            for status in ("404", "400")
        }
        await together(whoami, with_sessions.values())

        lost = await call(ann, "s_crash", ledger=str(ledger))
        assert lost.outcome == "error" and "effect is unknown" in lost.text
        http.stop()
        down = await call(ann, "s_whoami")
        assert down.outcome == "error" and "did not run" in down.text
        http.start()
        for tenant, facts in zip(("ann", "bob"), await together(whoami, [ann, bob]), strict=True):
            assert (facts["tenant"], facts["pid"]) == (tenant, http.process.pid)
        for status, agent in with_sessions.items():
            assert f"HTTP {status}" in (await call(agent, "s_whoami")).text
            assert (await whoami(agent))["pid"] == http.process.pid
        assert ledger.read_text() == "ran\n"


async def test_every_page_is_listed_under_names_that_vendors_accept(http, spawn, server):
    agent = spawn("gemini", tools=[McpServer("9 lives", url=http.url)])
    server.script(vendors.Call("_9_lives_a_b", {"self": 1}), "done")
    await agent.ask("go")
    assert server.requests[-1].last_results == ['a.b {"self": 1}']

    async with McpServer("s", url=http.url, prefix="").connect() as tools:
        assert len({tool.name for tool in tools}) == 10
        assert [tool.name for tool in tools][8] == "a_b"
        assert [await tool() for tool in tools[7:]] == ["a.b {}", "a_b {}", "x" * 80 + " {}"]


async def test_each_kind_of_result_reaches_the_model(http):
    source = McpServer("s", url=http.url, headers={"Authorization": f"Bearer {SECRET}"})
    async with obedient().team() as team:
        agent = team.spawn("mock", tools=[source])
        picture = await call(agent, "s_picture")
        assert [image.media_type for image in picture.media] == ["image/png"]
        assert picture.text.startswith("A chart.\n[An attachment of type audio/wav was left out")
        assert (await call(agent, "s_report")).text == 'Two rows.\n{"rows":[1,2]}'
        failed = await call(agent, "s_fail")
        assert (failed.outcome, failed.text) == ("error", "McpError: No access with ***")
        assert (await whoami(agent))["secret"] == "Bearer ***"


async def test_a_call_that_times_out_leaves_the_connection_usable(http):
    async with obedient().team() as team:
        agent = team.spawn("mock", tools=[McpServer("s", url=http.url, timeout=0.5)])
        assert (await call(agent, "s_hang")).outcome == "interrupted"
        assert (await call(agent, "s_echo", n=1)).text == 'echo {"n": 1}'


async def test_http_follows_the_agents_proxy_and_keeps_its_session(http, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    source = McpServer("s", url=http.url, headers={"X-Lost-Session": "404"})
    with Proxy("user", SECRET) as first, Proxy() as second:
        async with obedient().team() as team:
            agent = team.spawn("mock", tools=[source], proxy_url=first.url)
            assert (await whoami(agent))["peer"] in first.upstream_ports
            agent.update(proxy_url=second.url)
            assert (await whoami(agent))["peer"] in second.upstream_ports
            agent.update(proxy_url=first.url.replace(SECRET, "wrong"))
            assert "HTTP 407" in (await call(agent, "s_whoami")).text
    sessions = [seen.headers.get("mcp-session-id") for seen in first.seen + second.seen]
    assert sessions[-1] and len(set(filter(None, sessions))) == 1


async def test_a_shared_connection_never_bypasses_an_agents_proxy(http, monkeypatch):
    source = McpServer("s", url=http.url)
    with Proxy() as own, Proxy() as ambient:
        monkeypatch.setenv("HTTP_PROXY", ambient.url)
        async with obedient().team() as team:
            async with source.connect() as tools:
                plain = team.spawn("mock", tools=tools)
                assert (await whoami(plain))["peer"] in ambient.upstream_ports
                refused = await call(plain.spawn(tools=tools, proxy_url=own.url), "s_whoami")
                assert refused.outcome == "error" and "connect(proxy_url=)" in refused.text
            async with source.connect(proxy_url=own.url) as tools:
                agent = team.spawn("mock", tools=tools, proxy_url=own.url)
                assert (await whoami(agent))["peer"] in own.upstream_ports


async def test_https_trusts_the_certificates_given(forker, team):
    authority = trustme.CA()
    trusting = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    chain = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    with chain.tempfile() as pem, HttpServer(forker, pem) as https, Proxy() as proxy:
        tools = [McpServer("s", url=https.url)]
        with pytest.raises(StateError, match=r"(?i)certificate"):
            await team.spawn("mock", tools=tools).ask("go")
        async with tools[0].connect(proxy_url=proxy.url, ssl_context=trusting) as offered:
            assert await offered[1]() == "echo {}"
        async with Retinue(ssl_context=trusting) as other:
            await other.spawn("mock", tools=tools).ask("go")
        assert {seen.method for seen in proxy.seen} == {"CONNECT"}


async def pid_of(agent):
    return int((await call(agent, "s_pid")).text)


async def test_agents_given_one_definition_get_a_process_each_until_they_close():
    source = small()
    async with obedient().team() as team:
        parent = team.spawn("mock", tools=[source])
        child = parent.spawn(Subagent("child", "Helps.", tools=[source]))
        kept, ended = await together(pid_of, [parent, child])
        await child.close()
        assert psutil.pid_exists(kept) and not psutil.pid_exists(ended)


async def test_a_program_can_share_one_connection_and_it_reconnects_once():
    async with obedient().team() as team:
        async with small().connect() as tools:
            agents = [team.spawn("mock", tools=tools) for _ in range(4)]
            [pid] = set(await together(pid_of, agents))
            await agents.pop().close()
            os.kill(pid, signal.SIGKILL)
            assert "was lost" in (await call(agents[0], "s_pid")).text
            [new] = set(await together(pid_of, agents))
        assert new != pid and not psutil.pid_exists(new)
        assert "is closed" in (await call(agents[0], "s_pid")).text


@pytest.fixture
def impatience(monkeypatch):
    for name in ("PROCESS_TERMINATION_TIMEOUT", "FORCE_KILL_TIMEOUT"):
        monkeypatch.setattr(f"mcp.client.stdio.{name}", 0.02)


async def test_a_server_that_outstays_its_input_is_killed(impatience):
    async with obedient().team() as team:
        pid = await pid_of(team.spawn("mock", tools=[small("--linger")]))
    assert not psutil.pid_exists(pid)


def with_a_child(folder, *args):
    """A server that starts a process, and leaves both pids in `folder`."""
    program = ["-c", 'sleep 20 & : > $!; : > $$; exec "$@"', "sh", sys.executable]
    return McpServer("s", command="sh", args=[*program, *small(*args).args], cwd=folder)


def living(folder):
    found = []
    for pid in map(int, os.listdir(folder)):
        with suppress(psutil.NoSuchProcess):
            found += [pid] if psutil.Process(pid).status() != "zombie" else []
    return found


async def hold(source, connected):
    async with source.connect():
        connected.set()
        await anyio.sleep_forever()


async def cancel_until_done(task):
    while task.cancel():
        await asyncio.sleep(0)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_native_cancels_at_any_step_end_the_process_group(impatience, tmp_path):
    source = with_a_child(tmp_path, "--linger")
    task = asyncio.create_task(hold(source, connected := anyio.Event()))
    await connected.wait()
    await cancel_until_done(task)
    await until(lambda: not living(tmp_path), 5)

    for steps in range(8):
        task = asyncio.create_task(hold(source, anyio.Event()))
        while not any(other.get_name() == "retinue mcp" for other in asyncio.all_tasks()):
            await asyncio.sleep(0)
        for _ in range(steps):
            await asyncio.sleep(0)
        time.sleep(0.02)  # a busy loop, while the server gets ahead
        await cancel_until_done(task)
        await until(lambda: not living(tmp_path), 5)
    assert len(os.listdir(tmp_path)) > 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("args", [(), ("--linger",)])
async def test_nothing_is_left_by_a_server_that_exits_or_a_loop_that_stops(tmp_path, args):
    async def leave_during_the_clean_up():
        connected = anyio.Event()
        task = asyncio.create_task(hold(with_a_child(tmp_path, *args), connected))
        await connected.wait()
        assert len(living(tmp_path)) == 2
        task.cancel()
        await asyncio.wait([task], timeout=0.2)

    await anyio.to_thread.run_sync(lambda: asyncio.run(leave_during_the_clean_up()))
    await until(lambda: not living(tmp_path), 5)
    gc.collect()  # the SDK's pipes outlive that loop, and would complain in another test


async def test_an_error_in_a_shared_block_arrives_as_itself():
    with pytest.raises(KeyError):
        async with small().connect():
            raise KeyError


@pytest.mark.parametrize("approval", [["erase"], {"ERASE": lambda arguments: True}])
async def test_only_and_approval_go_by_the_servers_own_names(approval):
    script, verdicts = obedient(), [Deny("no"), Approve()]
    source = small(only=["read", "erase"], approval=approval)
    async with script.team() as team:
        agent = team.spawn("mock", tools=[source], approver=lambda request: verdicts.pop(0))
        outcomes = [(await call(agent, name)).outcome for name in ("s_read", "s_erase", "s_erase")]
    assert outcomes == ["ok", "denied", "ok"]
    assert script.requests[0].tools == ["s_read", "s_erase"]


async def test_a_subagent_file_can_name_one_of_a_servers_tools(tmp_path):
    (tmp_path / "a.md").write_text("---\ndescription: Reads.\ntools: mcp__s__Read\n---\n")
    script = Script("done")
    async with script.team() as team:
        await team.spawn("mock").spawn(load_subagents(tmp_path, [small()])[0]).ask("go")
    assert script.requests[0].tools == ["s_read"]
    with pytest.raises(StateError, match=r"a\.md:3: unknown tool 'Read'"):
        load_subagents(tmp_path, [small(only=["pid"])])


def python(code, **options):
    return McpServer("s", command=sys.executable, args=["-I", "-S", "-c", code], **options)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (small(approval=["erace"]), "has no tool 'erace'"),
        (small(cwd="no-such-folder"), "is not a folder"),
        (McpServer("s", command="no-such-program"), "no-such-program"),
        (McpServer("s", command=f"npx server --token {SECRET}"), "arguments in args"),
        (python("import sys; sys.stdin.read()", start_timeout=0.1), "no answer in 0.1 s"),
        (
            python("import os, sys; sys.exit('bad ' + os.environ['X'])", env={"X": SECRET}),
            "its stderr ends 'bad ***'",
        ),
    ],
)
async def test_a_server_that_cannot_start_is_explained_without_its_secrets(team, source, cause):
    with pytest.raises(StateError) as caught:
        await team.spawn("mock", tools=[source]).ask("go")
    assert cause in str(caught.value)
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + repr(source)


async def test_closing_an_agent_while_its_server_starts_leaves_no_process(team, tmp_path):
    code = "import os, sys; os.mkdir(str(os.getpid())); sys.stdin.read()"
    agent = team.spawn("mock", tools=[python(code, cwd=tmp_path)])
    async with agent.stream("go"):
        while not (started := os.listdir(tmp_path)):
            await anyio.sleep(0.01)
        await agent.close()
    assert not psutil.pid_exists(int(started[0]))


async def test_a_turn_proceeds_once_its_server_can_start(team, tmp_path):
    agent = team.spawn("mock", tools=[small(cwd=tmp_path / "later")])
    with pytest.raises(StateError):
        await agent.ask("go")
    (tmp_path / "later").mkdir()
    assert (await agent.proceed()).text == "[mock] go"


async def test_an_http_failure_gives_its_status_and_no_secret(team, http):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        refused = f"http://127.0.0.1:{deaf.getsockname()[1]}/mcp"
        for url, cause in ((refused, "Connect"), (f"{http.url}-typo", "HTTP 404")):
            source = McpServer("s", url=f"{url}?key={SECRET}", headers={"X-Key": SECRET})
            with pytest.raises(StateError, match=cause) as caught:
                await team.spawn("mock", tools=[source]).ask("go")
            shown = traceback.format_exception(caught.value), source, source.headers
            assert SECRET not in repr(shown)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({}, "either a command or a url"),
        ({"command": "x", "url": "http://127.0.0.1"}, "either a command or a url"),
        ({"command": ["x", "y"]}, "one program"),
        ({"command": "x", "args": "-y server"}, "list of strings"),
        ({"command": "x", "env": {"A": None}}, "string values"),
        ({"command": "x", "only": "read"}, "list of tool names"),
        ({"command": "x", "approval": "erase"}, "give approval"),
        ({"command": "x", "timeout": 0}, "positive"),
        ({"url": "127.0.0.1:8000/mcp"}, "http://host"),
        ({"url": "http://127.0.0.1", "headers": {"A": f"{SECRET}\nB: c"}}, "line break"),
    ],
)
def test_a_bad_definition_says_what_to_give(options, remedy):
    with pytest.raises(StateError, match=remedy) as caught:
        McpServer("s", **options)
    assert SECRET not in str(caught.value)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(StateError, match=r'pip install "\.\[mcp\]"'):
        small()
