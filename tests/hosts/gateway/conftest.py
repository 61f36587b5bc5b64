import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import openai
import pytest
import uvicorn
from starlette.routing import Router

from retinue import Retinue, Retry
from retinue_hosts.gateway import Gateway

RETINUE = Path(sys.executable).with_name("retinue")


def _until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@pytest.fixture
def until():
    return _until


@pytest.fixture(autouse=True)
def operator(server, monkeypatch):
    """The operator's environment: a key for each vendor, and every vendor at `server`."""
    for name, variable in (
        ("openai", "OPENAI_API_BASE"),
        ("gemini", "GEMINI_API_BASE"),
        ("anthropic", "ANTHROPIC_API_BASE"),
    ):
        monkeypatch.setenv(variable, server.url(name))
        monkeypatch.setenv(f"{name.upper()}_API_KEY", f"operator-{name}-key")
    monkeypatch.delenv("RETINUE_ACCESS_TOKEN", raising=False)


class Site:
    """One running server for many tests, which each put their own gateway in it."""

    team = gateway = url = None

    @asynccontextmanager
    async def _lifespan(self, app):
        async with Retinue(retry=Retry(attempts=1)) as self.team:
            yield

    async def __call__(self, scope, receive, send):
        app = self.gateway if scope["type"] == "http" else Router(lifespan=self._lifespan)
        await app(scope, receive, send)


@pytest.fixture(scope="package")
def site():
    site = Site()
    running = uvicorn.Server(uvicorn.Config(site, log_config=None, access_log=False, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        site.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
        thread.start()
        _until(lambda: running.started)
        with httpx2.Client(base_url=site.url, timeout=30) as site.http:
            yield site
        running.should_exit = True
        thread.join()


@pytest.fixture
def serve(site):
    """`serve(**options)` starts a gateway and returns an HTTP client for it."""

    def serve(**options):
        site.gateway = Gateway(site.team, **options)
        return site.http

    yield serve
    _until(lambda: not site.team.agents)


@pytest.fixture
def client(serve, site):
    """The official client, on a gateway to all four formats."""
    http = serve(providers=["openai", "openai-chat", "gemini", "anthropic"])
    url = f"{site.url}/v1"
    return openai.OpenAI(base_url=url, api_key="caller-key", max_retries=0, http_client=http)


@pytest.fixture
def launch(tmp_path):
    """`launch(*flags)` runs the command. The process gets `url` and `log`, its standard error."""
    processes = []

    def launch(*flags, **variables):
        log = tmp_path / f"{len(processes)}.log"
        with log.open("w") as errors:
            process = subprocess.Popen(
                [RETINUE, "serve", "--port", "0", *flags],
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=os.environ | variables,
            )
        processes.append(process)
        process.log, line = log, process.stdout.readline()
        assert line.startswith("Serving on "), log.read_text()
        process.url = line.split()[-1]
        return process

    yield launch
    for process in processes:
        process.kill()
        process.wait()
        process.stdout.close()
