import io
import re
import sys
import unicodedata

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from retinue import Route, Subagent
from retinue_telemetry import Console, neutralise
from support.vendors import Call, Fail

HOSTILE = "\x1b]0;own\x07\x1b[2J\x9b1m\r\b\u202e[/bold]\nforged"
RICH_CONTROLS = re.compile(r"\x1b\[(\?25[lh]|[\d;]*m|2K|1A)|\r")


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """The last frame drawn."""
        return RICH_CONTROLS.sub("", self.getvalue().rpartition("\x1b[2K")[2])


@pytest.fixture(autouse=True)
def window(monkeypatch):
    for name, value in dict(TERM="xterm", COLUMNS="120", LINES="20").items():
        monkeypatch.setenv(name, value)
    for name in ("TTY_INTERACTIVE", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def eventful_run(server, spawn):
    async def run():
        spare = Route.of("anthropic:spare", base_url=server.url("anthropic"), api_key="test-key")
        task = Call("task", {"subagent": "scout", "prompt": "look"})
        server.script(task, Fail(429), Fail(503), "found", "done")
        scout = Subagent("scout", "Looks.", model="openai-chat:small")
        lead = spawn("openai-chat:big", name="lead", fallbacks=[spare], subagents=[scout])
        await lead.ask("go")
        lead.update(model="bigger")

    return run


async def test_a_file_gets_plain_lines_on_stderr_by_default(team, eventful_run, capsys):
    with Console(team):
        await eventful_run()
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines() == [
        "[lead] on openai-chat:big",
        "[lead] turn started",
        "[lead] openai-chat:big answered (10 in, 5 out, $0.0150)",
        "[lead] calling task",
        "[scout] on openai-chat:small",
        "[scout] turn started",
        "[scout] openai-chat:small failed (rate_limit, HTTP 429)",
        "[scout] retrying openai-chat:small in 0.0 s (try 2, rate_limit)",
        "[scout] openai-chat:small failed (unavailable, HTTP 503)",
        "[scout] fell back from openai-chat:small to anthropic:spare (unavailable)",
        "[scout] anthropic:spare answered (10 in, 5 out, $0.0150)",
        "[scout] turn finished (end; 10 in, 5 out, $0.0150)",
        "[scout] closed",
        "[lead] task returned (ok)",
        "[lead] openai-chat:big answered (10 in, 5 out, $0.0150)",
        "[lead] turn finished (end; 20 in, 10 out, $0.0300)",
        "[lead] state v2: model big -> bigger",
    ]


async def test_a_terminal_gets_a_tree_and_its_cursor_back(team, eventful_run):
    stdout = sys.stdout
    with Console(team, terminal := Terminal()):
        await eventful_run()
        assert sys.stdout is stdout  # which is no terminal, and so keeps what is printed to it
    assert [" ".join(line.split()) for line in terminal.screen().splitlines()] == [
        "agent model activity tokens cost subtree",
        "lead openai-chat:bigger idle 30 $0.0300 $0.0450",
        "│ state v2: model big -> bigger",
        "└─ scout anthropic:spare closed 15 $0.0150",
        "1 retry, 1 fallback; left openai-chat:small (unavailable)",
        "2 agents, 0 busy, 5 requests, 45 tokens, $0.0450",
    ]
    assert terminal.getvalue().endswith("\x1b[?25h")


async def test_a_crowd_fits_the_screen_and_the_busy_agent_is_on_it(team, server, spawn):
    async def dig() -> str:
        while "running dig" not in terminal.screen():
            await anyio.sleep(0.02)
        return terminal.screen()

    server.script(Call("dig"), "done")
    with Console(team, terminal := Terminal()), anyio.fail_after(10):
        for _ in range(998):
            team.spawn("mock")
        await spawn(name="parent").spawn(name="digger", tools=[dig]).ask("go")
    [screen] = server.requests[-1].last_results
    assert len(screen.splitlines()) < 20
    assert re.search(
        r"parent .*\n└─ digger .*running dig.*\n1,000 agents \(16 shown\), 1 busy", screen
    )


@pytest.mark.parametrize("live", [True, False])
async def test_hostile_text_is_shown_and_not_obeyed(team, server, spawn, live):
    server.script(HOSTILE)
    with Console(team, terminal := Terminal(), live, content=True):
        agent = spawn(name=HOSTILE)
        await agent.ask(HOSTILE)
        agent.update(params={"stop": [HOSTILE]})
    shown = RICH_CONTROLS.sub("", terminal.getvalue()) if live else terminal.getvalue()
    assert "␛]0;own␇␛[2J" in shown
    assert "[/bold]" in shown
    assert all(line.isprintable() for line in shown.split("\n"))
    assert "\nforged" not in shown


async def test_an_ascii_or_closed_file_does_no_harm(team, caplog):
    file = io.TextIOWrapper(raw := io.BytesIO(), "ascii")
    with Console(team, file):
        agent = team.spawn("mock:m", name="é")
        assert raw.getvalue() == b"[\\xe9] on mock:m\n"
        file.close()
        await agent.ask("hi")
    assert [record.levelname for record in caplog.records] == ["WARNING"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(st.characters(categories=["Cc", "Cs", "Cf", "L", "P"]))))
def test_neutralising_any_deltas_is_neutralising_their_whole(deltas):
    whole = neutralise("".join(deltas))
    assert "".join(map(neutralise, deltas)) == whole == neutralise(whole)
    assert not [c for c in whole if unicodedata.category(c) in ("Cc", "Cs") and c not in "\n\t"]


def test_ordinary_text_is_left_alone():
    text = "def f():\n\treturn 'é 漢字 שלום 👩\u200d💻'"
    assert neutralise(text) == text
