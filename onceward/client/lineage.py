"""The executions of one conversation, and which of them the current one descends from."""

import asyncio
import re
import time
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from temporalio.api.enums.v1 import ContinueAsNewInitiator
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError

from onceward.client import rpc
from onceward.core import names, starts
from onceward.core.errors import UsageError

LISTING_PATIENCE = 15.0


@dataclass(frozen=True)
class Beginning:
    execution: str
    event: HistoryEvent
    given: list[Any]

    @property
    def started(self) -> Any:
        return self.event.workflow_execution_started_event_attributes

    @property
    def is_firing(self) -> bool:
        return bool(
            self.started.initiator == ContinueAsNewInitiator.CONTINUE_AS_NEW_INITIATOR_CRON_SCHEDULE
        )

    @property
    def was_reset(self) -> bool:
        return bool(self.started.original_execution_run_id != self.execution)


async def beginning(client: Client, workflow_id: str, execution: str) -> Beginning:
    handle = client.get_workflow_handle(workflow_id, run_id=execution)
    with rpc.about(workflow_id):
        event = await anext(handle.fetch_history_events(page_size=1))
    payloads = event.workflow_execution_started_event_attributes.input.payloads
    try:
        return Beginning(execution, event, [await rpc.decode(client, payloads)])
    except RuntimeError:  # Its input is not JSON.
        return Beginning(execution, event, [])


async def ancestors(
    client: Client, workflow_id: str, execution: str, across_firings: bool = False
) -> tuple[list[Beginning], bool]:
    """From the first to `execution`, and whether retention has removed earlier ones."""
    found: list[Beginning] = []
    next_up: str | None = execution
    while next_up:
        try:
            found.append(latest := await beginning(client, workflow_id, next_up))
        except rpc.NoRun:
            return found[::-1], True
        is_first = latest.is_firing and not across_firings
        next_up = None if is_first else await _predecessor(client, workflow_id, latest)
    return found[::-1], False


async def _predecessor(client: Client, workflow_id: str, start: Beginning) -> str | None:
    if start.started.continued_execution_run_id:
        return str(start.started.continued_execution_run_id)
    if saved := starts.saved_in(start.given):  # A sub-agent, or a reopening of format 1.
        is_reopening = isinstance(saved, dict) and not saved.get("depth")
        return saved.get("run") if is_reopening else None
    try:
        reopening = starts.reopening_in(start.given)
    except UsageError:
        return None
    if reopening:  # The sender may have been late, so what counts is what the execution found.
        handle, asked = client.get_workflow_handle(workflow_id, run_id=start.execution), set()
        async for event in handle.fetch_history_events(page_size=20):
            if (
                event.activity_task_scheduled_event_attributes.activity_type.name
                == names.PREDECESSOR
            ):
                asked.add(event.event_id)
            completed = event.activity_task_completed_event_attributes
            if completed.scheduled_event_id in asked:
                return str((await rpc.decode(client, completed.result.payloads))["execution"])
    return reopening.after if reopening else None


async def listing(
    client: Client,
    workflow_id: str,
    current: str,
    since: datetime | None = None,
    patience: float = LISTING_PATIENCE,
) -> tuple[dict[str, WorkflowExecution], bool]:
    """The executions under the id, all or from a start time on, and whether none is missing.

    Listings trail the runs. One has caught up when it has the current execution, and shows every
    other as closed.
    """
    # Some servers match no id that has a quote or a backslash in it, however that is escaped.
    plain = re.split(r"""['"\\\x00-\x1f]""", workflow_id)[0]
    query = f"WorkflowId {'=' if plain == workflow_id else 'STARTS_WITH'} '{plain}'"
    if since:
        query += f" AND StartTime >= '{(since - timedelta(seconds=1)).isoformat()}'"
    found: dict[str, WorkflowExecution] = {}
    deadline, delay = time.monotonic() + patience, 0.005
    while time.monotonic() < deadline:
        try:
            found = {e.run_id: e async for e in client.list_workflows(query) if e.id == workflow_id}
        except RPCError as error:
            if error.status in rpc.REFUSALS:
                break
        if current in found and all(e.close_time for e in found.values() if e.run_id != current):
            return found, True
        await asyncio.sleep(delay := min(1, delay * 1.5))
    return found, False
