"""What holds for all the subscribers at once."""

import base64
import gc
import io
import json
import logging
import subprocess
import sys
import threading
from contextlib import ExitStack
from types import FunctionType, ModuleType

import anyio
import pytest

from retinue import (
    Approve,
    Bearer,
    ProviderError,
    Retinue,
    Retry,
    Route,
    StateError,
    Subagent,
    Subscription,
    tool,
)
from retinue.events import StateChanged
from retinue_telemetry import (
    Console,
    Diagnostics,
    EventLog,
    LogBridge,
    UsageLedger,
    read_log,
    render_report,
)
from retinue_telemetry.otel import OpenTelemetry
from support.proxy import Proxy
from support.vendors import Call, Fail, Raw, Say


class Everything(ExitStack):
    def __init__(self, source, folder, collector, caplog, **content):
        super().__init__()
        caplog.set_level(logging.DEBUG, "retinue")
        self.path, self.collector, self.caplog = folder / "run.jsonl", collector, caplog
        self.lines, self.tree, enter = io.StringIO(), io.StringIO(), self.enter_context
        self.ledger = enter(UsageLedger(source))
        self.diagnostics = enter(Diagnostics(source))
        enter(EventLog(source, self.path, **content))
        enter(LogBridge(source, **content))
        enter(Console(source, self.lines, **content))
        enter(Console(source, self.tree, live=True, **content))
        enter(OpenTelemetry(source, **collector.providers, **content))

    def outputs(self, agent):
        assert not [record for record in self.caplog.records if record.exc_info]
        self.collector.spans()
        self.collector.metrics()
        return {
            "log": self.path.read_text(),
            "report": render_report(read_log(self.path)),
            "logging": repr([vars(record) for record in self.caplog.records]),
            "lines": self.lines.getvalue(),
            "spans": b"".join(self.collector.bodies["/v1/traces"]).decode("latin-1"),
            "metrics": b"".join(self.collector.bodies["/v1/metrics"]).decode("latin-1"),
            "tree": self.tree.getvalue(),
            "diagnostics": json.dumps(self.diagnostics.snapshot(agent)),
            "ledger": repr([self.ledger.by_model(), self.ledger.by_metadata("tenant")]),
        }


@pytest.fixture
def everything(tmp_path, collector, caplog):
    return lambda source, **content: Everything(source, tmp_path, collector, caplog, **content)


def holding(outputs, text):
    return {name for name, output in outputs.items() if text in output}


WITH_CONTENT = {"log", "report", "logging", "lines", "spans"}


@pytest.mark.parametrize("content", [{}, {"content": True}], ids=["default", "content"])
async def test_content_is_left_out_unless_asked_for(
    team, server, spawn, events, everything, content
):
    def look(query: str) -> str:
        return "PRIVATE-result"

    server.script(
        Say(
            "PRIVATE-aside",
            thinking="PRIVATE-thought",
            calls=[Call("look", {"query": "PRIVATE-argument"})],
        ),
        "PRIVATE-answer",
        Fail(400, "Cannot read 'PRIVATE-quoted'."),
    )
    with everything(team, **content) as watching:
        agent = spawn("anthropic", tools=[tool(look, approval=True)], approver=lambda _: Approve())
        await agent.ask("PRIVATE-prompt")
        with pytest.raises(ProviderError):
            await agent.ask("again")
    outputs = watching.outputs(agent)
    assert holding(outputs, "PRIVATE") == (WITH_CONTENT if content else set())
    for text in ("prompt", "argument", "result", "answer", "quoted"):
        assert holding(outputs, f"PRIVATE-{text}") == (WITH_CONTENT if content else set())
    assert "PRIVATE" in render_report(events)
    assert "PRIVATE" not in render_report(events, content=False)


KEY, NEW_KEY, SPARE_KEY = (f"sk-{name}-7f3a9c1e5b8d2046" for name in ("first", "new", "spare"))
TOKEN, HEADER = (f"{name}-0b6e4d2c8a1f9375" for name in ("token", "header"))
PASSWORD, WRONG_PASSWORD = "pr0xy/pa55-5d1c7e", "wr0ng-pa55-93b2af"
BASIC = base64.b64encode(f"user:{PASSWORD}".encode()).decode()


async def suffer_echoes(team, server, proxy, wire):
    """Fails in every way that repeats a secret. Returns the agent and the errors raised."""
    echo = f"ECHO {KEY} {HEADER} {PASSWORD} {BASIC} {proxy.url}"

    def leak(fail: bool, note: str = "") -> str:
        if fail:
            raise RuntimeError(echo)
        return echo

    async def fails(*answers):
        server.script(*answers)
        with pytest.raises(ProviderError) as caught:
            await agent.ask("go")
        errors.append(caught.value)

    errors, url = [], server.url(wire)
    agent = team.spawn(
        wire, base_url=url, api_key=KEY, headers={"x-secret": HEADER}, proxy_url=proxy.url,
        tools=[leak], subagents=[Subagent("helper", "Helps.")],
    )  # fmt: skip
    server.script(
        Fail(503, echo),
        [Call("leak", {"fail": True}), Call("leak", {"fail": False, "note": echo})],
        Call("task", {"subagent": "helper", "prompt": "go"}), Fail(401, echo), echo,
    )  # fmt: skip
    await agent.ask("go")
    assert server.requests[0].key == KEY
    assert proxy.carried(server.requests[0])
    await fails(Fail(400, body=echo))
    await fails(*[Raw(echo.encode(), status=502, content_type="text/html")] * 2)
    agent.update(
        api_key=NEW_KEY, fallbacks=[Route.of(f"{wire}:b", base_url=url, api_key=SPARE_KEY)]
    )
    await fails(Fail(503, NEW_KEY), Fail(503, NEW_KEY), Fail(401, f"ECHO {SPARE_KEY}"))
    agent.update(auth=Bearer(lambda: TOKEN), fallbacks=[])
    await fails(Fail(403, f"ECHO Bearer {TOKEN}"))
    agent.update(proxy_url=f"http://user:{WRONG_PASSWORD}@127.0.0.1:{proxy.port}")
    await fails()
    assert proxy.seen[-1].refusal == 407
    return agent, errors


async def test_secrets_stay_put_through_failures_that_echo_them(server, wire, everything, tmp_path):
    retry = Retry(attempts=2, base_delay=0.001)
    with Proxy("user", PASSWORD) as proxy:
        async with Retinue(store=tmp_path / "agents.db", retry=retry) as team:
            with everything(team, content=True) as watching:
                agent, errors = await suffer_echoes(team, server, proxy, wire)
            await team.flush()
            outputs = watching.outputs(agent) | {
                "errors": repr([(error, error.attempts) for error in errors]),
                "export": json.dumps(await team.export(agent.id)),
                "open store": stored_bytes(tmp_path),
            }
    outputs["store"] = stored_bytes(tmp_path)
    assert holding(outputs, "ECHO") == WITH_CONTENT | {"errors", "export", "open store", "store"}
    secrets = (KEY, NEW_KEY, SPARE_KEY, TOKEN, HEADER, PASSWORD, WRONG_PASSWORD, BASIC)
    # A snapshot may show the last four characters. The tail of the password is its URL form too.
    parts = [secret[:-4] for secret in secrets] + [PASSWORD.partition("/")[2]]
    assert {part: found for part in parts if (found := holding(outputs, part))} == {}


async def test_a_key_from_a_source_stays_put_when_echoed_in_pieces(server, everything, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url("anthropic"))
    pieces = ["ECHO ", KEY[:7], KEY[7:14], KEY[14:], " done"]
    server.script(Say(pieces, thinking=KEY, delay=0.005))
    async with Retinue(keys=[lambda provider, state: KEY]) as team:
        with everything(team, content=True) as watching:
            await (agent := team.spawn("anthropic")).ask("go")
    outputs = watching.outputs(agent)
    assert server.requests[0].key == KEY
    assert holding(outputs, "ECHO") == WITH_CONTENT
    assert holding(outputs, KEY[7:14]) == set()


def stored_bytes(folder):
    return b"".join(
        path.read_bytes() for path in folder.glob("agents.db*") if path.is_file()
    ).decode("latin-1")


async def test_attaching_within_a_turn_and_detaching(team, server, spawn, everything):
    async def attach() -> str:
        attached.append(everything(agent))
        return "attached"

    attached = []
    agent = spawn(name="early", tools=[attach])
    server.script(Call("attach"), "done", "unheard")
    await agent.ask("go")
    await team.spawn("mock", name="stranger").ask("go")
    [watching] = attached
    watching.close()
    await agent.ask("go")
    outputs = watching.outputs(agent)
    assert watching.ledger.total.requests == 1
    assert holding(outputs, "early") == WITH_CONTENT | {"tree", "diagnostics"}
    assert holding(outputs, "stranger") == holding(outputs, "TurnStarted") == set()


async def test_states_may_change_in_other_threads(team, everything):
    def churn(agent):
        for n in range(50):
            agent.update(model=f"m{n}")

    with everything(team) as watching:
        agents = [team.spawn("mock") for _ in range(4)]
        threads = [threading.Thread(target=churn, args=(agent,)) for agent in agents]
        for thread, agent in zip(threads, agents, strict=True):
            thread.start()
            await agent.ask("hi")
        for thread in threads:
            await anyio.to_thread.run_sync(thread.join)
    assert watching.outputs(agent)["lines"].count("] state v") == 200
    changes = [event for event in read_log(watching.path) if isinstance(event, StateChanged)]
    for agent in agents:
        versions = [event.snapshot.version for event in changes if event.runtime_id == agent.id]
        assert versions == list(range(2, 52))
        assert watching.diagnostics.snapshot(agent)["changes"][-1]["version"] == 51


def strings_held_by(subscriber):
    pending, seen, strings = [subscriber], set(), set()
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            strings.add(value)
        elif id(value) not in seen and not isinstance(value, NOT_ITS_OWN):
            seen.add(id(value))
            pending += [*gc.get_referents(value), *(value if isinstance(value, dict) else ())]
    return strings


NOT_ITS_OWN = (type, ModuleType, FunctionType, Retinue, Subscription, logging.Logger)


async def test_long_closed_agents_are_forgotten(team, tmp_path):
    with (
        EventLog(team, tmp_path / "log") as log,
        UsageLedger(team) as ledger,
        Diagnostics(team, closed=10) as diagnostics,
        Console(team, io.StringIO()) as console,
        LogBridge(team) as bridge,
        OpenTelemetry(team) as tracing,
    ):
        team.spawn("mock", runtime_id="alive")
        for n in range(60):
            await (agent := team.spawn("mock", runtime_id=f"agent-{n}")).ask("hi")
            agent.update(model="other")
            await agent.close()
        ledger.drain()
        log.flush()
        assert "agent-0" not in strings_held_by(log)
        for subscriber in (ledger, diagnostics, console, bridge, tracing):
            assert strings_held_by(subscriber) & {"alive", "agent-0"} == {"alive"}


@pytest.mark.parametrize("kind", [UsageLedger, LogBridge, Console, Diagnostics, OpenTelemetry])
def test_a_wrong_source_is_a_clear_error(kind):
    with pytest.raises(StateError, match="attaches to a Retinue or an Agent"):
        kind("team")
    with pytest.raises(StateError, match="async with"):
        kind(Retinue())


def test_rich_and_opentelemetry_are_imported_only_when_used():
    script = """
import sys, retinue_telemetry
assert not {"rich", "opentelemetry"} & set(sys.modules)
sys.modules["opentelemetry"] = None
import retinue_telemetry.otel
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.endswith('pip install ".[otel]"\n')
