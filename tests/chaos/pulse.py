"""Signs of life from each run, so that a fault falls in mid-work however busy the machine is."""

import asyncio
import contextlib
import time
from collections import defaultdict


def run_of(order):
    """An order is named `run/message/call`, with `/sub` before the call for each sub-agent."""
    return order.partition("/")[0]


class Pulse:
    def __init__(self):
        self.listeners = defaultdict(list)
        self.latest = defaultdict(time.monotonic)

    def beat(self, order, kind):
        self.latest[run_of(order)] = time.monotonic()
        depth = order.count("/sub/")
        for kinds, heard in self.listeners[run_of(order)]:
            if kind in kinds or f"depth {depth}" in kinds:
                heard.set()

    def silence(self, run_id):
        return time.monotonic() - self.latest[run_id]

    async def wait(self, run_id, *kinds, seconds):
        listener = kinds, asyncio.Event()
        self.listeners[run_id].append(listener)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(listener[1].wait(), seconds)
        self.listeners[run_id].remove(listener)
