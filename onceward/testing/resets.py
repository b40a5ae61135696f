"""Resetting a run, as an operator would."""

import uuid
from collections.abc import Callable
from typing import Any

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client


async def reset(
    temporal: Client,
    workflow_id: str,
    choose: Callable[[list[int]], int],
    run_id: str | None = None,
    **options: Any,
) -> None:
    """Reset to the finished workflow task that `choose` picks from the list of them."""
    run_id = run_id or (await temporal.get_workflow_handle(workflow_id).describe()).run_id
    events = (await temporal.get_workflow_handle(workflow_id, run_id=run_id).fetch_history()).events
    tasks = [e.event_id for e in events if e.HasField("workflow_task_completed_event_attributes")]
    await temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=workflow_id, run_id=run_id),
            workflow_task_finish_event_id=choose(tasks),
            request_id=str(uuid.uuid4()),
            reason="test",
            **options,
        )
    )
