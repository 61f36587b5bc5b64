"""Runs one row against one contestant, inside that contestant's process."""

import asyncio
import gc
import resource
import sys
import time
import tracemalloc
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.contestants import Contestant
from benchmarks.rows import Row
from benchmarks.script import TOOLS, Script, make_history, tool_runs

Result = dict[str, float]


@dataclass
class Trial:
    contestant: Contestant
    row: Row
    origin: str
    loop: str
    deltas: int = 0

    def spawn(self, number: int, script: Script | None = None) -> Any:
        url = f"{self.origin}/{(script or self.row.script).segment}"
        tools = TOOLS if self.row.tools else ()
        return self.contestant.spawn(url, key(number), tools, make_history(self.row.history))

    async def turn(self, agent: Any) -> None:
        deltas = await self.contestant.turn(agent)
        self.deltas += deltas

    async def warm_up(self) -> None:
        """Pay for lazy imports, schemas and the first connection, on a script of its own."""
        script = Script(deltas=21, rounds=len(TOOLS) if self.row.tools else 0)
        for _ in range(2):
            await self.contestant.turn(self.spawn(0, script))
        tool_runs.clear()

    async def all_at_once(self, agents: Sequence[Any]) -> None:
        if self.loop != "trio":
            await asyncio.gather(*map(self.turn, agents))
            return
        import trio

        async with trio.open_nursery() as nursery:
            for agent in agents:
                nursery.start_soon(self.turn, agent)


def key(number: int) -> str:
    return f"benchmark-key-{number:026}"


def peak_memory() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux `ru_maxrss` starts from the parent process's peak.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM:"))


async def turns(trial: Trial) -> Result:
    """The CPU of turns taken one after another. Making the agents is not timed."""
    await trial.warm_up()
    agents = [trial.spawn(number) for number in range(trial.row.agents)]
    gc.collect()
    began = time.process_time()
    for agent in agents:
        for _ in range(trial.row.turns):
            await trial.turn(agent)
    return {"value": time.process_time() - began}


async def crowd(trial: Trial) -> Result:
    """The CPU of making the agents, connecting and taking a turn each, all at once."""
    await trial.warm_up()
    gc.collect()
    began = time.process_time()
    await trial.all_at_once([trial.spawn(number) for number in range(trial.row.agents)])
    return {"value": time.process_time() - began, "peak": peak_memory()}


async def idle(trial: Trial) -> Result:
    """The bytes held by agents that have yet to take a turn."""
    await trial.warm_up()
    gc.collect()
    tracemalloc.start()
    agents = [trial.spawn(number) for number in range(trial.row.agents)]
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del agents
    return {"value": held}


async def start(trial: Trial) -> Result:
    """All the CPU that this process has used by the end of its first reply."""
    await trial.turn(trial.spawn(0))
    return {"value": time.process_time()}


WORKLOADS: dict[str, Callable[[Trial], Awaitable[Result]]] = {
    workload.__name__: workload for workload in (turns, crowd, idle, start)
}
