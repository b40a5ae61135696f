"""The floor: a bare loop on Temporal with no guards at all, to show what the engine itself costs.

Each model activity is handed only the new messages.
BENCH_LOCAL_READS=1 runs `lookup` as a local activity.
"""

import asyncio
import json
import os
from datetime import timedelta
from typing import Any

from temporalio import activity, workflow

with workflow.unsafe.imports_passed_through():
    import common
    import openai
    import uvloop
    from temporalio.client import Client
    from temporalio.worker import Worker

Message = dict[str, Any]
LOCAL_READS = common.once(lambda: os.environ.get("BENCH_LOCAL_READS") == "1")
TIMEOUT = timedelta(seconds=30)


class Activities:
    def __init__(self) -> None:
        self.model = openai.AsyncOpenAI(max_retries=0, http_client=openai.DefaultAioHttpClient())
        self.transcripts: dict[str | None, list[Message]] = {}

    @activity.defn
    async def ask(self, known: int, new: list[Message]) -> Message:
        messages = self.transcripts.setdefault(activity.info().workflow_id, [])
        messages[known:] = new
        body = {"model": common.MODEL, "messages": messages}
        reply = await self.model.post("/chat/completions", body=body, cast_to=bytes)
        messages.append(json.loads(reply)["choices"][0]["message"])
        return messages[-1]

    @activity.defn
    async def use(self, name: str, arguments: str) -> str:
        return await getattr(common, name)(**json.loads(arguments))


@workflow.defn
class Loop:
    @workflow.run
    async def run(self, prompt: str) -> str:
        known, new = 0, [{"role": "user", "content": prompt}]
        while True:
            reply = await workflow.execute_activity(
                "ask", args=[known, new], start_to_close_timeout=TIMEOUT
            )
            if not reply.get("tool_calls"):
                return reply["content"]
            known += len(new) + 1
            new = await asyncio.gather(*map(self.call, reply["tool_calls"]))

    async def call(self, call: Message) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        local = LOCAL_READS and name == "lookup"
        execute = workflow.execute_local_activity if local else workflow.execute_activity
        result = await execute("use", args=[name, arguments], start_to_close_timeout=TIMEOUT)
        return {"role": "tool", "tool_call_id": call["id"], "content": result}


async def worker() -> None:
    activities = Activities()
    runner = Worker(
        await Client.connect(common.temporal_address()),
        task_queue=common.TASK_QUEUE,
        workflows=[Loop],
        activities=[activities.ask, activities.use],
        max_eager_activity_reservations_per_workflow_task=16,
    )
    common.ready()
    await runner.run()


async def connect() -> common.Submit:
    client = await Client.connect(common.temporal_address())
    return lambda run_id, prompt: client.execute_workflow(
        Loop.run, prompt, id=run_id, task_queue=common.TASK_QUEUE
    )


if __name__ == "__main__":
    uvloop.install()
    common.main(worker, connect)
