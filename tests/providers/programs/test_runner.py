"""Processes, pipes and failures."""

import asyncio
import os
from dataclasses import dataclass

import anyio
import pytest

from retinue import ProviderError, Retinue, Retry, Route, StateError
from retinue.events import ApiError, FellBack, Retrying, TextDelta, ToolCalled, ToolReturned
from support.vendors import Fail

KEY = "secret-key-0123456789"


def of(events, kind):
    return [event for event in events if isinstance(event, kind)]


async def failure(fake, plan, retry=None, **options):
    fake.plan(plan)
    async with Retinue(retry=retry or Retry(attempts=1)) as team:
        with pytest.raises(ProviderError) as caught:
            await fake.spawn(team=team, **options).ask("Hello")
    return caught.value


async def test_noise_huge_lines_and_a_flood_of_stderr_do_no_harm(fake):
    fake.plan(
        "sys.stderr.write('warning ' * 200_000)\n"
        "os.write(1, b'Update available!\\n[1]\\n\\xff\\xfe\\n\\n' + b'[' * 9999 + b'\\n')\n"
        "finish(str(list(range(600_000))))"
    )
    prompt = "é" * 500_000

    reply = await fake.spawn(params={"context_window": 10**8}).ask(prompt)

    intact = (reply.text == str(list(range(600_000))), fake.runs[0].prompt == prompt)
    assert intact == (True, True)


async def test_a_program_that_does_not_read_its_prompt_or_end_its_last_line(fake):
    fake.plan("""# deaf\nsay('Hi.'); os.write(1, b'{"type": "result"}')""")
    assert (await fake.spawn(params={"context_window": 10**8}).ask("x" * 10**6)).text == "Hi."


@pytest.mark.parametrize("code", [0, 3])
async def test_an_exit_without_a_result_is_an_error_even_if_a_child_holds_the_pipes(fake, code):
    plan = f"start_child(); delta('Hal'); os.write(2, b'broke on {KEY}'); sys.exit({code})"

    error = await failure(fake, plan, api_key=KEY)

    assert (error.kind, error.partial) == ("protocol", "Hal")
    assert f"exited with code {code}" in str(error) and "broke on ***" in str(error)


@pytest.mark.parametrize("plan", ["emit(type='assistant', message=1)", "delta(7)"])
async def test_a_known_line_in_an_unknown_form_is_an_error(fake, plan):
    assert "install a tested version" in str(await failure(fake, f"{plan}; hang()"))


async def test_half_a_line_of_an_answer_is_not_read_as_an_error_message(fake):
    error = await failure(fake, """print('{"text": "On a rate limit, try again in 2 minutes')""")
    assert (error.kind, error.retry_after) == ("protocol", None)
    assert "On a rate limit" in str(error)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancelling_an_asyncio_task_ends_every_process(fake, events, until):
    fake.plan("start_child(); delta('So far'); hang()")
    task = asyncio.create_task(fake.spawn().ask("Hello"))
    await until(lambda: of(events, TextDelta))

    task.cancel()

    with pytest.raises(asyncio.CancelledError):
        await task
    await until(lambda: not fake.living, 5)


async def test_silence_times_out(fake):
    error = await failure(fake, "start_child(); hang()", Retry(attempts=1, idle_timeout=0.2))
    assert error.kind == "timeout"


async def test_cancelling_ends_every_process_and_every_tool_event(fake, events, until):
    own_group = os.path.isdir("/proc")
    fake.plan(
        "emit(type='stream_event', event={'type': 'message_start', "
        "'message': {'usage': {'input_tokens': 9}}})\n"
        f"start_child(); start_child(start_new_session={own_group})\n"
        "delta('So far'); use('Bash'); hang()"
    )
    agent = fake.spawn()

    async def cancel():
        await until(lambda: of(events, ToolCalled))
        assert len(fake.living) == 3
        agent.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel)
        reply = await agent.ask("Hello")

    assert (reply.stop_reason, reply.text, reply.usage.input_tokens) == ("cancelled", "So far", 9)
    assert [event.outcome for event in of(events, ToolReturned)] == ["interrupted"]
    await until(lambda: not fake.living, 5)
    assert not os.path.exists(fake.runs[0].cwd)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_program_that_will_not_end_is_killed(fake):
    ignore = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)"
    await failure(fake, f"{ignore}; emit(type='result', is_error=True, result='No'); hang()")
    assert not fake.living


@pytest.mark.parametrize(
    ("arguments", "kind", "delay"),
    [
        ("'Try again in 1 s', 429, a=[{'b': {'resets_in_seconds': 42}}]", "rate_limit", 42),
        ("""'API Error: 429 {"error": {"reset_seconds": "7.5"}}'""", "rate_limit", 7.5),
        ("'Try again in 2 minutes.', 429, retry_after_seconds=-1", "rate_limit", 120),
        ("'Usage limit hit. Resets in 1 hour, 2 min and 3s'", "rate_limit", 3723),
        ("'Overloaded, retry after 250ms', 529", "unavailable", 0.25),
        ("'Connection error.'", "connection", None),
        ("'Prompt is too long', 400", "context_length", None),
        ("'Not logged in'", "auth", None),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_kind_and_the_delay_of_a_failure(fake, arguments, kind, delay):
    error = await failure(fake, f"fail({arguments})")
    assert (error.kind, error.retry_after) == (kind, delay)


async def test_it_is_retried_after_the_delay_but_never_for_what_an_answer_says(fake, events):
    answer = '429 rate limit: try again in 1 second {"retry_after_seconds": 1}'
    fake.plan("fail('Busy', 429, retry_after_seconds=0.01)", f"finish({answer!r})")

    assert (await fake.spawn().ask("Hello")).text == answer
    assert [event.delay for event in of(events, Retrying)] == [0.01]


@pytest.mark.parametrize(("tool", "runs"), [("Read", 2), ("Write", 1), ("Bash", 1)])
async def test_only_reading_leaves_room_for_a_retry(fake, events, tmp_path, tool, runs):
    fake.plan(f"use({tool!r}); used('done'); fail('Busy', 503)")
    params = {"cwd": str(tmp_path), "read": True, "write": True, "commands": True}
    agent = fake.spawn(params=params, fallbacks=["mock"])

    if runs == 1:
        with pytest.raises(ProviderError):
            await agent.ask("Hello")
    else:
        await agent.ask("Hello")

    assert (len(fake.runs), len(of(events, ApiError)), of(events, FellBack)) == (runs, 1, [])


async def test_a_missing_program_gives_its_hint_or_is_skipped(team, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(StateError, match="npm install -g @openai/codex"):
        await team.spawn("codex").ask("Hello")
    assert (await team.spawn("copilot", fallbacks=["codex", "mock"]).ask("Hi")).provider == "mock"


async def test_an_api_provider_falls_back_to_a_program_on_path(fake, spawn, server, monkeypatch):
    monkeypatch.setenv("PATH", str(fake.path.parent))
    server.script(Fail.quota())

    reply = await spawn(fallbacks=[Route.of("claude-code")]).ask("Hello")

    assert (reply.provider, reply.text) == ("claude-code", "Fine.")
    assert "ANTHROPIC_API_KEY" not in fake.runs[0].environment


async def test_a_file_that_cannot_run_is_an_error(fake):
    fake.path.write_text("not a program")
    assert "Could not start" in str(await failure(fake, ""))


@pytest.mark.parametrize(("last", "stop"), [("All DONE.", "marker"), ("More to do.", "end")])
async def test_the_stop_marker_counts_in_the_final_text_only(fake, events, last, stop):
    fake.plan(f"delta('Not '); delta('DONE.'); say('Not DONE.'); finish({last!r})")

    reply = await fake.spawn(params={"stop_marker": "DONE"}).ask("Hello")

    assert (reply.stop_reason, reply.text) == (stop, f"Not DONE.\n\n{last}")
    assert "".join(event.text for event in of(events, TextDelta)) == reply.text


async def test_structured_output_leaves_out_remarks(fake):
    @dataclass
    class Count:
        files: int

    fake.plan("""say('Let me look.'); finish('{"files": 3}')""")

    assert (await fake.spawn().ask("Count", output=Count)).output == Count(3)
    assert '"files"' in fake.runs[0].system
