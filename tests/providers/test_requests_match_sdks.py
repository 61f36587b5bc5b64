"""Streaming requests bypass the official SDKs, so check that they go where the SDKs' would."""

from typing import get_args

import httpx2
import pytest

from retinue import Bearer
from retinue_providers.catalog import spec_of

KEY = "test-key"
HELLO = [{"role": "user", "content": "Hi"}]
MEANINGFUL = (
    "authorization",
    "x-goog-api-key",
    "anthropic-version",
    "anthropic-beta",
    "content-type",
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def official_request(wire, **credential):
    """What the SDK sends with its own default base URL. The transport opens no socket."""
    sent = []

    def answer(request):
        sent.append(request)
        return httpx2.Response(200, content=b"", headers={"content-type": "text/event-stream"})

    http = httpx2.Client(transport=httpx2.MockTransport(answer), trust_env=False)
    model = spec_of(wire).default_model
    if wire == "anthropic":
        from anthropic import Anthropic

        client = Anthropic(http_client=http, open_telemetry=False, **credential)
        client.messages.create(model=model, max_tokens=9, messages=HELLO, stream=True)
    elif wire == "gemini":
        from google.genai import Client

        client = Client(http_options={"httpx_client": http}, **credential)
        list(client.models.generate_content_stream(model=model, contents="Hi"))
    else:
        from openai import OpenAI

        client = OpenAI(http_client=http, **credential)
        if wire == "openai":
            client.responses.create(model=model, input="Hi", stream=True)
        else:
            client.chat.completions.create(model=model, messages=HELLO, stream=True)
    return sent[0]


def meaningful(headers):
    return {name: headers.get(name) for name in MEANINGFUL}


async def test_the_url_and_headers_are_the_sdks(wire, spawn, server):
    theirs = official_request(wire, api_key=KEY)
    await spawn(wire, api_key=KEY).ask("Hi")
    ours = server.requests[-1]
    path = f"http://127.0.0.1:{server.port}{ours.path}".removeprefix(server.url(wire))
    assert (ours.method, spec_of(wire).base_url + path) == (theirs.method, str(theirs.url))
    assert meaningful(ours.headers) == meaningful(theirs.headers)


async def test_a_bearer_token_is_sent_as_anthropics_sdk_sends_it(team, server):
    theirs = official_request("anthropic", auth_token=KEY)
    await team.spawn("anthropic", base_url=server.url("anthropic"), auth=Bearer(KEY)).ask("Hi")
    assert meaningful(server.requests[-1].headers) == meaningful(theirs.headers)
    assert "x-api-key" not in server.requests[-1].headers


async def test_a_compatible_server_also_gets_anthropics_older_key_header(spawn, server):
    await spawn("anthropic", api_key=KEY).ask("Hi")
    assert server.requests[-1].headers["x-api-key"] == KEY


def literals(hint):
    return {hint} if isinstance(hint, str) else {x for arg in get_args(hint) for x in literals(arg)}


def test_default_and_tier_models_are_in_the_sdks_lists(wire):
    from anthropic.types import Model
    from google.genai.interactions import Model as GeminiModel
    from openai.types import ChatModel, EmbeddingModel

    spec = spec_of(wire)
    listed = {"anthropic": Model, "gemini": GeminiModel}.get(wire, ChatModel)
    assert {spec.default_model, *spec.tiers.values()} <= literals(listed)
    if listed is ChatModel:
        assert spec.embedding_model in literals(EmbeddingModel)
