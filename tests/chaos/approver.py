"""A careful person: refuses most of what may be a duplicate, and some of the rest."""

import asyncio
import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass

from temporalio.service import RPCError

from onceward import OncewardError
from tests.chaos.model import order_of
from tests.chaos.outages import patiently


@dataclass
class Decision:
    wording: str | None
    reason: str  # What the person was shown.
    approved: bool
    time: float
    is_confirmed: bool = False  # A rejection binds a run only once the run has taken it.

    @property
    def was_warned(self):
        return "may duplicate" in self.reason


class Approver:
    def __init__(self, client, chance, counts, pulse):
        self.client, self.chance, self.counts, self.pulse = client, chance, counts, pulse
        self.decisions = defaultdict(dict)  # By order, then by approval id.
        self.busy = set()

    async def run(self):
        async with asyncio.TaskGroup() as group:
            while True:
                for waiting in await patiently(self.client.approvals):
                    if waiting["id"] not in self.busy:
                        self.busy.add(waiting["id"])
                        group.create_task(self.answer(waiting))
                await asyncio.sleep(0.3)

    def decide(self, waiting):
        """The same again for an id that a reset has made wait again."""
        arguments = waiting["arguments"]
        known = self.decisions[order_of(arguments)]
        if waiting["id"] not in known:
            decision = Decision(arguments.get("reason"), waiting["reason"], False, time.time())
            decision.approved = self.chance.random() < (0.15 if decision.was_warned else 0.8)
            kind = "approvals" if decision.approved else "rejections"
            self.counts[f"warned {kind}" if decision.was_warned else f"plain {kind}"] += 1
            known[waiting["id"]] = decision
        return known[waiting["id"]]

    async def answer(self, waiting):
        self.pulse.beat(order_of(waiting["arguments"]), "approval")
        decision, run = (
            self.decide(waiting),
            self.client.temporal.get_workflow_handle(waiting["run"]),
        )
        with contextlib.suppress(RPCError, OncewardError):  # The call no longer waits.
            if decision.approved:
                await run.signal("approve", waiting["id"])
            else:
                await self.client.reject(waiting["id"])
                decision.is_confirmed = True
            for _ in range(self.chance.choice([0, 0, 0, 2])):
                await run.signal("approve" if decision.approved else "reject", waiting["id"])
                self.counts["repeated signals"] += 1
        await asyncio.sleep(1)  # Listings trail the runs.
        self.busy.remove(waiting["id"])
