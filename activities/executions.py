"""The activities that look at a conversation's other executions."""

import contextlib
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError

from onceward.activities.heartbeat import Heartbeat
from onceward.activities.survey import survey
from onceward.client import lineage, rpc
from onceward.client.branches import sent_in
from onceward.core import names, starts
from onceward.core.errors import UsageError
from onceward.core.payloads import Predecessor
from onceward.core.records import dump
from onceward.core.starts import Execution
from onceward.core.state import Gap
from onceward.core.text import Json


@activity.defn(name=names.SURVEY)
async def read_branches(request: Any) -> Any:
    client, workflow_id, current = await _this_execution()
    with Heartbeat():
        return dump(await survey(client, workflow_id, current, request["scope"], request["since"]))


@activity.defn(name=names.PREDECESSOR)
async def predecessor(request: Any) -> Any:
    """The state passes through as JSON: only the workflow knows whether it can read it."""
    client, workflow_id, current = await _this_execution()
    gap = Gap(**request)
    with Heartbeat():
        try:
            execution, certain = await _latest_before(client, workflow_id, current, gap)
            state = await _final_state(client, workflow_id, execution)
        except rpc.NoRun:
            message = "Temporal no longer keeps the history that this run was to go on from."
            raise ApplicationError(message, type="NoPredecessor", non_retryable=True) from None
    return dump(Predecessor(execution, state, certain))


async def _this_execution() -> tuple[Client, str, str]:
    client, info = activity.client(), activity.info()
    workflow_id, current = info.workflow_id or "", info.workflow_run_id or ""
    if (await client.get_workflow_handle(workflow_id).describe()).run_id != current:
        raise ApplicationError("The run has moved on since this attempt began.", type="MovedOn")
    return client, workflow_id, current


async def _latest_before(
    client: Client, workflow_id: str, current: str, gap: Gap
) -> tuple[str, bool]:
    if gap.is_certain:
        return gap.known, True
    with rpc.about(workflow_id):
        known = await client.get_workflow_handle(workflow_id, run_id=gap.known).describe()
    listed, complete = await lineage.listing(client, workflow_id, current, known.start_time)
    if not {gap.known, gap.before} <= listed.keys():
        return gap.known, False
    earlier = [e for e in listed.values() if e.start_time < listed[gap.before].start_time]
    return max([listed[gap.known], *earlier], key=lambda e: e.start_time).run_id, complete


async def _final_state(client: Client, workflow_id: str, execution: str) -> Json:
    handle = client.get_workflow_handle(workflow_id, run_id=execution)
    signals, cancelled = [], False
    with rpc.about(workflow_id):
        async for event in handle.fetch_history_events(page_size=10):
            if event.HasField("activity_task_scheduled_event_attributes"):
                state: Json = await handle.query(names.STATE_QUERY)
                return state
            signals.append(await sent_in(client, event))
            cancelled |= event.HasField("workflow_execution_cancel_requested_event_attributes")
    # It never got to work, perhaps for want of a worker, and then it cannot be queried.
    start = await lineage.beginning(client, workflow_id, execution)
    started, previous = start.started, start.started.continued_execution_run_id or None
    original, is_retry = started.original_execution_run_id, started.attempt > 1
    facts = Execution(workflow_id, original, original, previous, is_retry)
    fresh = starts.empty(facts)
    with contextlib.suppress(UsageError):
        fresh = starts.initial_state(start.given, facts)
    for message in filter(None, signals):
        fresh.enqueue_or_ignore(message)
    if cancelled:
        fresh.cancel()
    return fresh.closed().dump()
