"""Guarantee 1."""

import threading

import pytest

from retinue import ApiKey, Bearer, RuntimeState, StateError, StateRegistry
from retinue.events import ApiRequest, ApiResponse, StateChanged, TextDelta
from support.vendors import Call, Say
from support.waiting import of_type


@pytest.fixture
def registry():
    registry = StateRegistry()
    registry.add(RuntimeState(runtime_id="a", provider="openai", model="m", auth=ApiKey("k")))
    return registry


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"provider": ""}, "provider.missing"),
        ({"provider": "nonesuch"}, "provider.invalid"),
        ({"model": " "}, "model.missing"),
        ({"provider": "ollama", "model": None}, "model.missing"),
        ({"model": "a\nb"}, "model.invalid"),
        ({"model": 4}, "model.invalid"),
        ({"auth": "a bare string"}, "authType.invalid"),
        ({"api_key": "two\r\nlines"}, "authType.invalid"),
        ({"api_key": "k", "auth": Bearer("t")}, "authType.invalid"),
        ({"api_key": "  "}, "auth.apiKey.missing"),
        ({"auth": Bearer("")}, "auth.token.missing"),
        ({"base_url": "localhost:8000"}, "baseUrl.invalid"),
        ({"base_url": "http://host:port"}, "baseUrl.invalid"),
        ({"base_url": "http://user:password@host"}, "baseUrl.invalid"),
        ({"proxy_url": "socks5://host:1080"}, "proxyUrl.invalid"),
        ({"proxy_url": ""}, "proxyUrl.invalid"),
        ({"headers": {"x": "a\r\nb: c"}}, "headers.invalid"),
        ({"params": {"thinking": "lots"}}, "params.invalid"),
        ({"params": {"seed": object()}}, "params.invalid"),
        ({"fallbacks": ["mock", "nonesuch"]}, "provider.invalid"),
        ({"runtime_id": "b"}, "update.unsupported"),
        ({"version": 9}, "update.unsupported"),
    ],
)
def test_an_invalid_update_changes_nothing(registry, changes, code):
    before, heard = registry.get("a"), []
    registry.subscribe(heard.append)
    with pytest.raises(StateError) as caught:
        registry.update("a", **{"model": "valid", **changes})
    assert caught.value.code == code
    assert registry.get("a") is before
    assert heard == []


def test_an_update_emits_one_event_before_it_returns(registry):
    heard = []
    registry.subscribe(heard.append)
    state = registry.update("a", provider="gemini", model="g")
    [event] = heard
    assert set(event.changes) == {"provider", "model", "auth"}
    assert (event.changes["model"].old, event.changes["model"].new) == ("m", "g")
    assert event.snapshot.version == state.version == 2


def test_an_update_that_changes_nothing_emits_nothing(registry):
    before, heard = registry.get("a"), []
    registry.subscribe(heard.append)
    assert registry.update("a", provider="openai", model="m", api_key=" k\n", params={}) is before
    assert heard == []


def test_versions_arrive_in_order_when_a_subscriber_updates(registry):
    versions = []
    registry.subscribe(lambda event: registry.update("a", model="final"))
    registry.subscribe(lambda event: versions.append(event.snapshot.version))
    registry.update("a", model="first")
    assert versions == [2, 3]


def test_versions_arrive_in_order_when_threads_update(registry):
    versions = []
    registry.subscribe(lambda event: versions.append(event.snapshot.version))

    def update(name):
        for count in range(200):
            registry.update("a", params={name: count})

    threads = [threading.Thread(target=update, args=(name,)) for name in "wxyz"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert versions == list(range(2, 802))
    assert registry.get("a").params == dict.fromkeys("wxyz", 199)


async def test_a_request_keeps_its_snapshot_and_the_next_takes_the_update(spawn, server, events):
    def noop(): ...

    agent = spawn("openai-chat:first", tools=[noop])
    switch = {"base_url": server.url("gemini"), "api_key": "other"}
    agent.subscribe(lambda event: agent.update("gemini:second", **switch), TextDelta)
    server.script(Say(["a", "b"], calls=[Call("noop")]), "done")
    reply = await agent.ask("Go.")
    assert [e.model for e in of_type(events, ApiRequest, ApiResponse)] == ["first"] * 2 + [
        "second"
    ] * 2
    assert [(seen.wire, seen.key) for seen in server.requests] == [
        ("openai-chat", "test-key"),
        ("gemini", "other"),
    ]
    assert [m.model for m in agent.history if m.role == "assistant"] == ["first", "second"]
    assert (reply.provider, len(of_type(events, StateChanged))) == ("gemini", 1)
