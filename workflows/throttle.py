"""A run's side of the per-user rate limit: book a slot, then sleep until it."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from onceward.core import names, rate
from onceward.core.payloads import Reservation
from onceward.workflows.workers import execute

# Bounded, or workers that are always late would never start the call.
MAX_BOOKINGS = 2


class Throttle:
    def __init__(self, confirms: Callable[[str], bool]) -> None:
        self._confirms = confirms
        self._booking: asyncio.Task[list[float]] | None = None
        self._joined = 0
        self._sleeping: list[float] = []

    @property
    def until(self) -> str | None:
        if not self._sleeping:
            return None
        return datetime.fromtimestamp(min(self._sleeping), UTC).isoformat(timespec="seconds")

    async def wait(self, user: str, per_minute: int) -> str | None:
        """Return when one call may start, or with the reason why it may not."""
        for _ in range(MAX_BOOKINGS):
            if self._booking is None:
                self._booking, self._joined = asyncio.create_task(self._book(user, per_minute)), 0
            place, self._joined = self._joined, self._joined + 1
            try:
                slot = (await asyncio.shield(self._booking))[place]
            except ActivityError:
                return "Not run: the rate limit could not be checked."
            if slot <= workflow.time():
                break
            self._sleeping.append(slot)
            try:
                await workflow.sleep(slot - workflow.time(), summary="Rate limit")
            finally:
                self._sleeping.remove(slot)
            # After an outage many timers fire together, so a missed slot is booked again.
            if workflow.time() < slot + rate.MARGIN or not self._confirms(f"rebook-{slot:.0f}"):
                break
        return None

    async def _book(self, user: str, per_minute: int) -> list[float]:
        """One booking serves all the calls that became ready together."""
        self._booking = None
        reservation: Reservation = {
            "id": str(workflow.uuid4()),
            "user": user,
            "calls": self._joined,
            "per_minute": per_minute,
        }
        slots: list[float] = await execute(
            names.RESERVE,
            reservation,
            start_to_close_timeout=timedelta(seconds=12),
            retry_policy=RetryPolicy(
                timedelta(seconds=0.2), maximum_interval=timedelta(seconds=10), maximum_attempts=100
            ),
        )
        return slots
