"""A real llama-server on loopback, from the folder that `.ci/llama` fills."""

import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

_STARTUP_SECONDS = 90


@pytest.fixture(scope="session")
def llama_server(tmp_path_factory):
    """The server's URL, without `/v1`."""
    if not os.environ.get("RETINUE_LLAMA_DIR"):
        pytest.skip("needs llama-server: run `.ci/llama DIR` and set RETINUE_LLAMA_DIR=DIR")
    folder = Path(os.environ["RETINUE_LLAMA_DIR"]).absolute()
    home = tmp_path_factory.mktemp("llama")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        folder / "env/bin/llama-server",
        *("--model", folder / "model.gguf", "--chat-template-file", folder / "template.jinja"),
        *f"--host 127.0.0.1 --port {port} --offline --no-webui --jinja".split(),
        *("--ctx-size", "4096", "--parallel", "1", "--threads", "1"),
        *("--embeddings", "--pooling", "mean"),
    ]
    log, url = home / "server.log", f"http://127.0.0.1:{port}"
    with log.open("wb") as output:
        # The server takes options from LLAMA_* variables too, so it gets none of ours.
        server = subprocess.Popen(command, stdout=output, stderr=output, env={"HOME": str(home)})
    try:
        _wait_until_ready(server, url, log)
        yield url
    finally:
        server.kill()
        server.wait()


def _wait_until_ready(server, url, log):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _STARTUP_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            direct.open(f"{url}/health", timeout=5).close()
        except OSError:  # not listening yet, or 503 while the model loads
            time.sleep(0.1)
        else:
            return
    pytest.fail(f"llama-server did not start:\n{log.read_text(errors='replace')[-3000:]}")
