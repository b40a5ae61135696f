"""Work beside the loop, whose failure must neither block nor fail the run."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

from temporalio import workflow
from temporalio.exceptions import FailureError

from onceward.core.text import Json


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, Any]) -> None:
        async def attempt() -> None:
            with contextlib.suppress(FailureError):
                await work

        task = asyncio.create_task(attempt())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def signal(self, workflow_id: str, name: str, value: Json) -> None:
        self.start(deliver(workflow_id, name, value))


async def deliver(workflow_id: str, name: str, value: Json) -> bool:
    """False if that run has closed."""
    try:
        await workflow.get_external_workflow_handle(workflow_id).signal(name, value)
    except FailureError:
        return False
    return True
