from contextlib import asynccontextmanager

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from retinue import Retinue, Route, StateError
from retinue.testing import Script
from retinue_hosts.gateway import Gateway
from support.vendors import Fail, Say

HELLO = [{"role": "user", "content": "Hello"}]
PROGRAMS = ["claude-code", "codex", "copilot"]
ON_THIS_MACHINE = ["local", *PROGRAMS]


def generate(http, headers=None, **body):
    return http.post("/v1/generate", json={"prompt": "Hello", **body}, headers=headers)


def chat(http, model, key, **body):
    body = {"model": model, "messages": HELLO, **body}
    return http.post("/v1/chat/completions", json=body, headers={"authorization": f"Bearer {key}"})


def error(response):
    return response.status_code, response.json()["error"]["code"]


@asynccontextmanager
async def opened(team):
    async with team:
        yield


def test_generate_returns_the_documented_fields(serve, server):
    server.script(Say("Hi.", usage=(3, 2)))
    answer = generate(serve(), provider={"name": "gemini", "model": "m"}).json()
    usage = answer.pop("usage")
    assert answer == {"text": "Hi.", "output": None, "provider": "gemini", "model": "m"}
    assert (usage["input_tokens"], usage["output_tokens"]) == (3, 2)


@pytest.mark.parametrize(
    ("named", "headers", "default", "provider", "key"),
    [
        ("gemini", {"x-ai-provider": "anthropic"}, "openai", "gemini", None),
        (None, {"x-ai-provider": "Anthropic", "x-openai-key": "o"}, "gemini", "anthropic", None),
        (None, {"x-openai-key": "o", "x-idempotency-key": "i"}, "gemini", "openai", "o"),
        (None, {"x-openai-key": "o", "x-gemini-key": "g"}, "gemini", "gemini", "g"),
        (None, {"x-openai-key": "o", "x-ai-key": "any"}, "gemini", "gemini", "any"),
        (None, {"x-openai-key": "o", "x-ai-key": "o"}, "gemini", "openai", "o"),
        (None, {}, "anthropic", "anthropic", None),
        (None, {"x-gemini-key": "g"}, "", "openai", None),
        ("anthropic", {"x-anthropic-key": "a", "x-gemini-key": "g"}, "", "anthropic", "a"),
        ("gemini", {"x-ai-key": "any", "x-gemini-key": "g"}, "", "gemini", "any"),
        (None, {"authorization": "Bearer for-the-outer-app"}, "", "openai", None),
    ],
)
def test_provider_and_key_follow_the_stated_order(
    serve, server, monkeypatch, named, headers, default, provider, key
):
    monkeypatch.setenv("AI_PROVIDER", default)
    assert generate(serve(), headers, provider={"name": named}).json()["provider"] == provider
    [seen] = server.requests
    assert (seen.wire, seen.key) == (provider, key or f"operator-{provider}-key")


def test_the_bearer_none_stands_for_no_key(serve, server):
    assert chat(serve(), "gemini", "none").status_code == 200
    assert error(chat(serve(hosted=True), "gemini", "none")) == (402, "BYOK_REQUIRED")
    assert [seen.key for seen in server.requests] == ["operator-gemini-key"]


def test_a_bare_model_goes_to_the_default_provider(serve):
    assert chat(serve(), "gpt-x", "k").json()["model"] == "openai:gpt-x"


@pytest.mark.parametrize("name", ["antropic", "mock", "openai-chat", " Codex", *ON_THIS_MACHINE])
def test_an_unlisted_provider_is_refused(serve, server, name):
    assert error(generate(serve(), provider={"name": name})) == (400, "INVALID_PROVIDER")
    assert error(generate(serve(), {"x-ai-provider": name.strip()})) == (400, "INVALID_PROVIDER")
    assert error(chat(serve(), f"{name}:model", "k")) == (400, "INVALID_PROVIDER")
    assert server.requests == []


@pytest.mark.parametrize("name", ON_THIS_MACHINE)
def test_a_listed_program_takes_neither_a_callers_model_nor_their_params(name):
    script = Script(then="ok")
    team = Retinue(providers={name: script})
    gateway = Gateway(team, providers=[f"{name}:house"])
    app = Starlette(routes=[Mount("", gateway)], lifespan=lambda _: opened(team))
    with TestClient(app, base_url="http://localhost") as http:
        assert chat(http, name, "none").json()["model"] == f"{name}:house"
        assert chat(http, f"{name}:/other", "none").json()["model"] == f"{name}:house"
        for extra in ({"path": "/bin/true"}, {"commands": True}, {"params": {"cwd": "/"}}):
            assert error(chat(http, name, "none", **extra)) == (400, "UNSUPPORTED_PARAMETER")
            assert generate(http, provider={"name": name}, **extra).status_code == 400
            assert generate(http, provider={"name": name, **extra}).status_code == 400
    assert len(script.requests) == 2


def test_a_model_outside_the_allowlist_becomes_the_default(serve, server, monkeypatch):
    monkeypatch.setenv("OPENAI_MODEL", "house")
    http = serve(models=["openai:small-*"])
    asked = ["small-1", "large", None]
    used = [generate(http, provider={"model": model}).json()["model"] for model in asked]
    assert used == [seen.model for seen in server.requests] == ["small-1", "house", "house"]


@pytest.mark.parametrize("headers", [{}, {"x-ai-key": ""}, {"x-gemini-key": "for-another"}])
def test_hosted_mode_needs_the_callers_key(serve, server, headers):
    assert error(generate(serve(hosted=True, mock_fallback=True), headers)) == (
        402,
        "BYOK_REQUIRED",
    )
    assert server.requests == []


def test_hosted_fallbacks_use_only_the_callers_keys(serve, server):
    server.respond = lambda seen: Fail(503)
    elsewhere = Route.of("openai:other", base_url=server.url("deepseek"), api_key="operator-2")
    http = serve(hosted=True, fallbacks=["anthropic", elsewhere, "gemini", "openai:spare"])
    assert generate(http, {"x-ai-key": "mine", "x-gemini-key": "g"}).status_code == 502
    tried = [(seen.wire, seen.key) for seen in server.requests]
    assert tried == [("openai", "mine"), ("gemini", "g"), ("openai", "mine")]


def test_hosted_mode_sends_no_secret_of_the_operators_to_their_own_address(serve, server):
    secrets = dict(api_key="operator-key", headers={"x-team": "operator-header"})
    route = Route.of("openai", base_url=server.url("openai"), **secrets)
    http = serve(hosted=True, providers=[route])
    assert error(generate(http)) == (402, "BYOK_REQUIRED")
    assert generate(http, {"x-ai-key": "mine"}).status_code == 200
    [seen] = server.requests
    assert seen.key == "mine" and "operator" not in str(seen.headers)


def test_with_no_key_anywhere_the_caller_is_asked_for_one(serve, server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_API_BASE")
    # The proxy keeps a request on this machine, should one ever be made.
    route = Route.of("openai", proxy_url=f"http://127.0.0.1:{server.port}")
    assert error(generate(serve(providers=[route]))) == (401, "KEY_REQUIRED")


@pytest.mark.parametrize(
    ("failure", "own_key", "expected"),
    [
        (Fail(401), True, (401, "INVALID_KEY")),
        (Fail(401), False, (502, "PROVIDER_ERROR")),
        (Fail(400), True, (400, "PROVIDER_REJECTED")),
        (Fail(404), True, (404, "MODEL_NOT_FOUND")),
        (Fail(429), True, (429, "PROVIDER_RATE_LIMITED")),
        (Fail.quota(), True, (429, "PROVIDER_QUOTA_EXCEEDED")),
        (Fail(500), True, (502, "PROVIDER_ERROR")),
    ],
)
def test_a_providers_failure_has_a_status_even_when_streaming(
    serve, server, failure, own_key, expected
):
    server.script(failure)
    assert error(chat(serve(), "openai", "k" if own_key else "none", stream=True)) == expected


def test_the_operators_account_stays_out_of_errors(serve, server):
    server.script(Fail(429, "org-acme is over its limit", headers={"retry-after": "7"}))
    response = generate(serve())
    assert (response.status_code, response.headers["retry-after"]) == (429, "7")
    assert "acme" not in response.text


def test_the_mock_answers_a_failure_only_when_asked_to(serve, server, caplog):
    server.respond = lambda seen: Fail(503)
    count = {"type": "integer", "minimum": 3}
    schema = {"type": "object", "properties": {"count": count}, "required": ["count"]}
    assert generate(serve(), schema=schema).status_code == 502
    caplog.clear()
    http = serve(mock_fallback=True)
    answer = generate(http, schema=schema).json()
    assert (answer["provider"], answer["output"]) == ("mock", {"count": 3})
    assert "openai failed: provider.unavailable, status 503" in caplog.text
    assert chat(http, "gemini", "k").json()["provider"] == "mock"
    assert '"provider":"mock"' in chat(http, "gemini", "k", stream=True).text


def test_the_mock_never_gives_an_invalid_answer_or_finishes_a_real_one(serve, server):
    http = serve(mock_fallback=True)
    server.script(Fail(503), Say(["Real ", "text"], cut_after=1))
    schema = {"type": "string", "pattern": "^[0-9]+$"}
    assert error(generate(http, schema=schema)) == (502, "PROVIDER_ERROR")
    streamed = chat(http, "openai", "k", stream=True).text
    assert "Real " in streamed and "PROVIDER_ERROR" in streamed
    assert "mock" not in streamed and "[DONE]" not in streamed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(providers=["antropic"]), "anthropic"),
        (dict(providers="openai"), "lists"),
        (dict(providers=["openai:a", "openai:b"]), "only once"),
        (dict(models=["gpt-x"]), "provider:model"),
        (dict(fallbacks=["groq"]), "not among the providers"),
        *[(dict(providers=[name], hosted=True), "your own login") for name in PROGRAMS],
        (dict(token=""), "token"),
        (dict(max_body=0), "above zero"),
    ],
)
def test_a_wrong_setting_fails_at_start_up(options, cause):
    with pytest.raises(StateError, match=cause):
        Gateway(**options)
