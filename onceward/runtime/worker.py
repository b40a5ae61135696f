"""Onceward's own worker: the plugin, with slots and timeouts that suit agents."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import Worker

from onceward.agent import Agent
from onceward.core.errors import OncewardError
from onceward.runtime.plugin import OncewardPlugin

# Calls mostly wait on the network, so a slot is cheap.
ACTIVITY_SLOTS = 5000
# Workflow tasks only compute. More threads would starve the event loop, and with it heartbeats.
WORKFLOW_SLOTS = 64
CACHED_RUNS = 1200  # About 170 KB each.


@contextlib.asynccontextmanager
async def serving(
    client: Client,
    agents: Sequence[Agent],
    task_queue: str,
    cached_runs: int = CACHED_RUNS,
    on_ready: Callable[[], None] | None = None,
) -> AsyncIterator[asyncio.Task[None]]:
    """Polls until the block ends, then lets writes finish. The task ends if the worker fails."""
    plugin = OncewardPlugin(*agents)
    worker = Worker(
        client,
        task_queue=task_queue,
        plugins=[plugin],
        max_concurrent_activities=ACTIVITY_SLOTS,
        max_concurrent_local_activities=ACTIVITY_SLOTS,
        max_concurrent_workflow_tasks=WORKFLOW_SLOTS,
        workflow_task_executor=ThreadPoolExecutor(1, "onceward-workflow"),
        max_cached_workflows=cached_runs,
        max_eager_activity_reservations_per_workflow_task=16,
        # How long a run waits for the worker that had it, which may be dead.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=5),
    )
    running, ready = asyncio.create_task(worker.run()), asyncio.create_task(plugin.ready.wait())
    try:
        await asyncio.wait([running, ready], return_when=asyncio.FIRST_COMPLETED)
        if on_ready:  # Before any call has begun.
            on_ready()
        while not (worker.is_running or running.done()):
            await asyncio.sleep(0.01)
        if not running.done():
            yield running
    finally:
        ready.cancel()
        if worker.is_running:
            stopping = asyncio.create_task(worker.shutdown())
            running.add_done_callback(lambda _: stopping.cancel())
        else:
            running.cancel()
        try:
            await running
        except RuntimeError as error:
            raise OncewardError(f"The worker stopped: {error}") from error
