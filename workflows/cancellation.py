"""Whether the run was cancelled. The SDK can swallow that when an activity completes with it."""

import asyncio

from temporalio import workflow


def is_cancelled() -> bool:
    return workflow.cancellation_reason() is not None


def check_cancelled() -> None:
    if is_cancelled():
        raise asyncio.CancelledError
