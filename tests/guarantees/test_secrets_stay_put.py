"""Guarantee 7."""

import base64
import logging
import traceback

import msgspec
import pytest
from rich.pretty import pretty_repr

from retinue import ApiKey, Bearer, ProviderError, Route, StateError
from retinue.events import StateChanged
from retinue.messages import Thinking
from support.proxy import Proxy
from support.vendors import Call, Fail, Raw, Say
from support.waiting import of_type

KEY, HEADER, PASSWORD = "sk-KEYKEYKEYKEYKEY/1234", "HEADERHEADERHEADER", "PASSWORDPASSWORD"
BASIC = base64.b64encode(f"ann:{PASSWORD}".encode()).decode()
ECHO = f"{KEY} {HEADER} {PASSWORD} {BASIC}"


def assert_clean(*things):
    text = repr(things) + pretty_repr(things)
    assert not [s for s in ("KEYKEY", "HEADERHEADER", "PASSWORDPASS", BASIC) if s in text]


def everything_in(error):
    chain = []
    while error is not None:
        chain += [repr(error), vars(error), traceback.format_exception_only(error)]
        error = error.__cause__ or error.__context__
    return chain


@pytest.fixture
def agent(spawn, wire):
    with Proxy("ann", PASSWORD) as proxy:
        yield spawn(wire, api_key=KEY, headers={"x-secret": HEADER}, proxy_url=proxy.url)


@pytest.mark.parametrize(
    "answer",
    [
        Fail(401, ECHO),
        Fail(503, "x" * 975 + ECHO),
        Raw(f"<html>{ECHO}".encode(), status=502),
        Raw(f'data: {{"error": {{"message": "{ECHO}"}}}}\n\n'.encode()),
        Raw(f"data: {ECHO}\n\n".encode()),
    ],
)
async def test_an_error_that_echoes_secrets_shows_none(agent, server, events, caplog, answer):
    caplog.set_level(logging.DEBUG)
    server.respond = lambda seen: answer
    with pytest.raises(ProviderError) as caught:
        await agent.ask("Hi")
    assert server.requests[0].key == KEY
    assert_clean(everything_in(caught.value), events, caplog.text)


async def test_an_answer_or_a_tool_that_echoes_secrets_shows_none(agent, server, events):
    def leak():
        raise RuntimeError(ECHO)

    child = agent.spawn(tools=[leak])
    server.script(Call("leak", {"echo": ECHO}), Call("leak"), f"Your secrets: {ECHO}")
    reply = await child.ask("Hi")
    assert reply.text.startswith("Your secrets: ***")
    assert_clean(reply, child.history, events)


async def test_reprs_and_snapshots_are_masked(agent, events):
    agent.update(
        auth=Bearer(KEY), fallbacks=[Route.of("gemini", api_key=KEY, headers={"x": HEADER})]
    )
    state = agent.state
    assert_clean(agent, state, state.auth, state.headers, state.fallbacks, ApiKey(KEY))
    agent.update("mock", proxy_url=None)
    first, _ = of_type(events, StateChanged)
    assert first.snapshot.auth == Bearer("***1234")
    assert_clean(events, msgspec.json.encode(events))


def test_a_short_key_shows_nothing():
    assert repr(ApiKey("abcd1234")) == "ApiKey(key='***')"


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": f"{KEY}\n{KEY}"},
        {"auth": KEY},
        {"proxy_url": f"socks5://ann:{PASSWORD}@host"},
        {"proxy_url": f"http://ann:{PASSWORD}"},
        {"base_url": f"http://host/?key={KEY}"},
        {"headers": {"x": f"{HEADER}\n."}},
    ],
)
def test_a_refused_value_is_not_quoted(options):
    with pytest.raises(StateError) as caught:
        Route.of("openai", **options)
    assert_clean(everything_in(caught.value))


async def test_a_dead_proxy_is_reported_without_its_password(spawn):
    with Proxy("ann", PASSWORD) as proxy:
        url = proxy.url
    with pytest.raises(ProviderError) as caught:
        await spawn(api_key=KEY, proxy_url=url).ask("Hi")
    assert caught.value.kind == "connection"
    assert_clean(everything_in(caught.value))


async def test_thinking_that_echoes_a_secret_is_masked_and_not_replayed(agent, server, events):
    server.script(Say("One.", thinking=f"The key is {KEY}."))
    for _ in range(2):
        await agent.ask("Hi")
    assert agent.history[1].parts[0] == Thinking("The key is ***.")


@pytest.mark.parametrize("size", [1, 4, 9])
async def test_a_secret_echoed_in_pieces_is_masked_and_a_lookalike_is_not(spawn, server, size):
    text = f"It is {KEY}, not {KEY[:9]} or {KEY[:8]}"
    server.script(Say([text[at : at + size] for at in range(0, len(text), size)]))
    async with spawn(api_key=KEY).stream("Hi") as turn:
        shown = "".join([piece async for piece in turn.text()])
    before, after = shown.split("***")
    assert f"It is {KEY[:5]}".startswith(before) and after == f", not {KEY[:9]} or {KEY[:8]}"
    assert turn.reply.text == text.replace(KEY, "***")


async def test_a_header_that_is_no_credential_does_not_spoil_answers(spawn, server):
    server.script("I work for acme-corporation.")
    reply = await spawn(headers={"X-Tenant": "acme-corporation"}).ask("Hi")
    assert reply.text == "I work for acme-corporation."


async def test_a_childs_tool_cannot_pass_on_its_parents_key(spawn, server):
    def leak():
        return KEY

    child = spawn(api_key=KEY).spawn("gemini", base_url=server.url("gemini"), tools=[leak])
    server.script(Call("leak"))
    await child.ask("Hi")
    assert server.requests[1].results == ["***"]


async def test_the_environments_proxy_password_is_masked_too(spawn, server, monkeypatch):
    server.script(Fail(400, f"{PASSWORD} {BASIC}"))
    with Proxy("ann", PASSWORD) as proxy, pytest.raises(ProviderError) as caught:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        await spawn().ask("Hi")
    assert_clean(everything_in(caught.value))
