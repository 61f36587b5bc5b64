"""Workloads that only retinue runs: scale, the cost of its own operations, and leaks."""

import gc
import sys
import time
from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import cast

import anyio
import psutil

from benchmarks.contestants.retinue import Team
from benchmarks.workloads import Result, Trial
from retinue.events import StateChanged

TICK = 0.01
OPERATIONS = 2000
SUBSCRIBERS = 10
CHURN = 100_000


def memory(moment: str) -> Result:
    """Resident memory, and live blocks, which fall even where the allocator keeps its pages."""
    gc.collect()
    resident = psutil.Process().memory_info().rss
    return {f"resident_{moment}": resident, f"blocks_{moment}": sys.getallocatedblocks()}


async def watch_lag(lags: list[float]) -> None:
    while True:
        due = time.perf_counter() + TICK
        await anyio.sleep(TICK)
        lags.append(max(0, time.perf_counter() - due))


async def scale(trial: Trial) -> Result:
    await trial.warm_up()
    await anyio.sleep(0)  # anyio imports its backend on first use.
    result = memory("before")
    lags: list[float] = []
    began = time.process_time()
    agents = [trial.spawn(number) for number in range(trial.row.agents)]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch_lag, lags)
        await trial.all_at_once(agents)
        tasks.cancel_scope.cancel()
    result["value"] = time.process_time() - began
    result |= {"lag_median": median(lags), "lag_worst": max(lags)} | memory("open")
    while agents:
        await agents.pop().close()
    # The loop lets go of finished tasks and closed sockets on its next passes.
    await anyio.sleep(0.5)
    return result | memory("closed")


def time_each(operation: Callable[[int], object]) -> float:
    began = time.process_time()
    for number in range(OPERATIONS):
        operation(number)
    return (time.process_time() - began) / OPERATIONS


async def operations(trial: Trial) -> Result:
    await trial.warm_up()
    team = cast(Team, trial.contestant).team
    agent = trial.spawn(0)
    version = agent.state.version
    targets = ("anthropic:claude-sonnet-4-5", "gemini:gemini-2.5-flash")

    def update(number: int) -> None:
        agent.update(params={"max_tokens": number + 1})

    result = {"update": time_each(update)}
    result["switch"] = time_each(lambda n: agent.update(targets[n % 2], api_key=f"key-{n}"))
    heard: Counter[int] = Counter()

    def subscriber(number: int) -> Callable[[object], None]:
        def hear(event: object) -> None:
            heard[number] += 1

        return hear

    for number in range(SUBSCRIBERS):
        team.subscribe(subscriber(number), StateChanged)
    # The public way to cause one event is an update, so its cost is included.
    result["event"] = time_each(update)
    if agent.state.version != version + 3 * OPERATIONS or heard.total() != SUBSCRIBERS * OPERATIONS:
        raise RuntimeError(f"Updates or events were lost: {agent.state.version=}, {heard=}")
    return result


async def churn(trial: Trial) -> Result:
    await trial.warm_up()
    team = cast(Team, trial.contestant).team
    resident = len(team.agents)
    result = memory("before")
    began = time.process_time()
    agents = [trial.spawn(number) for number in range(CHURN)]
    result["spawn"] = (time.process_time() - began) / CHURN
    result |= memory("open")
    began = time.process_time()
    while agents:
        await agents.pop().close()
    result["close"] = (time.process_time() - began) / CHURN
    if len(team.agents) != resident:
        raise RuntimeError(f"{len(team.agents) - resident} closed agents are still in the team")
    return result | memory("closed")


INTERNALS = {workload.__name__: workload for workload in (scale, operations, churn)}
