"""What the tests' workers import. The model obeys its prompt; files show what the tools did."""

import os
import signal
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio

from retinue import Retry, Subagent, ToolContext
from retinue.testing import Call, Script
from retinue_hosts.cluster import Setup


@dataclass
class Verdict:
    score: int


class OwnError(Exception):
    pass


def note(folder, line):
    with (Path(folder) / "notes").open("a") as notes:
        notes.write(f"{line}\n")


def notes(folder):
    path = Path(folder) / "notes"
    return path.read_text().splitlines() if path.exists() else []


async def gate(folder, name):
    while not (Path(folder) / name).exists():
        await anyio.sleep(0.05)


async def record(label: str, context: ToolContext) -> str:
    note(context.deps, label)
    return f"recorded {label}"


async def hold(label: str, context: ToolContext) -> str:
    note(context.deps, label)
    try:
        await gate(context.deps, "open")
    except anyio.get_cancelled_exc_class():
        note(context.deps, f"cancelled {label}")
        raise
    return f"held {label}"


async def model(folder, seen):
    prompt = next(m.text for m in reversed(seen.messages) if m.role == "user" and m.note is None)
    verb, _, rest = prompt.partition(" ")
    fresh = seen.messages[-1].role == "user" and seen.messages[-1].note is None
    if verb in ("record", "hold") and fresh:
        return Call(verb, {"label": rest})
    if verb == "ponder":
        if fresh:
            return Call("record", {"label": rest})
        await gate(folder, "open")
    if verb in ("delegate", "background") and fresh:
        return Call("task", dict(subagent="aide", prompt=rest, background=verb == "background"))
    if verb == "tools":
        return ",".join(seen.tools) or "none"
    if seen.output_schema:
        return '{"score": 7}'
    return f"done {prompt}"


def die_on(folder, event):
    """Kills this worker at an exact point: the first event of the kind that a file names."""
    if (trigger := Path(folder) / f"die-on-{type(event).__name__}").exists():
        trigger.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def setup(folder, traps=False):
    if (Path(folder) / "broken").exists():
        raise OwnError("the vault is shut")
    script = Script(then=lambda seen: model(folder, seen))
    return Setup(
        keys=[lambda provider, state: "key-from-setup" if provider == "groq" else None],
        tools=[record, hold],
        subagents=[Subagent("aide", "Helps.", tools=[record, hold])],
        deps=str(folder),
        subscribers=[lambda event: die_on(folder, event)] if traps else [],
        team={"providers": {"mock": script}, "retry": Retry(attempts=1)},
    )


@asynccontextmanager
async def owning_setup(folder):
    note(folder, "opened")
    yield setup(folder)
    note(folder, "closed")


async def kill(cluster, index):
    os.kill((await cluster.workers())[index].pid, signal.SIGKILL)


async def loaded(cluster):
    return sum(worker.agents for worker in await cluster.workers())


async def unloaded(cluster):
    with anyio.fail_after(30):
        while await loaded(cluster):
            await anyio.sleep(0.05)
