"""Guarantee 2."""

import anyio
import pytest

from retinue import ProviderError, Retinue, Retry, Route, StateError, Subagent
from support.proxy import Proxy
from support.vendors import WIRES, Call, Fail, VendorServer
from support.waiting import until

DECOY_VALUES = """
ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN ANTHROPIC_PROFILE ANTHROPIC_IDENTITY_TOKEN
ANTHROPIC_ORGANIZATION_ID ANTHROPIC_WORKSPACE_ID OPENAI_API_KEY OPENAI_ADMIN_KEY OPENAI_ORG_ID
OPENAI_PROJECT_ID GOOGLE_API_KEY GEMINI_API_KEY GOOGLE_GENAI_ACCESS_TOKEN GOOGLE_GENAI_API_VERSION
GOOGLE_CLOUD_PROJECT
"""
DECOY_ADDRESSES = """
ANTHROPIC_BASE_URL OPENAI_BASE_URL GOOGLE_GEMINI_BASE_URL GOOGLE_VERTEX_BASE_URL HTTP_PROXY
HTTPS_PROXY ALL_PROXY
"""


@pytest.mark.parametrize("tls", [False, True])
async def test_100_agents_each_send_only_their_own(tls, monkeypatch):
    with (
        VendorServer(tls=tls) as server,
        Proxy("ann", "p@ss:1") as one,
        Proxy() as two,
        Proxy() as decoy,
    ):
        for name in DECOY_VALUES.split():
            monkeypatch.setenv(name, "decoy")
        for name in DECOY_ADDRESSES.split():
            monkeypatch.setenv(name, decoy.url)
        for name in ("ANTHROPIC_CUSTOM_HEADERS", "OPENAI_CUSTOM_HEADERS"):
            monkeypatch.setenv(name, "Authorization: Bearer decoy\nX-Decoy: decoy")
        monkeypatch.setenv("GOOGLE_GENAI_USE_VERTEXAI", "true")
        monkeypatch.setenv("NO_PROXY", "*")
        server.respond = lambda seen: f"for {seen.key}"

        async def converse(n):
            wire = WIRES[n // 2 % 4]
            agent = team.spawn(
                wire, base_url=server.url(wire), api_key=str(n), proxy_url=(one, two)[n % 2].url
            )
            for _ in range(2):
                assert (await agent.ask(f"for {n}")).text == f"for {n}"

        async with Retinue(ssl_context=server.ssl_context if tls else None) as team:
            await anyio.gather(*map(converse, range(100)))
    assert len(server.requests) == 200 and decoy.seen == []
    for seen in server.requests:
        assert set(seen.texts) == {f"for {seen.key}"}
        assert not {"cookie", "proxy-authorization"} & seen.headers.keys()
        assert "decoy" not in f"{seen.path}{seen.headers}"
        assert (one, two)[int(seen.key) % 2].carried(seen)


async def test_a_proxy_moves_one_agent_and_its_unused_pool_closes(spawn, server):
    with Proxy() as proxy:
        moved, sharer, other = spawn(), spawn(proxy_url=proxy.url), spawn()
        moved.update(proxy_url=proxy.url)
        for agent in (moved, other):
            await agent.ask("Hi")
        moved.update(proxy_url=None)
        for agent in (moved, sharer):
            await agent.ask("Hi")
        assert [proxy.carried(seen) for seen in server.requests] == [True, False, False, True]
        assert server.requests[0].port == server.requests[3].port  # the pool stayed for the sharer
        await sharer.close()
        await until(lambda: proxy.connections == 0)


async def test_a_request_takes_its_proxy_even_if_no_subscriber_heard(team, spawn, server):
    with Proxy() as proxy:
        agent = spawn()
        with team.registry.changed.muted():
            agent.update(proxy_url=proxy.url)
        await agent.ask("Hi")
        assert proxy.carried(server.requests[0])


@pytest.mark.parametrize("tls", [False, True])
async def test_a_refusing_proxy_is_never_bypassed(tls):
    with VendorServer(tls=tls) as server, Proxy("ann", "right") as proxy:
        async with Retinue() as team:
            url = proxy.url.replace("right", "wrong")
            with pytest.raises(ProviderError) as caught:
                await team.spawn("openai", base_url=server.url("openai"), proxy_url=url).ask("Hi")
    assert (caught.value.kind, caught.value.status, server.requests) == ("auth", 407, [])


@pytest.mark.parametrize(
    ("no_proxy", "proxied"),
    [("", True), ("a.test", True), ("a.test, 127.0.0.1", False), ("127.0.0.0/8", False)],
)
async def test_the_environments_proxy_honours_no_proxy(
    spawn, server, monkeypatch, no_proxy, proxied
):
    with Proxy() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", no_proxy)
        await spawn().ask("Hi")
        assert proxy.carried(server.requests[0]) is proxied


async def test_children_and_fallbacks_inherit_the_proxy(spawn, server):
    with Proxy() as proxy:
        elsewhere = Route.of("gemini", base_url=server.url("gemini"))
        lead = spawn(proxy_url=proxy.url, fallbacks=[elsewhere], params={"seed": 1})
        server.script(Fail.quota())
        await lead.ask("Hi")
        await lead.spawn(elsewhere).ask("Hi")
        assert [(proxy.carried(s), s.key, "seed" in s.body) for s in server.requests] == [
            (True, "test-key", True),
            (True, None, False),
            (True, None, False),
        ]


@pytest.mark.parametrize(
    "change", [{"provider": "gemini"}, {"base_url": "http://127.0.0.1:1"}, {"base_url": None}]
)
async def test_moving_drops_the_key_and_headers(spawn, change):
    agent = spawn(headers={"x-secret": "s"})
    for state in (agent.spawn(**change).state, agent.update(**change)):
        assert (state.auth, state.headers) == (None, {})


async def test_changing_provider_resets_the_model_and_base_url(spawn):
    agent = spawn("openai:special")
    assert agent.update(model="other").auth.key == "test-key"
    state = agent.update("anthropic", api_key="new")
    assert (state.model.startswith("claude-sonnet"), state.base_url, state.auth.key) == (
        True,
        None,
        "new",
    )


async def test_a_route_moved_by_its_options_loses_its_key(team):
    route = Route.of("openai", api_key="k")
    assert team.spawn(route, base_url="http://127.0.0.1:1").state.auth is None


async def test_a_looked_up_key_goes_only_where_the_environment_says(team, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", " operator\n")
    await team.spawn("openai", base_url=server.url("openai")).ask("Hi")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url("openai") + "/")
    await team.spawn("openai", base_url=server.url("openai")).ask("Hi")
    await team.spawn("openai").ask("Hi")
    assert [seen.key for seen in server.requests] == [None, "operator", "operator"]


async def test_with_no_key_sources_the_operators_key_is_never_used(server, monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", "operator")
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url("gemini"))
    async with Retinue(keys=[]) as team:
        for target in ("gemini", "claude-code"):
            with pytest.raises(StateError) as caught:
                await team.spawn(target).ask("Hi")
            assert caught.value.code == "auth.apiKey.missing" and "GEMINI" not in str(caught.value)
        await team.spawn("gemini", base_url=server.url("gemini")).ask("Hi")
    assert [seen.key for seen in server.requests] == [None]


async def test_key_sources_are_asked_in_order_with_the_state(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url("anthropic"))

    async def by_session(provider, state):
        return {"tenant": f"{provider}-key"}.get(state.session_id)

    async with Retinue(keys=[by_session, lambda provider, state: "shared"]) as team:
        for session in ("tenant", "other"):
            await team.spawn("anthropic", session_id=session).ask("Hi")
    assert [seen.key for seen in server.requests] == ["anthropic-key", "shared"]


async def test_a_failing_key_source_does_not_pass_to_the_next(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url("anthropic"))
    async with Retinue(keys=[lambda *_: 1 / 0, lambda *_: "operator"]) as team:
        with pytest.raises(StateError, match="ZeroDivisionError"):
            await team.spawn("anthropic").ask("Hi")
    assert server.requests == []


async def test_a_fallback_on_the_same_provider_spends_the_same_key(spawn, server):
    server.script(Fail.quota())
    await spawn(fallbacks=["openai-chat:small"]).ask("Hi")
    assert (server.requests[1].model, server.requests[1].key) == ("small", "test-key")


async def test_a_turns_route_covers_its_subagents_and_no_later_turn(spawn, server):
    lead = spawn(subagents=[Subagent("scout", "Looks.")])
    server.script(Call("task", {"subagent": "scout", "prompt": "Look."}))
    await lead.ask("Hi", route=Route.of("gemini", base_url=server.url("gemini"), api_key="tenant"))
    await lead.ask("Hi")
    assert [seen.key for seen in server.requests] == ["tenant"] * 3 + ["test-key"]


async def test_a_redirect_is_not_followed_with_the_key(server):
    with VendorServer() as elsewhere:
        server.script(Fail(307, headers={"location": elsewhere.url("openai") + "/responses"}))
        async with Retinue(retry=Retry(attempts=1)) as team:
            with pytest.raises(ProviderError, match="307"):
                await team.spawn("openai", base_url=server.url("openai"), api_key="k").ask("Hi")
    assert elsewhere.requests == []


async def test_a_copied_history_is_independent(team):
    original = team.spawn("mock")
    await original.ask("one")
    copy = team.spawn("mock", history=original.history)
    await copy.ask("two")
    await original.rewind()
    assert (len(original.history), len(copy.history)) == (0, 4)


async def test_a_fallback_stays_at_its_endpoint_when_the_provider_changes(spawn, server):
    agent, elsewhere = spawn(fallbacks=["openai-chat:small"]), {"base_url": server.url("gemini")}
    child = agent.spawn("gemini", **elsewhere)
    agent.update("gemini", **elsewhere)
    server.respond = lambda seen: Fail(503) if seen.wire == "gemini" else f"{seen.model} {seen.key}"
    assert [(await each.ask("Hi")).text for each in (agent, child)] == ["small test-key"] * 2
