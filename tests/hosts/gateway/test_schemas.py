import json
from functools import reduce

import pytest

TREE = {
    "type": "object",
    "properties": {"children": {"type": "array", "items": {"$ref": "#"}}},
    "additionalProperties": False,
}


@pytest.fixture
def generate(serve):
    http = serve()
    return lambda schema: http.post("/v1/generate", json={"prompt": "Go", "schema": schema})


def error(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize(
    ("schema", "wrong", "right"),
    [
        (TREE, {"children": [{"leaf": 1}]}, {"children": [{"children": []}]}),
        ({"type": "string", "pattern": r"^[\u0061-z]+$"}, "a1", "ab"),
        ({"type": "array", "uniqueItems": True}, [{"a": 1}, {"a": 1.0}], [1, True, "1"]),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, 3, 1),
        ({"anyOf": [False, {"type": "null"}]}, 0, None),
        ({"not": {"const": 1}}, 1, 2),
        ({"const": 1}, True, 1),
        ({"const": True}, 1, True),
        (
            {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "type": "object",
                "patternProperties": {"^n": {"$ref": "#/definitions/n"}},
                "additionalProperties": {"type": "string"},
                "definitions": {"n": {"type": "integer"}},
            },
            {"n1": "x"},
            {"n1": 1, "other": "x"},
        ),
    ],
)
def test_an_invalid_answer_is_sent_back_for_correction(generate, server, schema, wrong, right):
    server.script(json.dumps(wrong), json.dumps(right))
    answer = generate(schema).json()
    assert repr(answer["output"]) == repr(json.loads(answer["text"])) == repr(right)
    assert answer["usage"]["requests"] == 2
    assert "invalid" in server.requests[1].prompt


def test_the_model_is_given_the_schema(generate, server):
    server.script('{"value": ["a"]}')
    assert generate({"type": "array", "items": {"enum": ["a"]}}).json()["output"] == ["a"]
    assert b'"enum":["a"]' in server.requests[0].raw


@pytest.mark.parametrize("answer", ["No JSON.", "5"])
def test_an_answer_that_stays_invalid_is_an_error(generate, server, answer):
    server.respond = lambda seen: answer
    assert error(generate(TREE)) == (502, "INVALID_OUTPUT")
    assert len(server.requests) == 3


def test_no_reference_leaves_the_schema(generate, serve, server):
    url = server.url("openai")
    for schema in (
        {"$ref": url},
        {"if": {"$ref": url}},
        {"$dynamicRef": url},
        {"properties": {"a": {"$id": url, "$ref": "#/b"}}},
    ):
        assert error(generate(schema)) == (400, "INVALID_SCHEMA")
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        body = {"messages": [{"role": "user", "content": "Go"}], "tools": tools}
        assert error(serve().post("/v1/chat/completions", json=body)) == (400, "INVALID_SCHEMA")
    assert server.requests == []


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(15)}
OUT_OF_BOUNDS = {
    "bytes": {"description": "x" * 70_000},
    "deep": reduce(lambda inner, _: {"items": inner}, range(50), {}),
    "subschemas": {"anyOf": [True] * 1001},
    "cycle": {"$defs": {"a": {"allOf": [{"$ref": "#"}]}}, "$ref": "#/$defs/a"},
    "apply to one value": {"$defs": DOUBLING | {"d15": {}}, "$ref": "#/$defs/d0"},
    "no subschema": {"default": {"pattern": "(a+)+$"}, "$ref": "#/default"},
    "RE2": {"pattern": r"(a)\1"},
    "too large": {"pattern": r"\pL{1000}"},
    "patterns": {"patternProperties": {f"p{n}": {} for n in range(65)}},
    "not supported": {"unevaluatedProperties": False},
    "only strings": {"required": [{"a": n} for n in range(4000)]},
    "2020-12": {"type": "text"},
}


@pytest.mark.parametrize("cause", OUT_OF_BOUNDS)
def test_a_schema_out_of_bounds_costs_no_request(generate, server, cause):
    response = generate(OUT_OF_BOUNDS[cause])
    assert error(response) == (400, "INVALID_SCHEMA")
    assert cause in response.json()["error"]["message"]
    assert server.requests == []


def test_a_pattern_cannot_backtrack(generate, server):
    server.script(json.dumps("a" * 200 + "!"), '"aaa"')
    assert generate({"type": "string", "pattern": "^(a+)+$"}).json()["output"] == "aaa"


def test_many_unique_objects_are_not_compared_in_pairs(generate, server):
    server.script(json.dumps([{"n": n} for n in range(20_000)]))
    assert len(generate({"type": "array", "uniqueItems": True}).json()["output"]) == 20_000


def test_a_check_that_doubles_with_each_level_is_stopped(generate, server):
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    twice = {"allOf": [{"items": {"$ref": "#/$defs/twice"}, **draft}] * 2}
    server.script("[" * 40 + "]" * 40)
    response = generate({"$defs": {"twice": twice}, "$ref": "#/$defs/twice"})
    assert error(response) == (422, "SCHEMA_TOO_COSTLY")


def test_a_large_pattern_is_not_run_over_a_large_text(generate, server):
    server.script(json.dumps("a" * 100_000))
    assert error(generate({"pattern": "[ab]{1000}c"})) == (422, "SCHEMA_TOO_COSTLY")
