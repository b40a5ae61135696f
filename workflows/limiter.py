"""One workflow per user hands out start times, so the rate limit needs no other service."""

import contextlib
from typing import Any

from temporalio import workflow

from onceward.core import names, rate

# The server allows 2,000 updates in one execution.
BOOKINGS_PER_EXECUTION = 500


@workflow.defn(name=names.LIMITER_WORKFLOW)
class RateLimiter:
    @workflow.init
    def __init__(self, slots: list[float]) -> None:
        self.slots = slots
        self.bookings = 0

    @workflow.run
    async def run(self, slots: list[float]) -> None:
        """Live for as long as a booked slot still counts against the user."""
        await workflow.wait_condition(lambda: bool(self.slots))
        while (left := self.slots[-1] + rate.WINDOW + rate.MARGIN - workflow.time()) > 0:
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: self.bookings >= BOOKINGS_PER_EXECUTION, timeout=left
                )
                workflow.continue_as_new(self.slots)

    @workflow.update
    def book(self, calls: int, per_minute: int) -> Any:
        self.bookings += 1
        return rate.book(self.slots, calls, per_minute, workflow.time())
