import pickle

import anyio
import pytest

from retinue import Bearer, Price, ProviderError, Retinue, Retry, Route, StateError
from retinue.events import ApiError, ApiRequest, ApiResponse, FellBack, Retrying
from support.vendors import Fail, Say, VendorServer
from support.waiting import of_type, until


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504, 529])
async def test_a_transient_failure_is_retried_then_falls_back(spawn, server, events, status):
    agent = spawn(fallbacks=["mock"])
    before, server.respond = agent.state, lambda seen: Fail(status)
    reply = await agent.ask("Hi")
    kinds = [
        type(e) for e in of_type(events, ApiRequest, ApiError, ApiResponse, Retrying, FellBack)
    ]
    assert kinds == [ApiRequest, ApiError, Retrying] * 2 + [
        ApiRequest,
        ApiError,
        FellBack,
        ApiRequest,
        ApiResponse,
    ]
    assert (reply.provider, reply.usage.requests, agent.history[-1].provider) == ("mock", 4, "mock")
    assert agent.state is before


@pytest.mark.parametrize("status", [400, 401, 403, 404, 422])
async def test_the_callers_own_fault_gets_neither(spawn, server, status):
    server.script(Fail(status))
    with pytest.raises(ProviderError) as caught:
        await spawn(fallbacks=["mock"]).ask("Hi")
    assert (caught.value.status, len(server.requests)) == (status, 1)


@pytest.mark.parametrize("failure", [Fail.quota(), Fail(429, headers={"retry-after": "600"})])
async def test_what_waiting_cannot_cure_falls_back_at_once(spawn, server, failure):
    server.script(failure)
    assert (await spawn(fallbacks=["mock"]).ask("Hi")).provider == "mock"
    assert len(server.requests) == 1


async def test_the_servers_delay_is_obeyed_or_reported(spawn, server, events):
    server.script(
        Fail(429, headers={"retry-after-ms": "20"}), Fail(429, headers={"retry-after": "600"})
    )
    with pytest.raises(ProviderError) as caught:
        await spawn().ask("Hi")
    assert [event.delay for event in of_type(events, Retrying)] == [0.02]
    assert caught.value.retry_after == 600


async def test_when_all_fail_the_last_error_has_every_attempt(spawn, server):
    server.script(*[Fail(503)] * 3, *[Fail(429)] * 3)
    fallbacks = ["anthropic", Route.of("gemini", base_url=server.url("gemini")), "groq"]
    with pytest.raises(ProviderError) as caught:
        await spawn(fallbacks=fallbacks).ask("Hi")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.kind, error.code, str(error)) == (
        "rate_limit",
        "provider.rate_limit",
        str(caught.value),
    )
    assert [(a.provider, a.status) for a in error.attempts] == [("openai-chat", 503)] * 3 + [
        ("gemini", 429)
    ] * 3


async def test_a_route_without_credentials_is_skipped_aloud(team, events):
    assert (
        await team.spawn("anthropic", fallbacks=["gemini", "mock"]).ask("Hi")
    ).provider == "mock"
    [event] = of_type(events, FellBack)
    assert (event.provider, event.reason, event.to_provider) == (
        "anthropic",
        "auth.apiKey.missing",
        "mock",
    )


async def test_with_no_usable_route_the_variables_are_named(team):
    with pytest.raises(StateError, match=r"No route is usable.*ANTHROPIC_API_KEY.*GEMINI_API_KEY"):
        await team.spawn("anthropic", fallbacks=["gemini"]).ask("Hi")


async def test_providers_are_listed_with_what_they_lack(team, monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", "k")
    listed = {status.name: status for status in await team.providers()}
    assert listed["gemini"].available and listed["gemini"].has_key and listed["mock"].available
    assert not listed["openai"].available and "OPENAI_API_KEY" in listed["openai"].remedy


async def test_an_update_during_an_outage_applies_to_the_next_try(spawn, server):
    agent = spawn(fallbacks=["mock:old"])
    server.respond = lambda seen: Fail(503)
    agent.subscribe(lambda event: agent.update(fallbacks=["mock:new", "mock:old"]), Retrying)
    assert (await agent.ask("Hi")).model == "new"


async def test_endless_updates_do_not_make_endless_tries(spawn, server):
    agent = spawn()
    server.respond = lambda seen: Fail(503)
    agent.subscribe(lambda event: agent.update(model=event.request_id), ApiError)
    with pytest.raises(ProviderError):
        await agent.ask("Hi")
    assert len(server.requests) < 20


async def test_a_refused_token_is_refreshed_once(spawn, server, wire):
    tokens = iter(["stale", "fresh", "same", "same"])
    agent = spawn(wire, api_key=None, auth=Bearer(lambda: next(tokens)))
    server.respond = lambda seen: "ok" if seen.key == "fresh" else Fail(401)
    assert (await agent.ask("Hi")).text == "ok"
    with pytest.raises(ProviderError, match="401"):
        await agent.ask("Hi")
    assert [seen.headers["authorization"] for seen in server.requests] == [
        "Bearer stale",
        "Bearer fresh",
        "Bearer same",
    ]


async def test_an_open_circuit_spares_other_agents_and_other_keys(server):
    server.respond = lambda seen: Fail(503) if seen.key == "down" else "ok"
    async with Retinue(retry=Retry(attempts=1, base_delay=300, max_delay=600)) as team:

        async def ask(key):
            agent = team.spawn(
                "openai", base_url=server.url("openai"), api_key=key, fallbacks=["mock"]
            )
            return (await agent.ask("Hi")).provider

        assert [await ask("down") for _ in range(50)] == ["mock"] * 50
        assert len(server.requests) == 5
        assert await ask("up") == "openai"


async def test_one_probe_closes_the_circuit(server):
    server.script(*[Fail(503)] * 5, Say("probe", hang_after=0), Say("probe", hang_after=0))
    async with Retinue(retry=Retry(attempts=1, base_delay=0)) as team:
        agents = [
            team.spawn("openai", base_url=server.url("openai"), fallbacks=["mock"])
            for _ in range(20)
        ]
        for agent in agents[:5]:
            await agent.ask("Hi")
        async with agents[0].stream("This probe is cancelled."):
            await until(lambda: len(server.requests) == 6)
        async with agents[1].stream("This probe succeeds.") as probe:
            await until(lambda: len(server.requests) == 7)
            assert {(await agent.ask("Hi")).provider for agent in agents[2:]} == {"mock"}
            server.release()
            assert [text async for text in probe.text()] == ["probe"]
        assert {(await agent.ask("Hi")).provider for agent in agents} == {"openai"}


async def test_agents_with_no_fallback_ride_out_a_blip(server):
    server.script(*[Fail(503)] * 20)
    async with Retinue(retry=Retry(attempts=30, base_delay=0.005, max_delay=0.02)) as team:
        agents = [team.spawn("openai", base_url=server.url("openai")) for _ in range(20)]
        replies = await anyio.gather(*(agent.ask("Hi") for agent in agents))
    assert {reply.text for reply in replies} == {"ok"}


async def test_the_cap_on_requests_is_per_endpoint_and_fair(server):
    server.respond = lambda seen: Say("ok", delay=0.001)
    with VendorServer() as other:
        other.script(Say("never", hang_after=0))
        async with Retinue(max_concurrency=1) as team:

            async def converse(name):
                agent = team.spawn("openai-chat", base_url=server.url("openai-chat"))
                for _ in range(3):
                    await agent.ask(name)

            async with team.spawn("openai-chat", base_url=other.url("openai-chat")).stream("Hi"):
                await until(lambda: other.requests)
                await anyio.gather(*map(converse, "abc"))
    order = [seen.prompt for seen in server.requests]
    assert order == order[:3] * 3


async def test_cost_comes_from_the_bundled_prices_or_an_override(server):
    server.respond = lambda seen: Say("ok", usage=(1000, 100), cached=600)
    async with Retinue(prices={"openai:mine": Price(input=10, output=20)}) as team:

        async def cost(target):
            agent = team.spawn(target, base_url=server.url(target.partition(":")[0]))
            return (await agent.ask("Hi")).usage.cost

        assert await cost("anthropic:claude-haiku-4-5") == pytest.approx((400 + 60 + 500) / 1e6)
        assert await cost("openai:mine") == pytest.approx(12_000 / 1e6)
        assert await cost("openai:unheard-of") is None


async def test_a_long_prompt_is_priced_at_its_tier(spawn, server):
    from genai_prices import Usage, calc_price

    server.script(Say("ok", usage=(300_000, 1000)))
    reply = await spawn("gemini:gemini-2.5-pro").ask("Hi")
    listed = calc_price(Usage(input_tokens=300_000, output_tokens=1000), "gemini-2.5-pro")
    assert reply.usage.cost == pytest.approx(float(listed.total_price))


async def test_new_requests_wait_out_a_pause_that_the_server_asked_for(server):
    server.script(*[Fail(429, headers={"retry-after-ms": "200"})] * 5)
    async with Retinue(retry=Retry(attempts=1, base_delay=0)) as team:
        lead = team.spawn("openai", base_url=server.url("openai"))
        results = await lead.map(["Hi"] * 8, concurrency=1)
    assert [isinstance(result, ProviderError) for result in results] == [True] * 5 + [False] * 3
