"""Delivering a message exactly once, whether the run is open, closing or closed."""

import contextlib
import time

from temporalio.api.common.v1 import Payloads, WorkflowType
from temporalio.api.sdk.v1 import UserMetadata
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from onceward.client import rpc
from onceward.core import names, wire
from onceward.core.errors import OncewardError
from onceward.core.state import State
from onceward.core.text import code_span, digest

MAX_TRIES = 20


async def send(
    client: Client, workflow_id: str, message: wire.Send, may_be_known: bool
) -> tuple[str, int]:
    """Returns an execution and an event id, after which the answer will come."""
    latest = client.get_workflow_handle(workflow_id)
    for _ in range(MAX_TRIES):
        with rpc.about(workflow_id):
            now = await latest.describe()
        handle = client.get_workflow_handle(workflow_id, run_id=now.run_id)
        if now.status == WorkflowExecutionStatus.RUNNING:
            with contextlib.suppress(rpc.NoWorker):
                if may_be_known and (
                    run_id := await rpc.query(handle, names.RECEIPT_QUERY, message.id)
                ):
                    return run_id, 0
            try:
                await handle.signal("message", message.model_dump())
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
                continue
            try:
                queued = await rpc.query(handle, names.RECEIPT_QUERY, message.id)
            except rpc.NoWorker:
                queued = True  # The server has it, and the run will.
            if not queued:
                raise OncewardError("The run has too many messages waiting. Send it later.")
            return now.run_id, now.history_length
        state = State.load(await rpc.query(handle, names.STATE_QUERY))
        if run_id := state.receipt(message.id or ""):
            return run_id, 0
        if state.depth:
            raise OncewardError(f"{workflow_id} is a sub-agent. Send the message to its parent.")
        state.reopen(now.run_id, time.time())
        state.enqueue(message, run="")  # The new run fills its id in.
        # Another sender may be first, so the next round checks that the message is in.
        await _reopen(client, now, state, message.text)
        may_be_known = True
    raise OncewardError(f"The message could not be delivered to {workflow_id}.")


async def _reopen(
    client: Client, closed: WorkflowExecutionDescription, state: State, text: str
) -> None:
    encode = client.data_converter.encode
    request = StartWorkflowExecutionRequest(
        namespace=client.namespace,
        workflow_id=closed.id,
        workflow_type=WorkflowType(name=names.WORKFLOW),
        task_queue=TaskQueue(name=closed.task_queue),
        input=Payloads(payloads=await encode([{"resume": state.dump()}])),
        identity=client.identity,
        # The server drops a second start under this id, even if the first has finished. Without
        # that, a slow sender could go on from a state that has lost a turn's writes.
        request_id=digest(closed.run_id, "reopen"),
        user_metadata=UserMetadata(summary=(await encode([code_span(text, 190)]))[0]),
    )
    try:
        await client.workflow_service.start_workflow_execution(request, retry=True)
    except RPCError as error:
        if error.status != RPCStatusCode.ALREADY_EXISTS:
            raise
