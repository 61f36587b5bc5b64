import pytest

from retinue import ApiKey, Bearer, Retinue, Route, Subagent, environment_keys
from support.proxy import Proxy
from support.vendors import Fail

KEY, OTHER = "sk-planted-key-number-0001", "sk-planted-key-number-0002"


async def test_secrets_are_not_stored_and_must_be_given_again(place, server, fails, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-operators-key")
    url, headers = server.url("openai"), {"x-tenant": "planted-header"}
    with Proxy("user", "planted-password") as proxy:
        async with Retinue(store=place.location) as team:
            own = dict(base_url=url, api_key=KEY, headers=headers)
            agent = team.spawn("openai", proxy_url=proxy.url, **own)
            server.script(f"Your key is {KEY}", Fail(401, f"Bad key {KEY}"))
            await agent.ask("hi")
            with pytest.raises(Exception, match="Bad key"):
                await agent.ask("again")
            assert "planted" not in str(await team.export(agent.id))
        assert "Your key is" in place.contents()
        assert "planted" not in place.contents()
        async with Retinue(store=place.location) as team:
            routes = [Route.of("openai", **own)]
            with fails("store.secret.missing", "its own key"):
                await team.restore(agent.id, proxy_url=proxy.url)
            with fails("store.secret.missing", "headers"):
                await team.restore(agent.id, api_key=KEY, proxy_url=proxy.url)
            with fails("store.secret.missing", "proxy"):
                await team.restore(agent.id, routes=routes)
            await (await team.restore(agent.id, routes=routes, proxy_url=proxy.url)).proceed()
        last = server.requests[-1]
        assert proxy.carried(last)
        assert (last.key, last.headers["x-tenant"]) == (KEY, "planted-header")


async def test_a_key_source_may_stand_in_but_never_the_environment(place, fails, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-operators-key")
    async with place.team() as team:
        team.spawn("anthropic", runtime_id="own", api_key=KEY)
        team.spawn("anthropic", runtime_id="away", api_key=KEY, base_url="http://127.0.0.1:1")
        team.spawn("anthropic", runtime_id="keyless")
    async with place.team() as team:
        with fails("store.secret.missing"):
            await team.restore("own")
        assert (await team.restore("keyless")).state.auth is None
    async with place.team(keys=[environment_keys, lambda provider, state: OTHER]) as team:
        assert (await team.restore("own")).state.auth == ApiKey(OTHER)
        with fails("store.secret.missing"):
            await team.restore("away")


async def test_a_bare_key_is_refused_once_the_agent_has_moved(place, fails):
    async with place.team() as team:
        agent = team.spawn("anthropic", api_key=KEY)
        agent.update("openai", api_key=OTHER)
        await agent.close()
        with fails("store.secret.ambiguous", "now on openai"):
            await team.restore(agent.id, api_key=KEY)
        with fails("store.secret.missing"):
            await team.restore(agent.id, routes=[Route.of("anthropic", api_key=KEY)])
        routes = [Route.of("anthropic", api_key=KEY), Route.of("openai", api_key=OTHER)]
        assert (await team.restore(agent.id, routes=routes)).state == agent.state


async def test_children_and_fallbacks_each_get_their_own_secret(place, fails):
    fallback = Route.of("gemini", auth=Bearer(lambda: "token"))
    scout = Subagent("scout", "Looks.", model=Route.of("openai", api_key="scouts-key"))
    async with place.team() as team:
        lead = team.spawn("anthropic", api_key=KEY, fallbacks=[fallback], subagents=[scout])
        lead.spawn()
        lead.spawn(scout)
        lead.spawn(api_key=OTHER)
        before = {id: agent.state for id, agent in team.agents.items()}
        await lead.close()
        given = dict(api_key=KEY, subagents=[scout])
        with fails("store.secret.missing", "gemini"):
            await team.restore(lead.id, **given)
        with fails("store.secret.missing", "anthropic"):
            await team.restore(lead.id, routes=[fallback], **given)
        await team.restore(
            lead.id, routes=[fallback, Route.of("anthropic", api_key=OTHER)], **given
        )
        assert {id: agent.state for id, agent in team.agents.items()} == before


async def test_a_key_given_at_one_restore_is_needed_at_the_next(place, fails):
    async with place.team() as team:
        await team.spawn("anthropic", runtime_id="ada").close()
        await (await team.restore("ada", api_key=KEY)).close()
        with fails("store.secret.missing"):
            await team.restore("ada")


async def test_a_rotated_key_reaches_children_from_before_and_after(place):
    async with place.team() as team:
        lead = team.spawn("anthropic", api_key=KEY)
        for _ in range(2):
            lead.spawn()
            await lead.close()
            lead = await team.restore(lead.id, api_key=OTHER)
        assert [agent.state.auth for agent in team.agents.values()] == [ApiKey(OTHER)] * 3


async def test_keys_for_one_provider_do_not_change_hands(place, fails):
    new = "sk-planted-key-number-0003"
    async with place.team() as team:
        spare = Route.of("anthropic", api_key=OTHER)
        lead = team.spawn("anthropic", api_key=KEY, fallbacks=[spare])
        lead.spawn(api_key=OTHER, fallbacks=[Route.of("anthropic", api_key=KEY)])
        await lead.close()
        with fails("store.secret.missing"):
            await team.restore(lead.id, api_key=KEY)
        await team.restore(lead.id, routes=[Route.of("anthropic", api_key=k) for k in (KEY, new)])
        keys = [(a.state.auth.key, a.state.fallbacks[0].auth.key) for a in team.agents.values()]
        assert keys == [(KEY, new), (new, KEY)]


async def test_accounts_on_one_proxy_do_not_change_hands(place):
    own, spares, scouts, childs = (f"http://{user}:secret@127.0.0.1:1" for user in "abcd")
    spare = Route.of("gemini", proxy_url=spares)
    other = Route.of("anthropic", api_key=OTHER, proxy_url=childs)
    scout = Subagent("scout", "Looks.", model=Route.of("anthropic", proxy_url=scouts))
    given = dict(api_key=KEY, proxy_url=own, subagents=[scout])
    async with place.team() as team:
        lead = team.spawn("anthropic", fallbacks=[spare], **given)
        for target in (None, "openai", other):
            lead.spawn(target)
        lead.spawn(scout).spawn("openai")
        before = {id: agent.state for id, agent in team.agents.items()}
        await lead.close()
        await team.restore(lead.id, routes=[other, spare], **given)
        assert {id: agent.state for id, agent in team.agents.items()} == before


async def test_a_definitions_key_can_be_rotated_again_and_again(place):
    def scout(key):
        return Subagent("scout", "Looks.", model=Route.of("anthropic", api_key=key))

    async with place.team() as team:
        lead = team.spawn("anthropic", api_key=KEY)
        lead.spawn(scout(OTHER))
        for key in (OTHER + "a", OTHER + "b"):
            await lead.close()
            lead = await team.restore(lead.id, api_key=KEY, subagents=[scout(key)])
            assert lead.children[0].state.auth == ApiKey(key)
