"""Whether the run was cancelled. The SDK can swallow that when an activity completes with it."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from temporalio import workflow

T = TypeVar("T")


def is_cancelled() -> bool:
    return workflow.cancellation_reason() is not None


def check_cancelled() -> None:
    if is_cancelled():
        raise asyncio.CancelledError


async def to_the_end(
    work: asyncio.Future[T],
    cancel: bool = True,
    shield: Callable[[asyncio.Future[T]], asyncio.Future[T]] = asyncio.shield,
) -> T:
    """Cancelling a run stops a write's further attempts, and waits for the one under way."""
    try:
        return await shield(work)
    except asyncio.CancelledError:
        if not is_cancelled():  # The worker is evicting the run, or the work was given up.
            raise
        await asyncio.sleep(0)  # A result that came with the cancellation lands first.
        if cancel:
            work.cancel()
        return await shield(work)
