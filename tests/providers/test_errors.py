"""What a failure means, in or out of a stream, and how long the server asks us to wait."""

import json
import time
from email.utils import formatdate
from itertools import count

import pytest

from retinue import ProviderError, Retinue, Retry
from support.streams import DONE, chunk, saying, sse, stream
from support.vendors import Fail, Raw


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def failure(server):
    """The error that one answer gives. A fresh key each time keeps the breaker out of it."""
    keys = count()

    async def failure(wire, answer):
        server.script(answer)
        with pytest.raises(ProviderError) as caught:
            await team.spawn(wire, base_url=server.url(wire), api_key=f"key-{next(keys)}").ask("Go")
        return caught.value

    async with Retinue(retry=Retry(attempts=1)) as team:
        yield failure


KINDS = {
    "bad_request": (400, 413, 422),
    "auth": (401, 403),
    "quota": (402,),
    "not_found": (404,),
    "timeout": (408,),
    "rate_limit": (429,),
    "unavailable": (500, 502, 503, 504, 529),
}


async def test_the_status_gives_the_kind(wire, failure):
    for kind, statuses in KINDS.items():
        for status in statuses:
            error = await failure(wire, Fail(status, "As the vendor put it."))
            assert (error.kind, error.status, error.code) == (kind, status, f"provider.{kind}")
            assert "As the vendor put it." in str(error)


async def test_quota_and_context_length_are_kinds_of_their_own(wire, failure):
    assert (await failure(wire, Fail.quota())).kind == "quota"
    assert (await failure(wire, Fail.context_length())).kind == "context_length"


async def test_the_status_wins_over_a_code_and_over_prose(wire, failure):
    for answer, kind in (
        (Fail(400, "Rate limit: overloaded, try again", code="rate_limit_error"), "bad_request"),
        (Fail(503, "Invalid API key", code="invalid_request_error"), "unavailable"),
        (Fail(429, "The prompt is too long for your quota this minute"), "rate_limit"),
    ):
        assert (await failure(wire, answer)).kind == kind


IN_STREAM = (
    ({"type": "overloaded_error"}, "unavailable"),
    ({"type": "rate_limit_error"}, "rate_limit"),
    ({"type": "authentication_error"}, "auth"),
    ({"type": "invalid_request_error", "code": "context_length_exceeded"}, "context_length"),
    ({"message": "Failed: prompt is too long"}, "context_length"),
    ({"code": "insufficient_quota"}, "quota"),
    ({"code": "image_too_large"}, "bad_request"),
    ({"code": 429, "status": "RESOURCE_EXHAUSTED"}, "rate_limit"),
    ({"code": "400"}, "bad_request"),
    ({"code": "never_seen_before"}, "unavailable"),
)


async def test_an_error_inside_a_200_is_classified_like_the_http_error(wire, failure):
    for fields, kind in IN_STREAM:
        document = {"type": "error", "error": {"message": "Failed \ud83d", **fields}}
        for body in (
            sse(document),
            b"event: error\n" + sse(document),
            json.dumps(document).encode(),
        ):
            error = await failure(wire, Raw(body))
            assert "Failed" in str(error).encode().decode()
            assert error.kind == kind, body


LIMITED = {"code": 429, "message": "Slow down"}
BARE = json.dumps({"error": LIMITED}, indent=2).encode()


async def test_each_wire_has_its_own_ways_to_fail_halfway(failure):
    for wire, ending in (
        ("gemini", BARE),
        ("gemini", sse([{"error": LIMITED}])),
        ("openai", sse({"type": "response.failed", "response": {"error": LIMITED}})),
        ("openai", sse({"type": "error", **LIMITED})),
        ("openai-chat", sse(chunk(finish="error", error=LIMITED), DONE)),
        ("openai-chat", sse({"choices": [{"error": LIMITED}]}, DONE)),
        ("openai-chat", sse({"object": "error", **LIMITED}, DONE)),
        ("openai-chat", b"error: " + json.dumps(LIMITED).encode() + b"\n\n" + sse(DONE)),
    ):
        error = await failure(wire, Raw(sse(saying(wire, "Hi")[0]) + ending))
        assert (error.kind, error.partial) == ("rate_limit", "Hi"), ending
        assert "Slow down" in str(error)


@pytest.mark.parametrize(("status", "kind"), [(200, "protocol"), (502, "unavailable")])
async def test_a_page_from_a_proxy_shows_its_status_and_start(wire, failure, status, kind):
    for start in ("<html><h1>Sign in", "error code: 1020", '{"hello": "world"}'):
        page = start.encode() + (b"" if start[0] == "{" else b" filler" * 9000)
        error = await failure(wire, Raw([page[:1], page[1:]], status=status))
        assert error.kind == kind
        assert f"HTTP {status}" in str(error)
        assert start.replace('"', "'") in str(error)
        assert len(str(error)) < 1200


async def test_any_error_body_keeps_its_status(failure):
    for body in (
        b"",
        b"null",
        b"[]",
        b"\xff\xfe",
        b'{"error": 5}',
        b"[" * 50000,
        b'{"error": {"details": 1}}',
    ):
        assert (await failure("openai-chat", Raw(body, status=429))).kind == "rate_limit"


async def test_the_delay_comes_from_a_header_or_from_retry_info(wire, failure):
    info = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "7.5s"}
    for options, delay in (
        (dict(headers={"retry-after-ms": "1500", "retry-after": "9"}), 1.5),
        (dict(headers={"Retry-After": "9"}), 9),
        (
            dict(headers={"retry-after": formatdate(time.time() + 600, usegmt=True)}),
            pytest.approx(600, abs=60),
        ),
        (dict(headers={"retry-after": formatdate(0, usegmt=True)}), 0),
        (dict(body={"error": {"details": [{}, info]}}), 7.5),
        (dict(headers={"retry-after": "soon", "retry-after-ms": "nan"}), None),
        ({}, None),
    ):
        assert (await failure(wire, Fail(429, **options))).retry_after == delay, options
    assert (
        await failure(wire, stream({"error": LIMITED | {"details": [info]}}))
    ).retry_after == 7.5
