"""Onceward, through its own worker command and its wire contract."""

import os
import sys
from pathlib import Path

import common
from temporalio.client import Client

from onceward import Agent, Limits, tool


async def find_charge(run: str, step: int, slot: int, size: int) -> str | None:
    return "charged" if await common.ask_ledger("/landed", run, step, slot) == 200 else None


agent = Agent(
    "bench",
    model=common.MODEL,
    limits=Limits(max_steps=common.MAX_TURNS),
    tools=[
        tool(effect="read", local=os.environ.get("BENCH_LOCAL_READS") == "1")(common.lookup),
        tool(effect="once", approval=False, reconcile=find_charge, timeout=5)(common.charge),
    ],
)


async def worker() -> None:
    command = str(Path(sys.executable).with_name("onceward"))
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    os.execve(command, [command, "worker", "--app", "onceward_agent:agent"], environment)


async def connect() -> common.Submit:
    client = await Client.connect(common.temporal_address())

    async def submit(run_id: str, prompt: str) -> str:
        result = await client.execute_workflow(
            "AgentWorkflow", prompt, id=run_id, task_queue="onceward"
        )
        return str(result["answer"])

    return submit


if __name__ == "__main__":
    common.main(worker, connect)
