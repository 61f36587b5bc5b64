"""The real `retinue` program, in a home and a working folder of its own."""

import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

from retinue_hosts.cli import main

RETINUE = str(Path(sys.executable).with_name("retinue"))
ESCAPE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
PYTHON_REMEDY = re.compile(r"\w\(\w*[)=]|\w=[.,) ]|params\[|\b(another|new) team")
TAKE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(1, termios.TIOCSCTTY, 0);"
    "os.execv(sys.argv[1], sys.argv[1:])"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "my project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    for name in [name for name in os.environ if name.startswith("RETINUE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return folder


@pytest.fixture
def own_config(tmp_path):
    (tmp_path / "config/retinue").mkdir(parents=True)
    return tmp_path / "config/retinue/retinue.toml"


@pytest.fixture
def vendors(server, monkeypatch):
    """`server`, standing in for the three vendors, each with a key in the environment."""
    for wire, url in (
        ("anthropic", "ANTHROPIC_BASE_URL"),
        ("gemini", "GEMINI_API_BASE"),
        ("openai", "OPENAI_BASE_URL"),
    ):
        monkeypatch.setenv(url, server.url(wire))
        monkeypatch.setenv(f"{wire.upper()}_API_KEY", f"{wire}-key")
    return server


@pytest.fixture
def retinue(capsys, monkeypatch, tmp_path):
    """Runs `main` in this process, which spares each test the imports."""

    def retinue(*arguments, stdin=b""):
        piped = tmp_path / "stdin"
        piped.write_bytes(stdin.encode() if isinstance(stdin, str) else stdin)
        with piped.open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            code = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert "Traceback" not in err and "Unexpected" not in err, err
        assert not PYTHON_REMEDY.search(err), err
        return subprocess.CompletedProcess(arguments, code, out, err)

    return retinue


@pytest.fixture
def start():
    started = []

    def start(*arguments, through=(), **options):
        pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        started.append(subprocess.Popen([*through, RETINUE, *arguments], **pipes | options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


class Terminal:
    def __init__(self, start, arguments, **options):
        self.master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 30, 120, 0, 0))
        self.process = start(
            *arguments,
            through=[sys.executable, "-c", TAKE_TERMINAL],
            start_new_session=True,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
            **dict(stdin=slave, stdout=slave, stderr=slave) | options,
        )
        os.close(slave)
        self.raw = b""
        self._seen = 0

    def expect(self, text):
        """Read until `text` is written, after whatever was last expected."""
        deadline = time.monotonic() + 40
        while (at := self.raw.find(text.encode(), self._seen)) < 0:
            assert self._read(deadline), f"{text!r} never came:\n{self.text[-2000:]}"
        self._seen = at + len(text.encode())

    def _read(self, deadline):
        if not select.select([self.master], [], [], max(deadline - time.monotonic(), 0))[0]:
            return False
        try:
            chunk = os.read(self.master, 65536)
        except OSError:
            return False
        self.raw += chunk
        return bool(chunk)

    @property
    def text(self):
        return ESCAPE.sub("", self.raw.decode(errors="replace"))

    def press(self, keys):
        os.write(self.master, keys.encode())

    def type(self, keys):
        self.expect("\x1b[?2004h")  # each prompt starts by asking for bracketed paste
        self.press(keys)

    def enter(self, line):
        self.type(f"{line}\r")
        self.expect("\x1b[?2004l")

    def finish(self):
        deadline = time.monotonic() + 40
        while self._read(deadline):
            pass
        assert "Traceback" not in self.text
        return self.process.wait(10)


@pytest.fixture
def terminal(start):
    opened = []

    def terminal(*arguments, **options):
        opened.append(Terminal(start, arguments, **options))
        return opened[-1]

    yield terminal
    for each in opened:
        os.close(each.master)
