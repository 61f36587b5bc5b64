"""A tree of agents with side effects, and a program that has it killed.

Run as a program, this warms up and prints how many events a whole run has. For each order on its
input it then forks a process that works until its kill point, and prints how that process ended.
"""

import json
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from itertools import count
from pathlib import Path

import anyio

from retinue import Approve, Subagent, tool
from retinue.testing import Call, Script

JOBS = ("1", "2", "3")


def next_answer(role, job, step):
    """The model: its calls as (name, arguments), or its text."""

    def task(subagent, part, **more):
        return "task", {"subagent": subagent, "prompt": f"job {job}.{part}", **more}

    pay, check = ("pay", {"bill": job}), ("check", {"bill": job})
    plan = {
        "lead": [
            [pay, task("worker", "near"), task("worker", "far", background=True)],
            [("sign", {"bill": f"{job}.signed"}), check],
        ],
        "worker": [[pay, task("helper", "help")]],
        "helper": [[pay, check]],
        "clerk": [[pay]],
    }[role]
    return plan[step] if step < len(plan) else f"done {job}"


def answer_to(role, turns):
    """`turns` has each message's texts, and whether it made calls."""
    job, step = None, 0
    for texts, made_calls in turns:
        step += made_calls
        for text in texts:
            if text.startswith("job "):
                job, step = text.split()[1], 0
    return next_answer(role, job, step)


def all_bills():
    parts = ("", ".signed", ".near", ".near.help", ".far", ".far.help", ".clerk")
    return {job + part for job in JOBS for part in parts}


def note(file, line):
    with file.open("a") as output:  # one write, which outlives the process
        output.write(f"{line}\n")


def lines_of(file):
    return file.read_text().splitlines() if file.exists() else []


def equipment(folder):
    def pay(bill: str) -> str:
        note(folder / "effects", bill)
        time.sleep(0.002)
        return f"paid {bill}"

    async def check(bill: str) -> str:
        await anyio.sleep(0.001)
        return "checked"

    async def approver(request):
        await anyio.sleep(0.001)
        return Approve()

    tools = [pay, tool(check, idempotent=True), tool(pay, name="sign", approval=True)]
    helper = Subagent("helper", "Helps.", instructions="helper", tools=tools[:2])
    worker = Subagent("worker", "Works.", instructions="worker", tools=[pay], subagents=[helper])
    return dict(tools=tools, subagents=[worker], approver=approver)


def spawn_crew(team, folder):
    given = equipment(folder)
    lead = team.spawn("mock", runtime_id="lead", instructions="lead", **given)
    lead.spawn(runtime_id="clerk", instructions="clerk", tools=given["tools"][:1])


async def do_jobs(team, folder):
    """Ask for each job that has not been asked for, and note each answer."""

    async def work(agent, suffix):
        for prompt in (f"job {job}{suffix}" for job in JOBS):
            if prompt not in [message.text for message in agent.history]:
                note(folder / "answers", (await agent.ask(prompt)).text)

    async with anyio.create_task_group() as group:
        group.start_soon(work, team.agents["lead"], "")
        group.start_soon(work, team.agents["clerk"], ".clerk")


async def wait_for_tasks(team):
    while len(team.agents) > 2:
        await anyio.sleep(0.002)


def model(seen):
    answer = answer_to(seen.system, [([m.text], bool(m.calls)) for m in seen.messages])
    return answer if isinstance(answer, str) else [Call(*call) for call in answer]


async def run(store, folder, on_event):
    on_event(None)  # so that a process can also die while it makes the store
    async with Script(then=model).team(store=store) as team:
        team.subscribe(on_event)
        spawn_crew(team, folder)
        await do_jobs(team, folder)
        await wait_for_tasks(team)


def work_until_killed(store, folder, event, delay, backend):
    """Dies at that event or, to fall inside commits and tools too, `delay` seconds after it."""
    numbers = count()

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def on_event(_):
        if next(numbers) == event:
            threading.Timer(delay, die).start() if delay else die()

    anyio.run(run, store, Path(folder), on_event, backend=backend)
    die()


def main():
    for backend in ("asyncio", "trio"):
        with tempfile.TemporaryDirectory() as folder:
            events = []
            anyio.run(run, Path(folder, "warm.db"), Path(folder), events.append, backend=backend)
    print(len(events), flush=True)
    for line in sys.stdin:
        order = json.loads(line)
        if "://" in order["store"]:
            import psycopg  # noqa: F401  (once, and not in every fork)
        if not (pid := os.fork()):
            try:
                work_until_killed(**order)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
