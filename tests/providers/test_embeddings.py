"""Embeddings and model lists, which go through the official SDKs."""

import json
import math

import pytest

from retinue import ProviderError, Route, StateError
from support.vendors import MODELS, Fail, Raw, VendorServer, embedding_of, sdk_type_errors

EMBEDDERS = ("openai", "openai-chat", "gemini")
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])

DECOY_VALUES = """
    ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN ANTHROPIC_PROFILE ANTHROPIC_ORGANIZATION_ID
    ANTHROPIC_WORKSPACE_ID OPENAI_API_KEY OPENAI_ADMIN_KEY OPENAI_ORG_ID OPENAI_PROJECT_ID
    GOOGLE_API_KEY GEMINI_API_KEY GOOGLE_CLOUD_PROJECT GOOGLE_CLOUD_LOCATION
    GOOGLE_GENAI_API_VERSION GOOGLE_GENAI_REPLAY_ID
""".split()
DECOY_ADDRESSES = """
    ANTHROPIC_BASE_URL OPENAI_BASE_URL GOOGLE_GEMINI_BASE_URL GOOGLE_VERTEX_BASE_URL
""".split()


def vectors(*rows):
    data = [{"index": index, "embedding": embedding} for index, embedding in rows]
    return Raw(json.dumps({"data": data}).encode(), content_type="application/json")


@pytest.mark.parametrize("wire", EMBEDDERS)
async def test_texts_are_batched_and_come_back_in_order(wire, spawn, server):
    texts = [f"text {number}" for number in range(130)]
    agent = spawn(wire)
    assert await agent.embed(texts) == [embedding_of(text) for text in texts]
    assert (len(server.requests), agent.usage.requests, agent.history) == (2, 2, ())
    assert agent.usage.input_tokens == (0 if wire == "gemini" else 260)
    assert "embedding" in server.requests[0].model
    assert sdk_type_errors(server.requests[-1]) == []


@on_asyncio
async def test_a_named_model_gets_one_vector_for_each_text(spawn, server):
    got = await spawn("gemini").embed(["a", "b\udc00"], model="gemini-embedding-2")
    assert got == [embedding_of("a"), embedding_of("b\ufffd")]
    assert server.requests[-1].model == "gemini-embedding-2"


@on_asyncio
async def test_an_empty_list_and_bad_input_send_nothing(spawn, server):
    agent = spawn("openai")
    assert await agent.embed([]) == []
    for texts in ("one string", ["a", ""], [1]):
        with pytest.raises(StateError, match="list of strings"):
            await agent.embed(texts)
    with pytest.raises(ProviderError, match="no embeddings"):
        await spawn("anthropic").embed(["a"])
    assert server.requests == []


@on_asyncio
async def test_vectors_are_sorted_and_checked(spawn, server):
    agent = spawn("openai")
    server.script(vectors((1, [2.0]), (0, [1.0])))
    assert await agent.embed(["a", "b"]) == [[1.0], [2.0]]
    for answer in (
        vectors((0, [1.0])),
        vectors((0, [1.0]), (1, None)),
        vectors((0, [1.0]), (1, [])),
        vectors((0, [1.0]), (1, [[2.0]])),
        Raw(b"<html>"),
    ):
        server.script(answer)
        with pytest.raises(ProviderError) as caught:
            await agent.embed(["a", "b"])
        assert caught.value.kind == "protocol"


@on_asyncio
@pytest.mark.parametrize("wire", EMBEDDERS)
async def test_a_failure_is_retried_by_one_layer_and_never_falls_back(wire, spawn, server):
    agent = spawn(wire, fallbacks=[Route.of("mock")])
    server.script(*[Fail(503)] * 3)
    with pytest.raises(ProviderError) as caught:
        await agent.embed(["a"])
    assert (caught.value.kind, len(server.requests)) == ("unavailable", 3)


async def test_the_sdks_take_nothing_from_the_environment(wire, spawn, server, monkeypatch):
    with VendorServer() as decoy:
        settings = dict.fromkeys(DECOY_VALUES, "decoy") | dict.fromkeys(
            DECOY_ADDRESSES, decoy.url(wire)
        )
        for vendor in ("ANTHROPIC", "OPENAI"):
            settings[f"{vendor}_CUSTOM_HEADERS"] = "Authorization: Bearer decoy\nX-Extra: decoy"
        settings |= {
            "GOOGLE_GENAI_USE_VERTEXAI": "true",
            "GOOGLE_GENAI_USE_ENTERPRISE": "true",
            "GOOGLE_GENAI_CLIENT_MODE": "replay",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        for key in ("test-key", None):
            agent = spawn(wire, api_key=key)
            assert await agent.models() == list(MODELS[wire])
            if wire in EMBEDDERS:
                assert await agent.embed(["a"]) == [embedding_of("a")]
            assert server.requests[-1].key == key
    assert decoy.requests == []
    for seen in server.requests:
        assert "decoy" not in f"{seen.path} {seen.headers}" and "cookie" not in seen.headers


@on_asyncio
async def test_a_failed_model_list_is_classified(wire, spawn, server):
    server.script(Fail(401))
    with pytest.raises(ProviderError) as caught:
        await spawn(wire).models()
    assert (caught.value.kind, len(server.requests)) == ("auth", 1)


@on_asyncio
async def test_the_mock_puts_texts_that_share_words_closer(team):
    texts = ["the cat sat", "the cat slept", "select id from orders", "?"]
    cat, other_cat, query, mark = await team.spawn("mock").embed(texts)
    assert math.dist(cat, other_cat) < math.dist(cat, query)
    assert math.hypot(*mark) == 1
