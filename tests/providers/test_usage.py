"""Each vendor counts tokens its own way, and all come out alike."""

import pytest

from retinue import Price, ProviderError, Retinue, Route
from retinue.events import ApiError, ApiResponse
from support.streams import DONE, candidate, chunk, completed, message, stream
from support.vendors import Fail, Say


@pytest.fixture
def anyio_backend():
    return "asyncio"


def counts(usage):
    """Input, output, cache reads, cache writes and reasoning."""
    cached = usage.cache_read_tokens, usage.cache_write_tokens
    return usage.input_tokens, usage.output_tokens, *cached, usage.reasoning_tokens


async def test_input_includes_cached_tokens_and_output_includes_reasoning(wire, spawn, server):
    server.script(Say(["a", "b"], thinking="Hm.", usage=(100, 20), cached=60))
    assert counts((await spawn(wire).ask("Go.")).usage)[:3] == (100, 20, 60)


CACHED = {"cache_read_input_tokens": 50, "cache_creation_input_tokens": 30, "output_tokens": 9}
ITERATIONS = [
    {"type": "compaction", "input_tokens": 1000, "output_tokens": 100},
    {"type": "fallback_message", "input_tokens": 7, "output_tokens": 9},
]
CHAT = {"prompt_tokens": 9, "completion_tokens": 4}
DETAILS = {
    "input_tokens": 9,
    "output_tokens": 4,
    "input_tokens_details": {"cached_tokens": 5, "cache_write_tokens": 2},
    "output_tokens_details": {"reasoning_tokens": 3},
}
GEMINI = {"promptTokenCount": 9, "toolUsePromptTokenCount": 20, "thoughtsTokenCount": 3}
REPORTS = (
    ("anthropic", message(usage=CACHED | {"input_tokens": None}), (87, 9, 50, 30, 0)),
    ("anthropic", message(usage={"input_tokens": 40, "output_tokens": 9}), (40, 9, 0, 0, 0)),
    (
        "anthropic",
        message(usage={"output_tokens": 9, "iterations": ITERATIONS}),
        (1007, 109, 0, 0, 0),
    ),
    ("openai", [completed(usage=DETAILS)], (9, 4, 5, 2, 3)),
    ("openai", [completed(usage=None)], (0, 0, 0, 0, 0)),
    (
        "openai-chat",
        [chunk({"content": "a"}, usage=CHAT), chunk({"content": "b"}, usage=CHAT), DONE],
        (9, 4, 0, 0, 0),
    ),
    ("openai-chat", [chunk(finish="stop", x_groq={"usage": CHAT}), DONE], (9, 4, 0, 0, 0)),
    (
        "openai-chat",
        [chunk(finish="stop"), {"choices": [], "usage": CHAT | {"prompt_cache_hit_tokens": 6}}],
        (9, 4, 6, 0, 0),
    ),
    (
        "openai-chat",
        [chunk(usage=CHAT), chunk(usage={"prompt_tokens": 0, "completion_tokens": None}), DONE],
        (9, 4, 0, 0, 0),
    ),
    (
        "gemini",
        [
            candidate(usageMetadata=GEMINI),
            candidate(finish="STOP", usageMetadata=GEMINI | {"candidatesTokenCount": 4}),
        ],
        (29, 7, 0, 0, 3),
    ),
    (
        "gemini",
        [
            candidate(usageMetadata=GEMINI),
            candidate(finish="STOP", usageMetadata={"candidatesTokenCount": 4}),
        ],
        (29, 7, 0, 0, 3),
    ),
)


async def test_each_way_of_reporting_is_read(spawn, server):
    for wire, events, expected in REPORTS:
        server.script(stream(*events))
        assert counts((await spawn(wire).ask("Go.")).usage) == expected, events


@pytest.mark.parametrize("wire", ["anthropic", "gemini"])
async def test_a_failed_request_counts_what_was_reported(wire, spawn, server, events):
    server.script(Say(["a", "b"], usage=(100, 20), error_after=1))
    agent = spawn(wire)
    with pytest.raises(ProviderError):
        await agent.ask("Go.")
    [failed] = [event for event in events if isinstance(event, ApiError)]
    assert failed.usage.input_tokens == agent.usage.input_tokens == 100


@pytest.mark.parametrize("wire", ["anthropic", "gemini"])
async def test_a_cancelled_request_counts_what_was_reported(wire, spawn, server):
    server.script(Say(["a", "b"], usage=(100, 20), hang_after=1))
    agent = spawn(wire)
    async with agent.stream("Go.") as turn:
        await anext(turn.text())
    assert (agent.usage.input_tokens, agent.usage.requests) == (100, 1)


async def test_usage_is_priced_for_the_model_that_served(server):
    prices = {"anthropic": Price(1000, 1000), "gemini": Price(2, 10, cache_read=1)}
    async with Retinue(prices=prices) as team:
        served = []
        team.subscribe(served.append, ApiResponse)
        fallback = Route.of("gemini", base_url=server.url("gemini"))
        agent = team.spawn("anthropic", base_url=server.url("anthropic"), fallbacks=[fallback])
        server.script(Fail.quota(), Say("Hi", usage=(100, 20), cached=60))
        reply = await agent.ask("Go.")
    assert [(event.provider, event.usage.input_tokens) for event in served] == [("gemini", 100)]
    assert (reply.usage.requests, reply.usage.cost) == (2, pytest.approx(340e-6))


async def test_default_models_have_a_price_and_unknown_ones_have_none(wire, spawn):
    assert (await spawn(wire).ask("Go.")).usage.cost > 0
    assert (await spawn(f"{wire}:unheard-of").ask("Go.")).usage.cost is None
