"""The agent's own tools, called by a program over MCP."""

import json
import os

import anyio
import pytest

from retinue import LimitError, Limits, ProviderError, Retinue, Retry, Subagent, tool
from retinue.events import ToolCalled, ToolReturned


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def test_calls_enter_the_history_and_the_session_still_resumes(fake, events):
    fake.plan("say('Adding.'); finish(Mcp().call('add', a=1, b=2))")
    agent = fake.spawn(tools=[add])

    await agent.ask("Add")
    await agent.ask("Thanks")

    said = [(message.role, message.text) for message in agent.history[1:4]]
    assert said == [("assistant", "Adding."), ("tool", "3"), ("assistant", "3")]
    assert [e.name for e in events if isinstance(e, ToolCalled | ToolReturned)] == ["add", "add"]
    assert fake.runs[1].resumed == "session-0"


async def test_text_that_arrives_after_its_call_is_still_recorded_before_it(fake):
    fake.plan(
        "m = Mcp(); m.send('tools/call', 1, name='add', arguments={'a': 1, 'b': 2})\n"
        "m.send('ping', 2); m.receive()\n"
        "say('Adding.'); use('mcp__retinue__add'); finish(m.text())"
    )
    agent = fake.spawn(tools=[add])

    await agent.ask("Add")

    assert [message.text for message in agent.history] == ["Add", "Adding.", "3", "3"]


async def test_the_server_is_private_and_survives_bad_messages(fake):
    fake.plan(
        "m = Mcp(); print('nonsense', file=m.relay.stdin); m.send('nothing/known', 1)\n"
        "m.send('tools/list', 2); replies = [m.receive() for _ in range(3)]\n"
        "mode = os.stat(Path(m.socket).parent).st_mode & 0o777\n"
        "finish(json.dumps([replies, mode, m.socket, m.call('subtract')]))"
    )

    replies, mode, socket, unknown = json.loads((await fake.spawn(tools=[add]).ask("Go")).text)

    assert [reply["error"]["code"] for reply in replies[:2]] == [-32700, -32601]
    assert replies[2]["result"]["tools"][0]["inputSchema"]["required"] == ["a", "b"]
    assert (mode, os.path.exists(socket)) == (0o700, False)
    assert "no tool named 'subtract'" in unknown


async def test_parallel_calls_run_one_at_a_time_and_a_withdrawn_one_not_at_all(fake):
    log = []

    async def work(n: int) -> int:
        """Work."""
        log.append(n)
        await anyio.sleep(0.01)
        log.append(-n)
        return n

    fake.plan(
        "m = Mcp(); m.send('tools/call', 'c', name='work', arguments={'n': 3})\n"
        "m.send('notifications/cancelled', requestId='c'); m.send('ping', 1); m.receive()\n"
        "m.start_call('work', 'a', n=1); m.start_call('work', 'b', n=2)\n"
        "finish(m.text() + m.text())"
    )

    assert (await fake.spawn(tools=[work]).ask("Work")).text == "12"
    assert log == [1, -1, 2, -2]


async def test_approvals_and_subagents_apply(fake):
    fake.plan(
        "m = Mcp(); finish(m.call('add', a=1, b=2) + m.call('task', subagent='aide', prompt='Go'))",
        "finish(' The aide reports.')",
    )
    agent = fake.spawn(tools=[tool(add, approval=True)], subagents=[Subagent("aide", "Helps.")])

    reply = await agent.ask("Go")

    assert "denied" in reply.text and "The aide reports." in reply.text


async def test_a_limit_ends_the_program_and_arrives_as_itself(fake):
    fake.plan("m = Mcp()\nfor n in range(99): m.call('add', a=n, b=1)")

    with pytest.raises(LimitError):
        await fake.spawn(tools=[add], limits=Limits(steps=3)).ask("Add")


async def test_after_a_call_there_is_no_retry_and_no_fallback(fake):
    fake.plan("Mcp().call('add', a=1, b=2); fail('Busy', 429)")
    agent = fake.spawn(tools=[add], fallbacks=["mock"])

    with pytest.raises(ProviderError):
        await agent.ask("Add")
    assert len(fake.runs) == 1

    await agent.proceed()
    assert "add (ok): 3" in fake.runs[1].prompt


async def test_slow_tools_of_either_kind_are_not_silence(fake):
    async def slow() -> str:
        """Take a while."""
        await anyio.sleep(1.1)
        return "Slept."

    fake.plan("text = Mcp().call('slow'); use('Bash'); time.sleep(1.1); finish(text)")

    async with Retinue(retry=Retry(idle_timeout=1)) as team:
        assert (await fake.spawn(team=team, tools=[slow]).ask("Wait")).text == "Slept."


async def test_cancelling_during_a_call_leaves_a_valid_history(fake):
    async def stop() -> None:
        """Cancel the turn."""
        agent.cancel()
        await anyio.sleep_forever()

    fake.plan("Mcp().call('stop')")
    agent = fake.spawn(tools=[stop])

    assert (await agent.ask("Stop")).stop_reason == "cancelled"
    assert agent.history[-1].parts[0].outcome == "interrupted"


async def test_a_program_that_delegates_does_not_hold_the_only_request_slot(fake):
    fake.plan("finish(Mcp().call('task', subagent='aide', prompt='Go'))", "finish('Done.')")

    async with Retinue(max_concurrency=1) as team:
        agent = fake.spawn(team=team, subagents=[Subagent("aide", "Helps.")])
        with anyio.fail_after(30):
            assert "Done." in (await agent.ask("Go")).text
