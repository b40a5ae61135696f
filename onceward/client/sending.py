"""Delivering a message exactly once, whether the run is open, closing or closed."""

import asyncio
import contextlib
import time
from typing import Any

from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowHandle,
)
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from onceward.client import lineage, rpc
from onceward.core import names, starts, wire
from onceward.core.errors import OncewardError
from onceward.core.text import code_span

MAX_TRIES = 50
CONFIRM_SECONDS = 30


async def send(
    client: Client, workflow_id: str, text: str, message_id: str, may_be_known: bool
) -> tuple[str, int]:
    """Returns an execution and an event id, after which the answer will come."""
    for _ in range(MAX_TRIES):
        with rpc.about(workflow_id):
            now = await client.get_workflow_handle(workflow_id).describe()
        await _check_takes_messages(client, now)
        handle = client.get_workflow_handle(workflow_id, run_id=now.run_id)
        with contextlib.suppress(OncewardError):  # The run drops a repeat in any case.
            if may_be_known and (taken_in := await _receipt(handle, message_id)):
                return taken_in, 0
        try:
            if now.status == WorkflowExecutionStatus.RUNNING:
                await handle.signal("message", {"text": text, "id": message_id})
                since = now.run_id, now.history_length
            else:
                handle = await _reopen(client, now, text, message_id)
                since = handle.run_id or "", 0
        except WorkflowAlreadyStartedError:
            continue
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            continue
        try:
            taken_in = await _receipt(handle, message_id)
        except rpc.NoWorker:
            return since  # The server has it, and the run will.
        if taken_in is None:
            raise OncewardError("The run has too many messages waiting. Send it later.")
        return (taken_in, 0) if may_be_known and taken_in not in (False, since[0]) else since
    raise OncewardError(f"The message could not be delivered to {workflow_id}.")


async def _check_takes_messages(client: Client, run: WorkflowExecutionDescription) -> None:
    if run.workflow_type != names.WORKFLOW:
        raise OncewardError(f"{run.id} is not an agent's run.")
    if run.parent_id:
        saved = starts.saved_in((await lineage.beginning(client, run.id, run.run_id)).given)
        if saved and saved["depth"]:
            top = saved.get("conversation", run.parent_id)
            raise OncewardError(f"{run.id} is a sub-agent. Send the message to its parent, {top}.")


async def _receipt(handle: WorkflowHandle[Any, Any], message_id: str) -> Any:
    """The execution that took the message, or None. False if the run cannot say yet."""
    deadline, delay = time.monotonic() + CONFIRM_SECONDS, 0.005
    while (taken_in := await rpc.query(handle, names.RECEIPT_QUERY, message_id)) is False:
        if time.monotonic() > deadline:
            break
        await asyncio.sleep(delay := min(0.5, delay * 1.5))
    return taken_in


async def _reopen(
    client: Client, closed: WorkflowExecutionDescription, text: str, message_id: str
) -> WorkflowHandle[Any, Any]:
    """The new execution fetches the state itself: by now, another may have come and gone."""
    reopening = wire.Reopen(after=closed.run_id, text=text, id=message_id)
    started = await client.start_workflow(
        names.WORKFLOW,
        {"reopen": reopening.model_dump()},
        id=closed.id,
        task_queue=closed.task_queue,
        static_summary=code_span(text, 190),
    )
    return client.get_workflow_handle(closed.id, run_id=started.result_run_id)
