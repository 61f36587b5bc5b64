"""What the real programs once wrote, played back by a stand-in."""

import pytest

from retinue import ProviderError, Retinue, Retry
from retinue.events import TextDelta, ToolCalled, ToolReturned

ANSWER = "Hello from the mock."
OWN_TOOLS = {
    "claude-code": ["Read", "mcp__demo__add"],
    "codex": ["command_execution", "add"],
    "copilot": ["view", "demo-add"],
}
# Copilot's usage is not in its output, and so not in the recordings.
USAGE_FILE = """
if path := option("--usage-output-file"):
    usage = {"inputTokens": 120 * calls, "outputTokens": 7 * calls, "cacheReadTokens": 20 * calls}
    Path(path).write_text(json.dumps({"modelMetrics": {"gpt-4.1": {"usage": usage}}}))
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=OWN_TOOLS)
def name(request):
    return request.param


@pytest.fixture
def play(fake, recordings, name):
    def play(case, calls=0):
        path = recordings / "cli" / f"{name}-{case}.jsonl"
        fake.plan(f"calls = {calls}{USAGE_FILE}print(Path({str(path)!r}).read_text())")

    return play


@pytest.mark.parametrize(("case", "calls"), [("text", 1), ("tool", 3)])
async def test_text_tools_and_usage(fake, play, name, events, case, calls):
    play(case, calls)

    reply = await fake.spawn(name).ask("Hello")

    assert reply.text == "".join(e.text for e in events if isinstance(e, TextDelta)) == ANSWER
    usage = (reply.usage.input_tokens, reply.usage.cache_read_tokens, reply.usage.output_tokens)
    assert usage == (120 * calls, 20 * calls, 7 * calls)
    called = [event for event in events if isinstance(event, ToolCalled)]
    returned = [event for event in events if isinstance(event, ToolReturned)]
    assert [call.name for call in called] == (OWN_TOOLS[name] if case == "tool" else [])
    assert [(r.call_id, r.outcome) for r in returned] == [(c.call_id, "ok") for c in called]
    if case == "tool":
        assert "forty-two" in returned[0].text
        assert (called[1].arguments, returned[1].text) == ({"a": 2, "b": 3}, "5")


@pytest.mark.parametrize(("status", "kind"), [(429, "rate_limit"), (401, "auth")])
async def test_errors(fake, play, name, status, kind):
    play(status)

    async with Retinue(retry=Retry(attempts=1)) as team:
        with pytest.raises(ProviderError) as caught:
            await fake.spawn(name, team=team).ask("Hello")

    assert (caught.value.kind, caught.value.status, caught.value.partial) == (kind, status, "")
    assert ("Log in with" in str(caught.value)) == (kind == "auth")
