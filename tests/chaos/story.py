"""What people do to one run: start it, write to it, and cancel, terminate or reset it."""

import asyncio
import contextlib
import json
import time

from temporalio.api.enums.v1 import ResetReapplyExcludeType
from temporalio.service import RPCError

from onceward import RunFailed
from tests.chaos.model import job
from tests.chaos.outages import patiently
from tests.support import reset

NO_SIGNALS = [ResetReapplyExcludeType.RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL]
# A run that shows no sign of life for this long has closed, or is stalled. Both are worth a fault.
QUIET = 4


class Story:
    def __init__(self, client, run_id, chance, counts, pulse):
        self.client, self.temporal, self.id = client, client.temporal, run_id
        self.chance, self.counts, self.pulse = chance, counts, pulse
        self.run = client.get(run_id)
        self.chat = chance.random() < 0.1
        self.user = run_id if chance.random() < 0.15 else None
        self.levels = chance.choices([0, 1, 2], [14, 4, 2])[0]
        self.prompt = json.dumps(job(chance, f"{run_id}/start", 2, self.levels))
        self.senders = chance.choices([0, 1, 3], [16, 2, 2])[0]
        self.faults = self.choose_faults()
        self.starts_twice = chance.random() < 0.15
        # For the invariants.
        self.new_starts = 0
        self.sent = {}  # When each message was first sent, once its `send` has returned.
        self.cancelled_until = 0
        self.log = []

    async def play(self):
        await asyncio.gather(*(self.start() for _ in range(1 + self.starts_twice)))
        async with asyncio.TaskGroup() as group:
            group.create_task(self.strike())
            moment = self.chance.choice([self.mid_work, self.closing, self.closed])
            for number in range(self.senders):
                group.create_task(self.race(f"sent{number}", moment))
        if self.starts_twice:
            await self.start()
            self.counts["repeated starts"] += 2
        await self.closed()

    def note(self, what):
        self.counts[what] += 1
        self.log.append(what)

    async def start(self):
        options = {"id": self.id, "user": self.user, "chat": self.chat}
        run = await patiently(lambda: self.client.start(self.prompt, **options))
        self.new_starts += run.is_new

    # Moments.

    async def mid_work(self):
        kinds = self.chance.choice([["write"], ["write", "step", "approval", "answer"]])
        for _ in range(self.chance.randint(1, 2)):
            await self.pulse.wait(self.id, *kinds, "answer", seconds=QUIET)
        await asyncio.sleep(self.chance.choice([0, 0.05, 0.3]) * self.chance.random())

    async def closing(self):
        await self.pulse.wait(self.id, "answer", seconds=3 * QUIET)
        await asyncio.sleep(self.chance.uniform(0, 0.05))

    async def closed(self):
        while True:
            if self.chat:  # Again and again, because a reset or a reopening may undo it.
                await patiently(self.run.end)
            with contextlib.suppress(TimeoutError), contextlib.suppress(RunFailed):
                await asyncio.wait_for(patiently(self.run.result), QUIET if self.chat else None)
            if (await patiently(self.temporal.get_workflow_handle(self.id).describe)).close_time:
                return

    # Messages.

    async def race(self, name, moment):
        await moment()
        self.note(f"messages sent at: {moment.__name__.replace('_', '-')}")
        text = json.dumps(job(self.chance, f"{self.id}/{name}", 1))
        copies = self.chance.choice([1, 1, 2])
        await asyncio.gather(*(self.send(name, text) for _ in range(copies)))
        if is_resent_later := self.chance.random() < 0.25:
            await self.chance.choice([self.mid_work, self.closed])()
            await self.send(name, text)
        self.counts["resent messages"] += copies - 1 + is_resent_later

    async def send(self, name, text):
        began = time.time()
        await patiently(lambda: self.run.send(text, id=name))
        self.sent.setdefault(text, began)

    # Faults.

    def choose_faults(self):
        weights = {self.reset: 6, self.terminate: 2, self.cancel: 1}
        how_many = self.chance.choices([0, 1, 2, 4], [8, 7, 3, 2])[0]
        if not self.levels:
            return self.chance.choices(list(weights), list(weights.values()), k=how_many)
        own = {self.terminate_a_subagent: 3, self.reset_a_subagent: 3}
        # A sub-agent's life is short, so half of them are struck before anything else.
        first = self.chance.choices(list(own), k=self.chance.randrange(2))
        weights |= own
        return first + self.chance.choices(list(weights), list(weights.values()), k=how_many)

    async def strike(self):
        for fault in self.faults:
            # Its target had just closed, or has no finished task yet, or the server is down.
            with contextlib.suppress(RPCError, IndexError):
                await fault()

    async def cancel(self):
        await self.mid_work()
        await patiently(self.run.cancel)
        self.cancelled_until = time.time()
        self.note("cancels")

    async def terminate(self):
        await self.mid_work()
        try:
            await self.temporal.get_workflow_handle(self.id).terminate()
            self.note("terminations")
        finally:  # A request that failed may have worked.
            name = f"again{len(self.sent)}-{len(self.log)}"
            await self.send(name, json.dumps({"order": f"{self.id}/{name}", "steps": []}))

    async def reset(self):
        await self.chance.choice([self.mid_work, self.mid_work, self.closed])()
        await self.rewind(f"WorkflowId = '{self.id}'", "resets")

    async def reset_a_subagent(self):
        child = await self.working_subagent() if self.chance.random() < 0.8 else None
        query = f"WorkflowId = '{child}'" if child else f"WorkflowId STARTS_WITH '{self.id}/'"
        await self.rewind(query, "sub-agent resets")

    async def terminate_a_subagent(self):
        if child := await self.working_subagent():
            await self.temporal.get_workflow_handle(child).terminate()
            self.note("sub-agent terminations")
            self.counts["sub-agent terminations: nested"] += child.count("/") > 1

    async def working_subagent(self):
        depth = f"depth {self.levels}"
        for _ in range(self.chance.randint(1, 2)):
            await self.pulse.wait(self.id, depth, "answer", seconds=2 * QUIET)
        await asyncio.sleep(self.chance.choice([0, 0.2]) * self.chance.random())
        line = [self.id]
        while True:
            described = await self.temporal.get_workflow_handle(line[-1]).describe()
            if not (children := described.raw_description.pending_children):
                return self.chance.choice(line[1:]) if line[1:] else None
            line.append(children[0].workflow_id)

    async def rewind(self, query, kind):
        """To any finished task of any execution, on whichever branch."""
        target = self.chance.choice([found async for found in self.temporal.list_workflows(query)])
        latest = await self.temporal.get_workflow_handle(target.id).describe()
        excluded = NO_SIGNALS if self.chance.random() < 0.2 else []
        options = {"run_id": target.run_id, "reset_reapply_exclude_types": excluded}
        await reset(self.temporal, target.id, self.chance.choice, **options)
        self.counts[f"{kind}: not the first"] += kind in self.log
        self.counts[f"{kind}: of an earlier execution"] += target.run_id != latest.run_id
        self.counts[f"{kind}: of a closed run"] += bool(latest.close_time)
        self.counts[f"{kind}: without signals"] += bool(excluded)
        self.note(kind)
