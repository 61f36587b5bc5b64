import pytest

from retinue import ApiKey, Bearer
from retinue.events import StateChanged
from retinue_hosts.commands import CommandError, Commands
from support.vendors import MODELS

KEY = "typed-secret-0123456789"


async def typed_key(question):
    return f" {KEY}\n"


async def test_provider_is_one_update_that_resets_model_address_and_key(team, spawn, events):
    for name in ("gemini", "anthropic"):
        agent, fresh = spawn("anthropic:old", params={"temperature": 1}), team.spawn(name).state
        events.clear()
        assert (await Commands(agent).dispatch(f"/provider {name}")).ok
        state = agent.state
        assert (state.provider, state.model) == (name, fresh.model)
        assert (state.base_url, state.auth, state.params) == (None, None, {"temperature": 1})
        assert [type(event) for event in events] == [StateChanged]


async def test_set_and_unset_reach_the_state_or_the_params(team):
    agent = team.spawn("openai")
    before, commands = agent.state, Commands(agent)
    values = {"model": "m:7b", "base-url": "http://localhost:1/v1", "proxy": "http://localhost:2"}
    values |= {"temperature": "0.5", "thinking": "high", "top_k": "4", "stop": "42"}
    for key, value in values.items():
        assert (await commands.dispatch(f"/set {key} {value}")).ok
    state = agent.state
    assert (state.model, state.base_url, state.proxy_url) == tuple(values.values())[:3]
    assert state.params == {"temperature": 0.5, "thinking": "high", "top_k": 4, "stop": "42"}
    for key in values:
        assert (await commands.dispatch(f"/unset {key}")).ok
    state = agent.state
    assert (state.model, state.base_url, state.proxy_url) == (before.model, None, None)
    assert state.params == {}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/provder gemini", "/provider?"),
        ("/provider gemni", "'gemini'"),
        ("/provider ollama", "Name a model"),
        ("/set temprature 1", "'temperature'"),
        ("/set baseurl http://localhost:1", "'base-url'"),
        ("/set temperature warm", "a number"),
        ("/set temperature", "a key and a value"),
        ("/set base-url nowhere", "http"),
        ("/set auth-type baerer", "bearer?"),
        (f"/set api-key {KEY}", "/key"),
        (f"/key {KEY}", "alone"),
        ("/key", "cannot be typed"),
        ("/unset provider", "always"),
        ("/unset seed", "not set"),
        ("/undo", "no turn"),
        ("hello", "/help"),
    ],
)
async def test_a_failed_command_says_why_and_changes_nothing(team, line, message):
    agent = team.spawn("openai", api_key="old-key")
    before = agent.state
    result = await Commands(agent).dispatch(line)
    assert not result.ok and message in result.text and KEY not in result.text
    assert agent.state == before


async def test_keys_are_set_retyped_and_never_shown(team):
    agent = team.spawn("openai", proxy_url="http://user:hunter2@localhost:1")
    commands = Commands(agent, ask_secret=typed_key)
    shown = (await commands.dispatch("/key")).text
    assert agent.state.auth == ApiKey(KEY)
    for line in ("/set auth-type bearer", "/status", "/set"):
        shown += (await commands.dispatch(line)).text
    assert agent.state.auth == Bearer(KEY)
    assert "6789" in shown and KEY not in shown and "hunter2" not in shown
    assert "dropped" in (await commands.dispatch("/set base-url http://localhost:2")).text
    assert agent.state.auth is None


async def test_model_lists_and_then_completes_what_the_provider_offers(spawn):
    commands = Commands(spawn("openai-chat"), providers=["gemini", "groq", "mock"])
    listed = (await commands.dispatch("/model")).text
    assert all(model in listed for model in MODELS["openai-chat"])
    assert commands.complete("/model ") == sorted(MODELS["openai-chat"])
    assert commands.complete("/pro") == ["/provider"]
    assert commands.complete("/set provider g") == ["gemini", "groq"]
    assert commands.complete("plain text") == []


async def test_reports_and_history_commands(team):
    agent = team.spawn("mock", name="lead")
    commands = Commands(agent)
    await agent.spawn(name="scout").ask("one two three")
    for number in range(8):
        await agent.ask(f"{number} " + "words " * 200)
    assert "\n  scout  mock:mock" in (await commands.dispatch("/agents")).text
    own, tree = (await commands.dispatch("/usage")).text.splitlines()[1:]
    assert (own.split()[1], tree.split()[2]) == ("8", "9")
    await commands.dispatch("/undo")
    assert len(agent.history) == 14
    assert "Compacted 14" in (await commands.dispatch("/compact")).text
    await commands.dispatch("/clear")
    assert not agent.history


async def test_an_application_adds_and_removes_commands(team):
    def shout(argument):
        if not argument:
            raise CommandError("Give some words.")
        return argument.upper()

    commands = Commands(team.spawn("mock"))
    commands.add("shout", shout, "Say it loudly", "WORDS")
    commands.remove("set")
    assert (await commands.dispatch("/shout a b")).text == "A B"
    assert not (await commands.dispatch("/shout")).ok
    assert not (await commands.dispatch("/set top_p 1")).ok
    assert "/shout WORDS" in (await commands.dispatch("/help")).text


def test_lines_are_told_apart():
    assert Commands.is_command(" /nonsense 1") and not Commands.is_command("/etc/hosts is what?")
    secret = ["/key abc", "/set api-key abc", "/set proxy http://u:p@localhost", "/kye sk-abc"]
    assert all(map(Commands.holds_secret, secret))
    assert not any(map(Commands.holds_secret, ["/key", "/set max_tokens 9", "/model task-1"]))
