"""The slow faults, which strike a worker or the server, and so every run at once."""

import asyncio
import contextlib
import itertools
import signal

import psutil
from temporalio.service import RPCError

from onceward.client.rpc import NoWorker

OUTAGES = ["sigkill", "sigterm", "freeze", "server restart"]
# After one of each. A restart stalls every run for longest, so it is the rarest.
MIX = ["sigkill"] * 4 + ["sigterm"] * 4 + ["freeze"] * 3 + ["server restart"]
APP = "tests.chaos.app:agent"


async def patiently(action):
    """Ride out an outage."""
    for _ in range(120):
        with contextlib.suppress(RPCError, NoWorker):
            return await action()
        await asyncio.sleep(0.5)
    return await action()


class Outages:
    def __init__(self, server, processes, chance, counts):
        self.server, self.processes, self.chance, self.counts = server, processes, chance, counts
        self.workers = []

    async def start_workers(self):
        self.workers = [await asyncio.to_thread(self.processes.worker, APP) for _ in range(2)]

    async def run(self, how_many):
        rounds = itertools.chain([OUTAGES], itertools.repeat(MIX))
        faults = (fault for mix in rounds for fault in self.chance.sample(mix, len(mix)))
        for fault in itertools.islice(faults, how_many):
            await asyncio.sleep(self.chance.uniform(0.2, 1.2))
            await self.strike(fault)
            self.counts[fault] += 1

    async def strike(self, fault):
        slot = self.chance.randrange(2)
        worker = self.workers[slot]
        if fault in ("sigkill", "sigterm"):
            worker.send_signal(signal.SIGKILL if fault == "sigkill" else signal.SIGTERM)
            self.workers[slot] = await asyncio.to_thread(self.processes.worker, APP)
        elif fault == "freeze":
            worker.send_signal(signal.SIGSTOP)
            try:
                await asyncio.sleep(self.chance.uniform(2, 6))
            finally:
                worker.send_signal(signal.SIGCONT)
        else:
            psutil.Process(self.server.process.pid).children()[0].kill()
            await self.server.stop()
            await self.server.start()
