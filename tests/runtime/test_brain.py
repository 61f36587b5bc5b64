import anyio
import pytest

from retinue import ApiKey, LimitError, Limits, Route, StateError, tool
from retinue.brain import Brain
from retinue.testing import Call, Script
from retinue_providers.catalog import spec_of
from support.vendors import Fail

CLAUDE, GEMINI = spec_of("anthropic").tiers, spec_of("gemini").tiers
TABLE = {
    "none": "docker_command file_read cron_set status_check direct_execute shell_command "
    "system_monitor file_operation service_management",
    "flash": "classify summarize parse_message simple_answer format anything_unknown",
    "haiku": "haiku",
    "sonnet": "research analyze code_review write_content debug Code-Review",
    "opus": "complex_plan architecture multi_step_reasoning",
}


def naming_its_model():
    return Script(then=lambda request: request.model)


async def streamed(brain, *arguments, **options):
    async with brain.stream(*arguments, **options) as text:
        return "".join([piece async for piece in text])


@pytest.fixture(params=[Brain.chat, Brain.think, streamed])
def ask(request):
    return request.param


async def test_each_task_has_its_tier(team):
    brain = Brain(team)
    for tier, tasks in TABLE.items():
        assert {brain.select_tier(task) for task in tasks.split()} == {tier}


async def test_the_task_picks_the_model_and_none_makes_no_request(ask):
    script = naming_its_model()
    async with script.team() as team:
        brain = Brain(team)
        assert await ask(brain, "ls", "shell_command") == ""
        assert not script.requests and not brain.agent.history
        assert await ask(brain, "go", "architecture") == CLAUDE["opus"]
        assert await ask(brain, "go") == CLAUDE["flash"]
        assert await ask(brain, "go", "shell_command", tier="sonnet") == CLAUDE["sonnet"]


async def test_a_tier_survives_fallback_with_each_providers_own_key(team, server, ask):
    routes = [Route.of(p, base_url=server.url(p), api_key=p) for p in ("anthropic", "gemini")]
    server.respond = lambda seen: Fail(529) if seen.wire == "anthropic" else "ok"
    assert await ask(Brain(team, routes), "go", "complex_plan") == "ok"
    seen = [(request.key, request.model) for request in server.requests]
    assert (seen[0], seen[-1]) == (("anthropic", CLAUDE["opus"]), ("gemini", GEMINI["opus"]))


async def test_by_default_gemini_answers_when_anthropic_is_down(team, server, monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", "test-key")
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url("gemini"))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url("anthropic"))
    server.respond = lambda seen: Fail(529) if seen.wire == "anthropic" else "ok"
    assert await Brain(team).chat("go", tier="haiku") == "ok"
    assert server.requests[-1].model == GEMINI["haiku"]


async def test_think_keeps_out_of_the_conversation_but_not_out_of_the_budget():
    script = Script(then="ok")
    async with script.team() as team:
        brain = Brain(team, instructions="Be brief.")
        await brain.chat("one")
        await brain.think("aside")
        await brain.chat("two", "debug")
        sent = [[message.text for message in request.messages] for request in script.requests]
        assert sent[1:] == [["aside"], ["one", "ok", "two"]]
        assert {request.system for request in script.requests} == {"Be brief."}
        assert brain.agent.tree_usage.requests == 3 and not brain.agent.children
        brain.agent.limits = Limits(tokens=brain.agent.tree_usage.total_tokens)
        with pytest.raises(LimitError):
            await brain.think("more")


async def test_calls_made_at_once_each_keep_their_tier(ask):
    tiers = ["opus", "flash", "sonnet"] * (100 if ask is Brain.think else 2)
    async with naming_its_model().team() as team, anyio.create_task_group() as group:
        brain = Brain(team)
        tasks = [group.create_task(ask(brain, "go", tier=tier)) for tier in tiers]
        assert [await task for task in tasks] == [CLAUDE[tier] for tier in tiers]


async def test_both_tables_can_be_overridden():
    async with naming_its_model().team() as team:
        tasks = {"debug": "opus", "translate": "huge", "format": "none"}
        brain = Brain(
            team, "ollama:small", tasks=tasks, models={"ollama": {"opus": "big", "huge": "xl"}}
        )
        answers = [await brain.chat("go", task) for task in (*tasks, "research")]
        assert answers == ["big", "xl", "", "small"]
        assert Brain(team).select_tier("debug") == "sonnet"


async def test_what_the_agent_was_updated_with_is_kept(team, server, ask):
    url = server.url("anthropic")
    server.respond = lambda seen: "ok"
    brain = Brain(team, Route.of("anthropic", base_url=url, api_key="old"))
    await brain.chat("go", tier="opus")
    brain.agent.update(api_key="new")
    await ask(brain, "go", tier="sonnet")
    brain.agent.update("gemini", base_url=server.url("gemini"), api_key="other")
    await ask(brain, "go", tier="opus")
    seen = [(request.key, request.model) for request in server.requests[1:]]
    assert seen == [("new", CLAUDE["sonnet"]), ("other", GEMINI["opus"])]


async def test_an_update_does_not_make_a_tiers_model_the_providers_own():
    async with naming_its_model().team() as team:
        models = {"ollama": {"opus": "big"}, "groq": {"opus": "huge"}}
        brain = Brain(team, ["ollama:small", "groq:tiny"], models=models)
        await brain.chat("go", tier="opus")
        brain.agent.update(params={"temperature": 0})
        assert await brain.chat("go") == "small"
        assert [route.model for route in brain.agent.state.fallbacks] == ["tiny"]
        brain.agent.update(model="medium")
        assert [await brain.chat("go", tier=t) for t in ("opus", "flash")] == ["big", "medium"]


async def test_a_chat_that_waits_its_turn_does_not_undo_an_update():
    async with naming_its_model().team() as team, anyio.create_task_group() as group:
        brain = Brain(team, api_key="old")
        async with brain.stream("first"):
            waiting = group.create_task(brain.chat("second", tier="opus"))
            await anyio.wait_all_tasks_blocked()
            brain.agent.update(api_key="rotated")
        assert await waiting == CLAUDE["opus"]
        assert brain.agent.state.auth == ApiKey("rotated")


async def test_think_has_the_tools_that_the_agent_has_now():
    script = Script(then="ok")
    async with script.team() as team:
        brain = Brain(team, tools=[tool(lambda: "", name=name) for name in ("read", "erase")])
        brain.agent.tools = brain.agent.tools[:1]
        await brain.think("go")
    assert script.requests[0].tools == ["read"]


async def test_a_cancelled_think_raises_and_leaves_no_child():
    async def stop() -> None:
        brain.agent.cancel()
        await anyio.sleep_forever()

    async with Script(Call("stop"), then="ok").team() as team:
        brain = Brain(team, tools=[stop])
        with pytest.raises(StateError) as caught:
            await brain.think("go")
        assert caught.value.code == "task.cancelled" and not brain.agent.children
        assert await brain.think("again") == "ok"


async def test_waiting_for_its_own_turn_is_an_error_and_no_hang():
    async def consult() -> str:
        return await brain.chat("inner")

    async with Script(Call("consult"), then="ok").team() as team:
        brain = Brain(team, tools=[consult])
        await brain.chat("outer")
        assert "waiting for this tool" in brain.agent.history[2].text
        async with brain.stream("outer"):
            with pytest.raises(StateError, match="think"):
                await brain.chat("inner")
        assert await brain.chat("later") == "ok"


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"tasks": {"debug": "sonet"}}, "Choose from none, flash"),
        ({"models": {"opus": "big"}}, "Give models as"),
        ({"models": {"antropic": {}}}, "Did you mean"),
        ({"providers": []}, "in providers"),
        ({"fallbacks": ["openai"]}, "in providers"),
    ],
)
async def test_a_bad_table_is_refused_and_spawns_nothing(team, options, remedy):
    with pytest.raises(StateError, match=remedy):
        Brain(team, **options)
    assert not team.agents
