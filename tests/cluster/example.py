"""Agents on two workers of a local Ray. One worker is killed, and its agent carries on."""

import asyncio
import os
import signal
from tempfile import TemporaryDirectory

from retinue_hosts.cluster import Cluster, ClusterError, Setup


def look_up(order: str) -> str:
    """The status of an order."""
    return f"Order {order} has shipped."


def setup() -> Setup:
    return Setup(tools=[look_up])


async def main(folder: str) -> None:
    async with Cluster(store=f"{folder}/agents.db", setup=setup, workers=2) as cluster:
        agent = await cluster.spawn("mock", runtime_id="ada", tools=["look_up"])
        print((await agent.ask("Hello from ada")).text, flush=True)

        os.kill((await cluster.workers())[agent.worker].pid, signal.SIGKILL)
        try:
            reply = await agent.ask("Are you still there?")
        except ClusterError:
            reply = await agent.proceed()
        print(reply.text)
        print(f"After the crash: {len(await agent.history())} messages")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        asyncio.run(main(folder))
