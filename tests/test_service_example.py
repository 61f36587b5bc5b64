"""examples/service.py as a real process, driven over loopback."""

import http.client
import json
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "service.py"
TOKENS = {"ACME_TOKEN": "acme-token", "GLOBEX_TOKEN": "globex-token"}


def eventually(probe):
    deadline = time.monotonic() + 30
    while not (found := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


class Service:
    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "log"
        self.threads = ThreadPoolExecutor()
        self.connections = []

    def start(self, *arguments, **variables):
        command = [sys.executable, EXAMPLE, "--port", "0", "--data", self.folder, *arguments]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=TOKENS | variables, stdout=log, stderr=log)
        self.port = int(eventually(self.announced_port)[1])

    def announced_port(self):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(r"127\.0\.0\.1:(\d+) ", self.log.read_text())

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.wait(30)

    def request(self, tenant, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        self.connections.append(connection)
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, data, {"Authorization": f"Bearer {tenant}-token"})
        return connection.getresponse()

    def status(self, tenant):
        return json.load(self.request(tenant, "/status"))

    def ask(self, tenant, prompt):
        return self.request(tenant, "/messages", {"prompt": prompt})

    def ask_for_refund(self, tenant):
        reply = self.threads.submit(self.ask, tenant, "Refund order 7.")
        return reply, self.approval(tenant)

    def approval(self, tenant):
        [approval] = eventually(lambda: self.status(tenant)["approvals"])
        return approval

    def decide(self, tenant, approval, approve):
        return self.request(tenant, "/approvals", {"id": approval["id"], "approve": approve}).status

    def listen(self, tenant):
        stream = self.request(tenant, "/events")
        assert stream.headers.get_content_type() == "text/event-stream"
        assert stream.readline() == b": listening\n"
        return (json.loads(line[5:]) for line in stream if line.startswith(b"data:"))

    def refunds(self, tenant):
        ledger = self.folder / f"{tenant}-refunds.jsonl"
        return list(map(json.loads, ledger.read_text().splitlines())) if ledger.exists() else []


@pytest.fixture
def service(tmp_path):
    service = Service(tmp_path)
    yield service
    service.stop()
    service.threads.shutdown()
    for connection in service.connections:
        connection.close()


def one_turn(events, lead):
    heard = []
    for event in events:
        heard.append(event)
        if event["type"] == "TurnFinished" and event["runtime_id"] == lead:
            return heard
    pytest.fail("the stream ended before the turn")


def test_a_person_approves_one_refund_and_denies_the_next(service):
    service.start()
    assert "acme has no API key, so its answers are scripted" in service.log.read_text()
    events = service.listen("acme")

    reply, approval = service.ask_for_refund("acme")
    announced = next(event for event in events if event["type"] == "ApprovalPending")
    assert (announced["id"], announced["tool"]) == (approval["id"], "refund")
    assert service.refunds("acme") == []
    assert service.decide("acme", approval, "no") == 400
    assert service.decide("acme", approval, True) == 204
    assert json.load(reply.result()) == {"text": "[scripted] Refunded.", "scripted": True}
    assert service.decide("acme", approval, True) == 404
    speakers = {e["parent_id"] for e in one_turn(events, "acme") if e["type"] == "TextDelta"}
    assert speakers == {"acme", None}

    reply, approval = service.ask_for_refund("acme")
    assert service.decide("acme", approval, False) == 204
    assert "A person refused." in json.load(reply.result())["text"]
    assert service.refunds("acme") == ["Refund order 7."]


def test_one_tenant_sees_nothing_of_the_other(service):
    service.start()
    events = service.listen("globex")
    _, approval = service.ask_for_refund("acme")

    assert service.status("globex") == {"approvals": [], "history": [], "tokens": 0}
    assert service.decide("globex", approval, True) == 404
    assert service.decide("stranger", approval, True) == 401
    for path, body in [("/status", None), ("/events", None), ("/messages", {"prompt": "Hi"})]:
        assert service.request("stranger", path, body).status == 401

    assert service.ask("globex", "Say hello.").status == 200
    heard = one_turn(events, "globex")
    assert {event["session_id"] for event in heard} == {"globex"}
    assert "order 7" not in json.dumps(heard)
    assert service.approval("acme") == approval
    assert service.refunds("acme") == service.refunds("globex") == []


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_pending_approval_survives_a_restart(service, how):
    service.start()
    service.ask("globex", "Say hello.")
    globex = service.status("globex")
    _, before = service.ask_for_refund("acme")
    service.stop(how)

    service.start()
    after = service.approval("acme")
    assert after["arguments"] == before["arguments"] == {"order": "Refund order 7."}
    assert service.refunds("acme") == []
    events = service.listen("acme")
    assert service.decide("acme", after, True) == 204
    assert one_turn(events, "acme")[-1]["text"] == "[scripted] Refunded."
    assert service.refunds("acme") == ["Refund order 7."]
    assert len(globex["history"]) == 4
    assert service.status("globex") == globex


def test_a_graceful_stop_waits_for_no_listener_and_approves_nothing(service):
    service.start()
    service.listen("acme")
    service.ask_for_refund("acme")
    service.stop(signal.SIGTERM)
    assert "Application shutdown complete" in service.log.read_text()
    assert service.refunds("acme") == []


def test_a_spent_budget_stops_one_tenant_until_it_is_raised(service):
    service.start("--budget", "500")
    statuses = [service.ask("acme", "Hello.").status for _ in range(20)]
    assert (statuses[0], statuses[-1]) == (200, 402)
    spent = service.status("acme")["tokens"]
    service.stop()

    service.start("--budget", "500")
    assert service.ask("acme", "Refund order 7.").status == 402
    assert service.status("acme")["tokens"] == spent >= 500
    assert service.ask("globex", "Hello.").status == 200
    service.stop()

    service.start("--budget", "100000")
    assert service.ask("acme", "Hello.").status == 200
    assert "order 7" not in json.dumps(service.status("acme"))


def test_each_tenant_spends_its_own_key_and_never_the_operators(service):
    keys = []

    class RefusingVendor(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            keys.append(self.headers["x-api-key"])
            self.send_error(401)

    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingVendor) as vendor:
        threading.Thread(target=vendor.serve_forever, args=[0.02], daemon=True).start()
        variables = {
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{vendor.server_port}",
            "ANTHROPIC_API_KEY": "key-of-the-operator",
            "GLOBEX_API_KEY": "key-of-globex",
        }
        service.start(**variables)
        assert json.load(service.ask("acme", "Hello."))["scripted"]
        service.stop()

        service.start(**variables, ACME_API_KEY="key-of-acme")
        assert service.ask("acme", "Hello.").status == 502
        assert service.ask("globex", "Hello.").status == 502
        vendor.shutdown()

    assert keys == ["key-of-acme", "key-of-globex"]
    assert not any(b"key-of-" in file.read_bytes() for file in service.folder.iterdir())
