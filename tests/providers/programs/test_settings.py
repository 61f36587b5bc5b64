"""Params, and what reaches a program's arguments and environment."""

import pytest

from retinue import Retinue, StateError
from retinue.events import ToolCalled, ToolReturned

KEY = "secret-key-0123456789"
HOMES = {"claude-code": "CLAUDE_CONFIG_DIR", "codex": "CODEX_HOME", "copilot": "COPILOT_HOME"}
FINISH = "emit(type='turn.completed'); emit(type='result', exitCode=0)"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(
    ("target", "params", "complaint"),
    [
        ("claude-code", {"folder": "."}, "no param 'folder'. Use path, cwd"),
        ("claude-code", {"write": "yes", "cwd": "."}, "True or False"),
        ("claude-code", {"write": True}, "needs a working folder"),
        ("claude-code", {"cwd": "no/such/folder"}, "not a folder"),
        ("claude-code", {"stop_marker": ""}, "some text"),
        ("codex", {"cwd": ".", "read": True, "write": True}, "reads by running commands"),
    ],
)
async def test_bad_params_are_refused_before_anything_starts(fake, target, params, complaint):
    with pytest.raises(StateError, match=complaint) as caught:
        await fake.spawn(target, params).ask("Hello")
    assert (caught.value.code, fake.runs) == ("params.invalid", [])


@pytest.mark.parametrize("name", HOMES)
async def test_the_environment_comes_from_the_state(fake, name, monkeypatch):
    for variable in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GH_TOKEN", "DATABASE_URL", "NO_PROXY"):
        monkeypatch.setenv(variable, "the-operators")
    monkeypatch.setenv(HOMES[name], "where-the-login-is")
    fake.plan(FINISH, FINISH)
    proxy_url = "http://user:proxy-password@127.0.0.1:9"
    route = {"base_url": "http://127.0.0.1:9", "api_key": KEY, "headers": {"X-Key": "hush-hush"}}

    await fake.spawn(f"{name}:m", proxy_url=proxy_url, instructions="Private", **route).ask("Mine")
    await fake.spawn(name).ask("Hello")

    keyed, logged_in = fake.runs
    assert {KEY, proxy_url} <= set(keyed.environment.values())
    assert not {"the-operators", "where-the-login-is"} & set(keyed.environment.values())
    for private in (KEY, "proxy-password", "hush-hush", "Private", "Mine"):
        assert private not in str(keyed.arguments)
    assert logged_in.environment[HOMES[name]] == "where-the-login-is"
    assert [k for k, v in logged_in.environment.items() if v == "the-operators"] == ["NO_PROXY"]
    assert not [word for word in logged_in.arguments if word.startswith("--model")]


@pytest.mark.parametrize("name", HOMES)
async def test_a_team_without_the_environments_keys_never_uses_the_login(fake, name):
    fake.plan(FINISH)
    async with Retinue(keys=[]) as team:
        with pytest.raises(StateError, match="environment_keys") as caught:
            await fake.spawn(name, team=team).ask("Hello")
        spared = await fake.spawn(name, team=team, fallbacks=["mock"]).ask("Hello")
        assert (caught.value.code, spared.provider, fake.runs) == (
            "auth.apiKey.missing",
            "mock",
            [],
        )
        assert (await fake.spawn(name, team=team, api_key=KEY).ask("Hello")).provider == name


async def test_the_key_is_masked_in_the_programs_own_activity(fake, events):
    fake.plan(f"use('Bash', command='echo {KEY}'); used('{KEY}'); finish()")

    await fake.spawn(api_key=KEY).ask("Hello")

    call, result = (event for event in events if isinstance(event, ToolCalled | ToolReturned))
    assert (call.arguments, result.text) == ({"command": "echo ***"}, "***")
