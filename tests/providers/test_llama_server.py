"""Agents against a real llama-server, in the three formats that it serves."""

import math
from dataclasses import dataclass

import pytest

from retinue import Limits, Retinue, Route
from support.llama import llama_server  # noqa: F401

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("llama")]

PATHS = {"openai-chat": "/v1", "openai": "/v1", "anthropic": ""}
# No model could guess these.
TEMPERATURES = {"Paris": "17", "Oslo": "31", "Lima": "44"}


@pytest.fixture
def route(llama_server):  # noqa: F811
    def to(provider):
        params = {"temperature": 0, "max_tokens": 60}
        return Route.of(
            f"{provider}:smollm2", base_url=llama_server + PATHS[provider], params=params
        )

    return to


def weather_agent(team, route, asked):
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return f"{TEMPERATURES[city]} degrees and foggy"

    return team.spawn(route, tools=[get_weather], limits=Limits(steps=3))


def question(city):
    return f"Use the get_weather tool to find the weather in {city}."


# The model is slow, so the two tool tests share the event loops between them.
@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("provider", PATHS)
async def test_an_agent_calls_a_tool_and_uses_its_result(route, provider, anyio_backend):
    asked = []
    async with Retinue() as team:
        reply = await weather_agent(team, route(provider), asked).ask(question("Paris"))
    assert asked == ["Paris"]
    assert "17" in reply.text
    assert "tool_call" not in reply.text
    assert (reply.provider, reply.usage.requests) == (provider, 2)
    assert reply.usage.input_tokens > reply.usage.output_tokens > 0


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_one_conversation_with_tool_calls_moves_across_all_three_formats(
    route, anyio_backend
):
    asked = []
    async with Retinue() as team:
        agent = weather_agent(team, route("openai-chat"), asked)
        for provider, city in zip(PATHS, TEMPERATURES, strict=True):
            agent.update(route(provider))
            reply = await agent.ask(question(city))
            assert reply.provider == provider
            assert TEMPERATURES[city] in reply.text
        assert [message.provider for message in agent.history if message.calls] == list(PATHS)
    assert asked == list(TEMPERATURES)


@dataclass
class Person:
    name: str
    age: int


async def test_typed_output_over_chat_completions(route):
    async with Retinue() as team:
        reply = await team.spawn(route("openai-chat")).ask("Ada is 36 years old.", output=Person)
    assert reply.output == Person("Ada", 36)


async def test_embeddings_put_similar_texts_closer(route):
    texts = ["The cat sat on the mat.", "A kitten lay on the rug.", "SELECT id FROM orders;"]
    async with Retinue() as team:
        cat, kitten, query = await team.spawn(route("openai-chat")).embed(texts)
    assert len(cat) == 960
    assert math.dist(cat, kitten) < math.dist(cat, query)
