"""A contestant's process: takes one job per line on stdin and answers each on stdout."""

import asyncio
import importlib
import json
import os
import ssl
import sys
from typing import Any

from benchmarks.contestants import Setup
from benchmarks.rows import Row
from benchmarks.script import Script, tool_runs
from benchmarks.workloads import WORKLOADS, Result, Trial


async def run(job: dict[str, Any]) -> Result:
    row = Row(**job["row"])._replace(script=Script(*job["row"]["script"]))
    context = ssl.create_default_context(cadata=job["authority"]) if row.tls else None
    workload = WORKLOADS.get(row.kind)
    if workload is None:
        from benchmarks.internals import INTERNALS

        workload = INTERNALS[row.kind]
    module = importlib.import_module(f"benchmarks.contestants.{job['module']}")
    tool_runs.clear()
    async with module.enter(Setup(context, job["aiohttp"], job["provider"])) as contestant:
        trial = Trial(contestant, row, job["https" if row.tls else "http"], job["loop"])
        result = await workload(trial)
    return {**result, "deltas": trial.deltas, "calls": tool_runs.total()}


def run_on_own_loop(job: dict[str, Any]) -> Result:
    if job["loop"] == "asyncio":
        return asyncio.run(run(job))
    loop = importlib.import_module(job["loop"])
    result: Result = loop.run(run, job) if job["loop"] == "trio" else loop.run(run(job))
    return result


def main() -> None:
    # Whatever a library prints must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        print(json.dumps(run_on_own_loop(json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
