import base64
import json

import openai
import pydantic
import pytest

from support.vendors import Call, Fail, Say

HELLO = [{"role": "user", "content": "Hello"}]
PNG = "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n0000").decode()


def function(name):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [function("weather"), function("clock")]


@pytest.fixture(params=["whole", "streamed"])
def complete(request, client):
    def streamed(**body):
        with client.chat.completions.stream(**body, stream_options={"include_usage": True}) as run:
            return run.get_final_completion()

    return client.chat.completions.create if request.param == "whole" else streamed


def test_a_conversation_reaches_each_format_with_the_callers_key(complete, server, wire):
    server.script(Say(["Fine, ", "thanks."], usage=(12, 4), cached=2))
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "Hi"},
        {"role": "user", "content": [{"type": "text", "text": "And you?"}]},
    ]
    answer = complete(model=f"{wire}:some-model", messages=messages)
    [choice], [seen], usage = answer.choices, server.requests, answer.usage
    assert (choice.message.content, choice.finish_reason) == ("Fine, thanks.", "stop")
    assert answer.model == f"{wire}:some-model"
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (12, 4, 16)
    assert (seen.wire, seen.model, seen.key) == (wire, "some-model", "caller-key")
    assert (seen.system, seen.texts) == ("Be brief.", ["Hello", "Hi", "And you?"])


def test_the_caller_runs_the_tools(complete, server, wire):
    calls = [Call("weather", {"city": "Oslo"}), Call("clock", {"city": "Rome"})]
    server.script(Say("Looking.", thinking="Hm.", calls=calls), "Cold, at noon.")
    [choice] = complete(model=wire, messages=HELLO, tools=TOOLS).choices
    made = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Looking.")
    assert [Call(c.function.name, json.loads(c.function.arguments)) for c in made] == calls
    assert len(server.requests) == 1

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(made, ["cold", "noon"], strict=True)
    ]
    answer = complete(model=wire, messages=[*HELLO, choice.message, *results], tools=TOOLS)
    assert answer.choices[0].message.content == "Cold, at noon."
    assert server.requests[1].last_results == ["cold", "noon"]


def test_text_arrives_before_the_answer_ends(client, server, wire):
    server.script(Say(["one ", "two"], hang_after=1))
    with client.chat.completions.create(model=wire, messages=HELLO, stream=True) as stream:
        texts = (text for chunk in stream if (text := chunk.choices[0].delta.content))
        assert next(texts) == "one "
        server.release()
        assert list(texts) == ["two"]


def test_a_stream_that_breaks_is_an_error(client, server, wire):
    server.script(Say(["one ", "two"], cut_after=1))
    with pytest.raises(openai.APIError) as raised:
        list(client.chat.completions.create(model=wire, messages=HELLO, stream=True))
    assert raised.value.code == "PROVIDER_ERROR"


def test_structured_output_is_parsed(client, server, wire):
    class City(pydantic.BaseModel):
        name: str

    server.script('```json\n{"name": "Oslo"}\n```')
    answer = client.chat.completions.parse(model=wire, messages=HELLO, response_format=City)
    assert answer.choices[0].message.parsed == City(name="Oslo")


def test_invalid_json_is_never_shown(complete, server):
    server.script("Sure!", '{"a": 1}')
    answer = complete(model="openai", messages=HELLO, response_format={"type": "json_object"})
    assert answer.choices[0].message.content == '{"a":1}'


def test_a_tool_may_be_called_before_structured_output(complete, server):
    server.script(Call("weather"))
    wanted = {"type": "json_object"}
    answer = complete(model="openai", messages=HELLO, tools=TOOLS, response_format=wanted)
    assert answer.choices[0].finish_reason == "tool_calls"


def test_unknown_and_malformed_calls_are_the_callers_to_judge(client, server):
    server.script([Call("invented"), Call("weather", '{"city": ')])
    answer = client.chat.completions.create(model="openai-chat", messages=HELLO, tools=TOOLS)
    made = [(c.function.name, c.function.arguments) for c in answer.choices[0].message.tool_calls]
    assert made == [("invented", "{}"), ("weather", '{"city": ')]
    assert len(server.requests) == 1


def test_a_named_tool_is_forced(complete, server, wire):
    server.script("I would rather talk.", Call("clock"))
    answer = complete(model=wire, messages=HELLO, tools=TOOLS, tool_choice=function("clock"))
    message, seen = answer.choices[0].message, server.requests[0]
    assert ([c.function.name for c in message.tool_calls], message.content or "") == (["clock"], "")
    assert seen.tools == ["clock"]
    assert (b'"required"' in seen.raw or b'"ANY"' in seen.raw) == (wire != "anthropic")


def test_a_model_that_will_not_call_is_an_error(complete):
    with pytest.raises(openai.InternalServerError) as raised:
        complete(model="anthropic", messages=HELLO, tools=TOOLS, tool_choice="required")
    assert raised.value.code == "TOOL_CHOICE_UNMET"


def test_tool_choice_narrows_the_tools(client, server):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}
    for choice in ("none", allowed):
        client.chat.completions.create(
            model="openai", messages=HELLO, tools=TOOLS, tool_choice=choice
        )
    assert [seen.tools for seen in server.requests] == [[], ["weather"]]


def test_parallel_calls_can_be_switched_off(complete, server):
    server.script([Call("weather"), Call("clock")])
    answer = complete(model="gemini", messages=HELLO, tools=TOOLS, parallel_tool_calls=False)
    assert [call.function.name for call in answer.choices[0].message.tool_calls] == ["weather"]


def test_only_neutral_params_go_on(client, server):
    server.script(Say("Cut", stop="max_tokens"))
    params = dict(temperature=0, top_p=0.5, max_completion_tokens=7, stop="END")
    answer = client.chat.completions.create(
        model="openai-chat:m", messages=HELLO, user="ann", seed=1, n=1, **params
    )
    body = server.requests[0].body
    assert answer.choices[0].finish_reason == "length"
    assert {k: v for k, v in body.items() if k not in ("messages", "stream_options")} == dict(
        model="m", stream=True, temperature=0, top_p=0.5, max_tokens=7, stop=["END"]
    )


def test_repeated_text_is_not_a_loop(complete, server):
    lines = ["I will not repeat myself in class, ever again.\n"] * 300
    server.script(Say(lines))
    assert complete(model="openai", messages=HELLO).choices[0].message.content == "".join(lines)


def test_an_inline_image_goes_on(client, server, wire):
    content = [{"type": "image_url", "image_url": {"url": PNG, "detail": "low"}}]
    client.chat.completions.create(model=wire, messages=[{"role": "user", "content": content}])
    assert PNG.partition(",")[2].encode() in server.requests[0].raw


@pytest.mark.parametrize("form", ["text", "json_object"])
@pytest.mark.parametrize("turns", [1, 20])
def test_a_long_conversation_is_refused_and_never_summarised(complete, server, turns, form):
    server.window = 100 * turns
    turn = [{"role": "user", "content": "word " * 200}, {"role": "assistant", "content": "Yes."}]
    with pytest.raises(openai.BadRequestError) as raised:
        complete(model="openai", messages=[*turn * turns, *HELLO], response_format={"type": form})
    assert (raised.value.code, len(server.requests)) == ("CONTEXT_LENGTH_EXCEEDED", 1)


def test_a_fallback_answers_under_its_own_name(complete, serve, server):
    serve(fallbacks=["gemini:spare"])
    server.script(Fail(503), "From the spare.")
    assert complete(model="openai", messages=HELLO).model == "gemini:spare"
    assert [seen.key for seen in server.requests] == ["caller-key", "operator-gemini-key"]


def test_models_lists_the_defaults_and_the_allowlist(client, serve):
    serve(providers=["openai:a", "gemini:b"], models=["openai:org/c", "gemini:*"])
    assert [model.id for model in client.models.list()] == ["openai:a", "gemini:b", "openai:org/c"]
    assert client.models.retrieve("openai:org/c").owned_by == "openai"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("openai:d")
