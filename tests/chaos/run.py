"""Seeded chaos: real workers and a real server on disk, against a ledger that records all.

python -m tests.chaos.run --runs 1000 --faults 100
"""

import argparse
import asyncio
import contextlib
import logging
import random
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from temporalio.client import Client as TemporalClient

from onceward import Client, OncewardError
from onceward.client.inbox import RUNNING
from onceward.runtime.devserver import DevServer
from onceward.testing import ScriptedModel
from tests.chaos import invariants
from tests.chaos.approver import Approver
from tests.chaos.evidence import collect
from tests.chaos.ledger import TOOL_TIMEOUT, UnreliableLedger
from tests.chaos.model import CarelessModel
from tests.chaos.outages import Outages, patiently
from tests.chaos.pulse import Pulse, run_of
from tests.chaos.story import Story
from tests.support import Processes

CONCURRENCY = 40
# Outages can stall a long run again and again, so only silence counts against it.
PATIENCE = 120
# A sub-agent whose parent closed at the wrong moment finds out after a minute.
ORPHAN_PATIENCE = 90
SERVER_CONFIG = ["limit.historyCount.suggestContinueAsNew=50"]


class Chaos:
    def __init__(self, seed, server, processes, client):
        self.seed, self.client = seed, client
        self.counts, self.pulse, self.broken = Counter(), Pulse(), []
        self.outages = Outages(server, processes, self.chance("outages"), self.counts)
        self.ledger = UnreliableLedger(self.chance("ledger"), self.counts, self.pulse)
        self.model = CarelessModel(self.chance("model"), self.counts, self.pulse)
        self.approver = Approver(client, self.chance("approver"), self.counts, self.pulse)
        self.ended = []  # Stories, each with its evidence.

    def chance(self, name):
        return random.Random(f"{self.seed}/{name}")

    async def run(self, runs, faults):
        await self.outages.start_workers()
        async with asyncio.TaskGroup() as group:
            approving = group.create_task(self.approver.run())
            striking = group.create_task(self.outages.run(faults))

            async def drive():
                while self.counts["runs"] < runs:
                    await self.one_run()

            async def keep_busy():
                """An outage needs runs to strike, but a full load would only slow it down."""
                await drive()
                while not striking.done():
                    await self.one_run()

            drivers = [keep_busy if n < CONCURRENCY // 4 else drive for n in range(CONCURRENCY)]
            await asyncio.gather(*(driver() for driver in drivers))
            await self.await_subagents()
            approving.cancel()

    async def one_run(self):
        self.counts["runs"] += 1
        run_id = f"chaos-{self.counts['runs']}"
        story = Story(self.client, run_id, self.chance(run_id), self.counts, self.pulse)
        playing = asyncio.create_task(story.play())
        while not playing.done() and self.pulse.silence(run_id) < PATIENCE:
            await asyncio.wait([playing], timeout=5)
        if playing.cancel():
            self.broken.append(f"{run_id} did not end, after {story.log}")
        elif error := playing.exception():
            self.broken.append(f"{run_id} raised {error!r}, after {story.log}")
        else:
            try:
                self.ended.append((story, await patiently(lambda: collect(self.client, run_id))))
            except OncewardError as error:
                self.broken.append(f"{run_id} cannot be read: {error}, after {story.log}")

    async def await_subagents(self):
        deadline = time.monotonic() + ORPHAN_PATIENCE
        while left := [run.id async for run in self.client.temporal.list_workflows(RUNNING)]:
            if time.monotonic() > deadline:
                self.broken += [f"{run_id} was left running" for run_id in left]
                break
            await asyncio.sleep(0.5)

    def judge(self):
        """Only now, because a frozen worker can deliver long after its run has closed."""
        by_order, by_run = defaultdict(list), defaultdict(list)
        for refund in invariants.refunds_in(self.ledger.deliveries):
            by_order[refund["order"]].append(refund)
            by_run[run_of(refund["order"])].append(refund)
        for order, refunds in by_order.items():
            decisions = list(self.approver.decisions[order].values())
            for check in invariants.OF_AN_ORDER:
                self.broken += [f"{order} {fault}" for fault in check(refunds, decisions)]
        for order in self.model.gated_jobs:
            if not any(decision.approved for decision in self.approver.decisions[order].values()):
                self.broken.append(f"{order} was delegated unapproved")
        for story, evidence in self.ended:
            for check in invariants.OF_A_RUN:
                faults = check(story, evidence, by_run[story.id])
                self.broken += [f"{story.id} {fault}, after {story.log}" for fault in faults]

    async def tally(self):
        counts, refunds = self.counts, invariants.refunds_in(self.ledger.deliveries)
        counts["refunds"] = len(refunds)
        counts.update(f"refunds: {refund['tool'].removeprefix('gated_')}" for refund in refunds)
        counts["refunds: by a sub-agent"] = sum("/sub/" in r["order"] for r in refunds)
        counts["refunds: by a nested one"] = sum("/sub/sub/" in r["order"] for r in refunds)
        counts["refunds: not an order's first"] = len(refunds) - len({r["order"] for r in refunds})
        counts["redeliveries under one key"] = len(self.ledger.deliveries) - len(refunds)
        for _, evidence in self.ended:
            counts["recorded results"] += sum("recorded" in call for call in evidence.writes)
            counts["abandoned writes"] += sum("abandoned" in call for call in evidence.writes)
            counts["reported unknown"] += len(evidence.status["unknown_effects"])
            counts["reopenings"] += evidence.reopenings
        continued = await self.client.temporal.count_workflows("ExecutionStatus = 'ContinuedAsNew'")
        counts["continued executions"] = continued.count


async def chaos(seed, runs, faults, folder):
    """Returns what was done, and the invariants that broke."""
    async with contextlib.AsyncExitStack() as stack:
        server = DevServer(database=folder / "temporal.sqlite", config=SERVER_CONFIG)
        await stack.enter_async_context(server)
        processes = stack.enter_context(Processes(server.address, folder))
        client = Client(await TemporalClient.connect(server.address), processes.task_queue)
        test = Chaos(seed, server, processes, client)
        ledger = await stack.enter_async_context(test.ledger)
        model = await stack.enter_async_context(ScriptedModel(test.model))
        model.keep_requests = False
        processes.env |= {"OPENAI_BASE_URL": model.url, "LEDGER_URL": ledger.url}
        processes.env["TOOL_TIMEOUT"] = str(TOOL_TIMEOUT)
        await test.run(runs, faults)
        test.judge()
        await test.tally()
    return test.counts, test.broken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("seed", 1), ("runs", 1000), ("faults", 100)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--keep", type=Path, help="a new folder for the database and the logs")
    args = parser.parse_args()
    logging.getLogger("onceward").setLevel(logging.ERROR)  # Each repeated start warns.
    with tempfile.TemporaryDirectory() as scratch:
        if args.keep:
            args.keep.mkdir(parents=True)
        folder = (args.keep or Path(scratch)).resolve()
        counts, broken = asyncio.run(chaos(args.seed, args.runs, args.faults, folder))
    for name, count in [*sorted(counts.items()), ("broken invariants", len(broken))]:
        print(f"{name:<44}{count:>6}")
    raise SystemExit("\n".join(broken) or 0)


if __name__ == "__main__":
    main()
