import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass

import anyio
import pytest

import retinue
from retinue import LimitError, Limits, StateError, StoreError, Subagent, blocking
from retinue.events import TurnFinished
from retinue.testing import Call, Script


@pytest.fixture
def open_team(anyio_backend):
    threads, teams = set(threading.enumerate()), []

    def open_team(*steps, **options):
        inner = Script(*steps, then="ok").team(**options) if steps else retinue.Retinue(**options)
        teams.append(blocking.Retinue(inner, backend=anyio_backend))
        return teams[-1]

    yield open_team
    for team in teams:
        team.close()
    assert "retinue" not in {thread.name for thread in set(threading.enumerate()) - threads}


@pytest.mark.parametrize("name", ["Retinue", "Agent", "TurnStream"])
def test_it_has_every_public_member_of_the_async_interface(name):
    public = {member for member in dir(getattr(retinue, name)) if not member.startswith("_")}
    assert public <= set(dir(getattr(blocking, name)))


def test_a_conversation_over_http_switches_provider(open_team, server):
    server.script("one", "two")
    agent = open_team().spawn("anthropic", base_url=server.url("anthropic"), api_key="k")
    assert agent.ask("first").text == "one"
    agent.update("gemini", base_url=server.url("gemini"), api_key="k")
    with agent.stream("second") as turn:
        assert "".join(turn.text()) == "two"
    assert turn.reply.provider == "gemini" and len(agent.history) == 4


async def test_it_works_inside_a_running_event_loop_as_in_a_notebook():
    with blocking.Retinue() as team:
        agent = team.spawn("mock")
        assert agent.ask("hi").text == "[mock] hi"
        with agent.stream("again") as turn:
            assert isinstance(list(turn)[-1], TurnFinished)


def test_children_are_blocking_too(open_team):
    @dataclass
    class Answer:
        n: int

    team = open_team()
    parent = team.spawn("mock")
    child = parent.spawn()
    assert parent.children == (child,) and team.agents[child.id] == child
    assert parent.children[0].ask("go", output=Answer).output == Answer(0)
    assert [reply.text for reply in parent.map(["a", "b"])] == ["[mock] a", "[mock] b"]
    child.close()
    assert parent.children == ()


def test_tools_can_be_changed(open_team):
    def look() -> str:
        return "seen"

    agent = open_team(Call("look")).spawn("mock")
    agent.tools = [look]
    agent.ask("go")
    assert len(agent.tools) == 1 and agent.history[2].text == "seen"


def test_a_streams_text_leaves_out_subagents(open_team):
    team = open_team(Call("task", {"subagent": "s", "prompt": "go"}), "theirs", "mine")
    with team.spawn("mock", subagents=[Subagent("s", "Helps.")]).stream("go") as turn:
        assert list(turn.text()) == ["mine"]


def test_errors_arrive_as_themselves_and_the_turn_proceeds(open_team):
    agent = open_team().spawn("mock", limits=Limits(tokens=0))
    with pytest.raises(LimitError):
        agent.ask("go")
    with pytest.raises(LimitError), agent.stream() as turn:
        list(turn)
    agent.limits = Limits()
    assert agent.proceed().text == "[mock] go"


def read_stream(agent, prompt):
    with agent.stream(prompt) as turn:
        list(turn)


@pytest.mark.parametrize("ask", [blocking.Agent.ask, read_stream])
def test_ctrl_c_cancels_the_turn_and_keeps_the_conversation(open_team, ask):
    async def slow() -> None:
        signal.raise_signal(signal.SIGINT)
        await anyio.sleep_forever()

    ends = []
    agent = open_team("Hello.", Call("slow")).spawn("mock", tools=[slow])
    agent.subscribe(lambda event: ends.append(event.stop_reason), TurnFinished)
    agent.ask("Hi.")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ask(agent, "Work.")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert ends == ["end", "cancelled"]
    assert agent.history[-1].parts[0].outcome == "interrupted"
    assert agent.proceed().text == "ok"
    assert [message.text for message in agent.history[:3]] == ["Hi.", "Hello.", "Work."]


@pytest.mark.parametrize("stop", ["cancel", "close the team"])
def test_another_thread_can_stop_a_turn(open_team, stop):
    started = threading.Event()

    async def hang(request):
        started.set()
        await anyio.sleep_forever()

    team = open_team(hang)
    agent = team.spawn("mock")
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(agent.ask, "go")
        started.wait()
        if stop == "cancel":
            agent.cancel()
        else:
            team.close()
        assert asking.result().stop_reason == "cancelled"


def test_leaving_a_stream_early_cancels_it(open_team):
    agent = open_team(lambda request: anyio.sleep_forever()).spawn("mock")
    with agent.stream("go") as turn:
        next(turn)
    assert turn.reply.stop_reason == "cancelled"


def test_a_reader_can_ask_in_the_middle_of_a_long_stream(open_team):
    agent = open_team(" ".join(map(str, range(2000)))).spawn("mock")
    with agent.stream("go") as turn:
        assert agent.ask("next").text == "ok"
        assert len("".join(turn.text()).split()) == 2000


def test_sync_tools_can_block_and_see_the_callers_context(open_team):
    tenant = ContextVar("tenant")

    def other() -> str:
        return team.spawn("mock").ask(tenant.get()).text

    def itself() -> str:
        return agent.ask("again").text

    async def on_the_loop() -> str:
        return agent.ask("again").text

    calls = [Call("other"), Call("itself"), Call("on_the_loop")]
    team = open_team(calls, lambda request: request.messages[-1].text)
    agent = team.spawn("mock", tools=[other, itself, on_the_loop])
    tenant.set("ann")
    agent.ask("go")
    answered, deadlock, blocked = (result.text for result in agent.history[2].parts)
    assert answered == "ann" and "waiting for this tool" in deadlock and "cannot block" in blocked


def test_a_closed_team_says_so_and_its_histories_stay_readable(open_team):
    team = open_team()
    agent = team.spawn("mock")
    agent.ask("go")
    team.close()
    agent.close()
    assert len(agent.history) == 2
    for call in (lambda: agent.ask("go"), lambda: team.spawn("mock"), lambda: agent.stream("go")):
        with pytest.raises(StateError) as caught:
            call()
        assert caught.value.code == "team.closed"


def test_a_store_that_cannot_open_leaves_no_thread(open_team, tmp_path):
    with pytest.raises(StoreError):
        open_team(store=tmp_path)


def test_a_script_that_never_closes_exits_and_its_agent_is_restored(tmp_path):
    program = (
        "import sys; from retinue.blocking import Retinue\n"
        "agent = Retinue(store=sys.argv[1]).spawn('mock', runtime_id='a',\n"
        "    instructions=lambda: 'x')\n"
        "agent.ask('one'); agent.update(model='other')"
    )
    store = tmp_path / "agents.db"
    ended = subprocess.run([sys.executable, "-c", program, store], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")
    with blocking.Retinue(store=store) as team:
        agent = team.restore("a")
        assert agent.ask("two").model == "other" and agent.history[0].text == "one"
