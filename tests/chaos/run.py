"""Seeded chaos: real workers and a real server on disk, against a ledger that records all.

python -m tests.chaos.run --runs 1000 --faults 100
"""

import argparse
import asyncio
import contextlib
import json
import random
import signal
import tempfile
from collections import Counter
from pathlib import Path

import psutil
from aiohttp import web
from temporalio.client import Client as TemporalClient
from temporalio.service import RPCError

from onceward import Client, RunCancelled
from onceward.runtime.devserver import DevServer
from onceward.testing import ScriptedModel, call
from tests.chaos import invariants
from tests.support import Ledger, Processes, reset

TOOLS = ["echo", "mail", "gated_mail", "ticket", "pay", "gated_pay"]
FAULTS = ["sigkill", "sigterm", "freeze", "reset", "cancel", "server restart"]
CONCURRENCY = 25
TOOL_TIMEOUT = 3
PATIENCE = 300


def follow_the_prompt(request):
    """The prompt lists the replies. After an unknown outcome the model tries once more."""
    replies = json.loads(request["messages"][0]["content"])
    made, unsure = Counter(), []
    for message in request["messages"]:
        if message["role"] == "assistant":
            asked = [c["function"] for c in message["tool_calls"]]
            made.update(c["arguments"] for c in asked)
            unsure = []
        elif message["role"] == "tool":
            last = asked.pop(0)
            if "Outcome unknown" in message["content"] and made[last["arguments"]] == 1:
                unsure.append(call(last["name"], **json.loads(last["arguments"])))
    for reply in [] if unsure else replies:
        calls = [call(name, **{"text" if name == "echo" else "item": item}) for name, item in reply]
        if json.dumps(calls[0].arguments) not in made:
            return calls
    return unsure or "Done."


class UnreliableLedger(Ledger):
    def __init__(self, chance, counts):
        super().__init__()
        self.chance, self.counts = chance, counts

    async def reply(self, request):
        luck = self.chance.random()
        if luck < 0.03:
            self.counts["lost replies"] += 1
            request.transport and request.transport.abort()
        elif luck < 0.05:
            self.counts["timeouts"] += 1
            await asyncio.sleep(TOOL_TIMEOUT + 1)
        await asyncio.sleep(luck / 5)  # Time for a kill to fall between effect and report.
        return web.json_response(True)


async def patiently(action):
    """Ride out a server restart."""
    for _ in range(PATIENCE):
        with contextlib.suppress(RPCError):
            return await action()
        await asyncio.sleep(1)
    return await action()


class Chaos:
    def __init__(self, seed, runs, faults, server, processes, client):
        self.seed, self.runs, self.faults = seed, runs, faults
        self.server, self.processes, self.client = server, processes, client
        self.chance, self.counts = random.Random(seed), Counter()
        self.open, self.started, self.approved = set(), 0, set()
        self.workers = []

    async def one_run(self, number):
        chance, run_id = random.Random(f"{self.seed}/{number}"), f"chaos-{number}"
        replies = [
            [[chance.choice(TOOLS), f"{run_id}/{step}.{n}"] for n in range(chance.randint(1, 2))]
            for step in range(chance.randint(1, 3))
        ]
        await patiently(lambda: self.start(run_id, json.dumps(replies)))
        self.open.add(run_id)
        await self.finish(run_id)
        self.open.discard(run_id)

    async def start(self, run_id, prompt):
        options = {"id": run_id, "task_queue": self.client.task_queue}
        given = {"prompt": prompt, "user": run_id} if run_id[-1] in "05" else prompt
        await self.client.temporal.start_workflow(
            "AgentWorkflow", given, id_conflict_policy=2, **options
        )

    async def finish(self, run_id):
        with contextlib.suppress(RunCancelled):
            await asyncio.wait_for(patiently(self.client.get(run_id).result), PATIENCE)

    async def drive(self):
        while self.started < self.runs or sum(self.counts[name] for name in FAULTS) < self.faults:
            self.started += 1
            await self.one_run(self.started)

    async def decide(self):
        """Refuses whatever may be a duplicate, as a careful person would, and some at random."""
        while True:
            for waiting in await patiently(self.client.approvals):
                item = waiting["arguments"]["item"]
                refused = "may duplicate" in waiting["reason"] or random.Random(item).random() < 0.2
                if not refused:
                    self.approved.add(item)
                run = self.client.temporal.get_workflow_handle(waiting["run"])
                for repeat in range(self.chance.choice([1, 1, 3])):
                    self.counts["repeated signals"] += bool(repeat)
                    with contextlib.suppress(RPCError):
                        await run.signal("reject" if refused else "approve", waiting["id"])
            await asyncio.sleep(0.3)

    async def inject(self):
        while True:
            for fault in self.chance.sample(FAULTS, len(FAULTS)):
                await asyncio.sleep(self.chance.uniform(0.3, 1.5))
                with contextlib.suppress(RPCError, IndexError):  # The run had just closed.
                    await self.strike(fault)
                    self.counts[fault] += 1

    async def strike(self, fault):
        slot = self.chance.randrange(2)
        worker = self.workers[slot]
        if fault in ("sigkill", "sigterm"):
            worker.send_signal(signal.SIGKILL if fault == "sigkill" else signal.SIGTERM)
            self.workers[slot] = await asyncio.to_thread(self.processes.worker)
        elif fault == "freeze":
            worker.send_signal(signal.SIGSTOP)
            try:
                await asyncio.sleep(self.chance.uniform(3, 8))
            finally:
                worker.send_signal(signal.SIGCONT)
        elif fault == "server restart":
            psutil.Process(self.server.process.pid).children()[0].kill()
            await self.server.stop()
            await self.server.start()
        elif fault == "cancel":
            victim = self.chance.choice(sorted(self.open))
            await self.client.temporal.get_workflow_handle(victim).cancel()
        else:
            await reset(
                self.client.temporal, self.chance.choice(sorted(self.open)), self.chance.choice
            )

    async def run(self):
        self.workers = [await asyncio.to_thread(self.processes.worker) for _ in range(2)]
        deciding, striking = asyncio.create_task(self.decide()), asyncio.create_task(self.inject())
        driving = asyncio.gather(*(self.drive() for _ in range(CONCURRENCY)))
        try:
            while not driving.done():
                await asyncio.wait([driving], timeout=0.1)
                for task in (deciding, striking):
                    assert not task.done(), task.exception()
            await driving
            striking.cancel()
            await asyncio.wait([striking])
            for number in range(1, self.started + 1):  # A late reset may have reopened one.
                await self.finish(f"chaos-{number}")
        finally:
            for task in (deciding, striking, driving):
                task.cancel()


async def chaos(seed, runs, faults, folder):
    """Returns what was done, and the invariants that broke."""
    async with contextlib.AsyncExitStack() as stack:
        server = await stack.enter_async_context(DevServer(database=folder / "temporal.sqlite"))
        processes = stack.enter_context(Processes(server.address, folder))
        client = Client(await TemporalClient.connect(server.address), processes.task_queue)
        test = Chaos(seed, runs, faults, server, processes, client)
        ledger = await stack.enter_async_context(UnreliableLedger(random.Random(seed), test.counts))
        model = await stack.enter_async_context(ScriptedModel(follow_the_prompt))
        processes.env |= {"OPENAI_BASE_URL": model.url, "LEDGER_URL": ledger.url}
        processes.env["TOOL_TIMEOUT"] = str(TOOL_TIMEOUT)
        await test.run()
        run_ids = [f"chaos-{number}" for number in range(1, test.started + 1)]
        counts, broken = await invariants.check(client, run_ids, ledger.deliveries, test.approved)
    return {"runs": test.started, **counts, **dict(sorted(test.counts.items()))}, broken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("seed", 1), ("runs", 1000), ("faults", 100)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts, broken = asyncio.run(chaos(args.seed, args.runs, args.faults, Path(folder)))
    for name, count in {**counts, "broken invariants": len(broken)}.items():
        print(f"{name:<32}{count:>6}")
    raise SystemExit("\n".join(broken) or 0)


if __name__ == "__main__":
    main()
