"""The local provider on a trained model: RETINUE_LOCAL_MODEL, which is SmolLM2-360M or better."""

import os
from dataclasses import dataclass

import pytest

from retinue import Limits, Retinue

MODEL = os.environ.get("RETINUE_LOCAL_MODEL")

pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(not MODEL, reason="needs a model's name or folder in RETINUE_LOCAL_MODEL"),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"  # test_local.py covers trio


async def test_it_answers_from_its_knowledge_and_from_the_history():
    history = [
        {"role": "user", "content": "I live in France."},
        {"role": "assistant", "content": "Noted."},
    ]
    async with Retinue() as team:
        agent = team.spawn(f"local:{MODEL}", history=history, params={"max_tokens": 16})
        reply = await agent.ask("What is the capital of my country?")
    assert "Paris" in reply.text


async def test_it_calls_a_tool_and_uses_the_result():
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "17 degrees and foggy"

    async with Retinue() as team:
        agent = team.spawn(
            f"local:{MODEL}", tools=[get_weather], params={"max_tokens": 50}, limits=Limits(steps=3)
        )
        reply = await agent.ask("Use the get_weather tool to find the weather in Paris.")
    assert asked == ["Paris"]
    assert "17" in reply.text


@dataclass
class Person:
    name: str
    age: int


async def test_it_gives_typed_output():
    async with Retinue() as team:
        agent = team.spawn(f"local:{MODEL}", params={"max_tokens": 50})
        reply = await agent.ask("Ada is 36 years old.", output=Person)
    assert reply.output == Person("Ada", 36)
