"""Faults, counters and the proxy, seen by a plain HTTP client."""

import asyncio
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import pytest

from support.proxy import Proxy
from support.vendors import WIRES, Fail, Raw, Say, VendorServer
from support.vendors.samples import PATHS, tool_round

TERMINAL = {
    "anthropic": "message_stop",
    "openai": "response.completed",
    "openai-chat": "[DONE]",
    "gemini": "finishReason",
}
WORDS = ["alpha", "omega"]
every_wire = pytest.mark.parametrize("wire", WIRES)


@pytest.fixture
def server():
    with VendorServer() as server:
        yield server


@pytest.fixture
def http():
    with httpx2.Client(trust_env=False, verify=False) as http:
        yield http


def ask(http, server, wire="anthropic", *, stream=False, **changes):
    url, body = server.url(wire) + PATHS[wire], tool_round(wire) | changes
    return http.send(http.build_request("POST", url, json=body), stream=stream)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@every_wire
def test_a_cut_breaks_the_connection_after_that_many_deltas(server, http, wire):
    server.script(Say(WORDS, cut_after=1))
    received = []
    with pytest.raises(httpx2.RemoteProtocolError):
        received.extend(ask(http, server, wire, stream=True).iter_text())
    assert [word in "".join(received) for word in WORDS] == [True, False]


@every_wire
@pytest.mark.parametrize("deltas", [0, 1, 2, 3])
def test_an_early_end_leaves_out_the_terminal_event(server, http, wire, deltas):
    server.script(Say(WORDS, end_after=deltas))
    text = ask(http, server, wire).text
    assert [word for word in WORDS if word in text] == WORDS[:deltas]
    assert TERMINAL[wire] not in text


@every_wire
def test_a_hang_lasts_until_release(server, http, wire):
    server.script(Say(WORDS, hang_after=1))
    lines = ask(http, server, wire, stream=True).iter_lines()
    next(line for line in lines if "alpha" in line)
    assert server.active == 1
    server.release()
    assert TERMINAL[wire] in "".join(lines)
    assert server.active == 0


def test_a_hang_ends_when_the_client_leaves(server, http):
    server.script(Say(WORDS, hang_after=0))
    response = ask(http, server, stream=True)
    assert (server.active, server.connections) == (1, 1)
    response.close()
    wait_until(lambda: (server.active, server.connections) == (0, 0))


def test_the_script_comes_before_respond_on_one_kept_connection(server, http):
    server.respond = lambda seen: Say(seen.prompt.upper(), plain=True)
    server.script(Raw([b"a", b"b"]), Fail(429, headers={"Retry-After": "2"}), Fail(502, body="<p>"))
    answers = [ask(http, server) for _ in range(4)]
    assert [answer.status_code for answer in answers] == [200, 429, 502, 200]
    assert (answers[0].text, answers[1].headers["retry-after"]) == ("ab", "2")
    assert answers[2].headers["content-type"] == "text/html"
    assert answers[3].json()["content"][0]["text"] == "ADD."
    assert all("set-cookie" in answer.headers for answer in answers)
    assert len({seen.port for seen in server.requests}) == 1


def test_a_failure_in_respond_fails_the_test(http):
    with pytest.raises(ZeroDivisionError), VendorServer() as server:
        server.respond = lambda seen: 1 / 0
        ask(http, server)


def test_the_window_sets_usage_and_limits_length(server, http):
    server.window = 200
    server.script(Say("ok", plain=True))
    assert ask(http, server).json()["usage"]["input_tokens"] == len(server.requests[0].raw) // 4
    assert "too long" in ask(http, server, system="x" * 800).text
    assert server.refused == []


def test_chat_usage_comes_only_when_asked_for(server, http):
    assert "usage" not in ask(http, server, "openai-chat").text
    assert "usage" in ask(http, server, "openai-chat", stream_options={"include_usage": True}).text


def test_many_clients_are_served_at_once(server):
    # Both ends are in this process, and many systems allow it only 1,024 descriptors.
    clients = min(1000, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3)
    server.respond = lambda seen: Say("ok", hang_after=0)
    body = json.dumps(tool_round("anthropic"))
    head = f"POST /v1/messages HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"

    async def one():
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write((head + body).encode())
        await reader.readuntil(b"message_start")
        if server.active == clients:
            server.release()
        await reader.readuntil(b"message_stop")
        writer.close()

    async def everyone():
        await asyncio.gather(*(one() for _ in range(clients)))

    asyncio.run(everyone())
    assert server.peak_active == clients


def test_importing_loads_no_sdk_and_not_the_library():
    listing = "import sys, support.vendors, support.proxy; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", listing], cwd=Path(__file__).parents[1])
    heavy = ("retinue", "anthropic", "openai", "google.genai", "pydantic", "trustme")
    assert [name for name in loaded.decode().split() if name.startswith(heavy)] == []


@pytest.mark.parametrize("tls", [False, True])
def test_the_proxy_knows_what_it_carried(http, tls):
    with VendorServer(tls=tls) as server, Proxy("me", "p@ss:/") as proxy:
        trust = server.ssl_context or False
        with httpx2.Client(trust_env=False, proxy=proxy.url, verify=trust) as proxied:
            for client in (proxied, proxied, http):
                assert "message_stop" in ask(client, server).text
            assert proxy.connections == 1
            server.script(Say("ok", hang_after=0))
            ask(proxied, server, stream=True).close()
            wait_until(lambda: (server.active, proxy.connections) == (0, 0))
        assert [proxy.carried(seen) for seen in server.requests] == [True, True, False, True]
        assert [seen.method for seen in proxy.seen] == (["CONNECT"] if tls else ["POST"] * 3)
        assert "proxy-authorization" not in server.requests[0].headers


def test_the_proxy_refuses_wrong_credentials(server):
    with Proxy("me", "right") as proxy:
        wrong = proxy.url.replace("right", "wrong")
        with httpx2.Client(trust_env=False, proxy=wrong, verify=False) as http:
            assert ask(http, server).status_code == 407
    assert server.requests == []


def test_the_proxy_forwards_only_to_loopback(server):
    # The proxy never resolves names, so without its guard this would still reach only `server`.
    with Proxy() as proxy, httpx2.Client(trust_env=False, proxy=proxy.url, verify=False) as http:
        assert http.get(f"http://elsewhere.invalid:{server.port}/").status_code == 403
    assert server.requests == []
