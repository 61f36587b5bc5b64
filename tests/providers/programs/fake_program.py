"""Stands in for a program: `fake_program.py FOLDER ARGUMENTS...`.

Its nth start writes how it was called to FOLDER/run-n.json, and then executes FOLDER/plan-n.py with
the names below, which speak Claude Code's format. With no plan, it answers "Fine."
"""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

folder, arguments = Path(sys.argv[1]), sys.argv[2:]


def option(name):
    values = (word.partition("=")[2] for word in arguments if word.startswith(f"{name}="))
    return next(values, None)


def claim_number():
    for number in itertools.count():
        try:
            (folder / f"claim-{number}").touch(exist_ok=False)
        except FileExistsError:
            continue
        return number


def emit(**line):
    print(json.dumps(line), flush=True)


def delta(text):
    piece = {"type": "text_delta", "text": text}
    emit(type="stream_event", event={"type": "content_block_delta", "delta": piece})


def say(text):
    emit(type="assistant", message={"content": [{"type": "text", "text": text}]})


def use(tool, id="t1", **input):
    block = {"type": "tool_use", "id": id, "name": tool, "input": input}
    emit(type="assistant", message={"content": [block]})


def used(text, id="t1"):
    block = {"type": "tool_result", "tool_use_id": id, "content": text}
    emit(type="user", message={"content": [block]})


def finish(text="Fine.", **more):
    say(text)
    emit(type="system", subtype="init", session_id=session)
    emit(type="result", is_error=False, usage={"input_tokens": 10, "output_tokens": 5}, **more)


def fail(message, status=None, **more):
    emit(type="result", is_error=True, result=message, api_error_status=status, **more)
    sys.exit(1)


def hang():
    time.sleep(100)


def start_child(**options):
    child = subprocess.Popen(["sleep", "100"], **options)
    (folder / f"pid-{child.pid}").touch()


class Mcp:
    def __init__(self):
        server = json.loads(option("--mcp-config"))["mcpServers"]["retinue"]
        self.socket = server["args"][-1]
        command = [server["command"], *server["args"]]
        self.relay = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1)
        (folder / f"pid-{self.relay.pid}").touch()

    def send(self, method, id=None, **params):
        message = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
        print(json.dumps(message), file=self.relay.stdin)

    def receive(self):
        return json.loads(self.relay.stdout.readline())

    def start_call(self, tool, id, **arguments):
        use(f"mcp__retinue__{tool}", id, **arguments)
        self.send("tools/call", id, name=tool, arguments=arguments)

    def text(self):
        return self.receive()["result"]["content"][0]["text"]

    def call(self, tool, **arguments):
        self.start_call(tool, "call", **arguments)
        return self.text()


number = claim_number()
session = option("--resume") or f"session-{number}"
(folder / f"pid-{os.getpid()}").touch()
plan = folder / f"plan-{number}.py"
steps = plan.read_text() if plan.exists() else "finish()"
instructions = option("--system-prompt-file") or option("--append-system-prompt-file")
run = {
    "arguments": arguments,
    "environment": dict(os.environ),
    "cwd": os.getcwd(),
    "prompt": None if "# deaf" in steps else sys.stdin.read(),
    "system": instructions and Path(instructions).read_text(),
    "resumed": option("--resume"),
}
(folder / f"run-{number}.json").write_text(json.dumps(run))
exec(steps)
