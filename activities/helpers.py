"""Small activities: checking a decision, notifying, booking a rate slot, storing an answer."""

import contextlib
import json
import time
from typing import Any

from temporalio import activity
from temporalio.client import WithStartWorkflowOperation
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError

from onceward.activities import results
from onceward.activities.catalog import Catalog
from onceward.activities.planning import refused
from onceward.core import approvals, names, wire
from onceward.core.payloads import ReplanRequest, Reservation
from onceward.core.records import dump
from onceward.core.text import digest
from onceward.runtime import redaction
from onceward.toolkit.definition import call


class HelperActivities:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @activity.defn(name=names.REPLAN)
    async def replan(self, given: Any) -> Any:
        request: ReplanRequest = given
        hosted = self._catalog.find(request["caller"]["agent"])
        tool = hosted.toolbox.by_name.get(request["tool"])
        if tool is None:
            return dump(refused(request["tool"], "the tool is no longer available", None))
        if json.dumps(approvals.MASKED) in json.dumps(request["arguments"]):
            problem = "the edit holds the mask of a secret where its value cannot be told: type it"
            return dump(refused(request["tool"], problem, None))
        return dump(await hosted.plan(tool, request["arguments"]))

    @activity.defn(name=names.CHECK_DEADLINE)
    async def check_deadline(self, request: Any) -> bool:
        """Whether the server received this approval before its deadline."""
        client, info = activity.client(), activity.info()
        run = client.get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
        async for event in run.fetch_history_events():
            signal = event.workflow_execution_signaled_event_attributes
            if event.event_time.ToNanoseconds() / 1e9 > request["deadline"]:
                break
            if signal.signal_name == "approve":
                with contextlib.suppress(Exception):  # The run ignored that one too.
                    values = await client.data_converter.decode(signal.input.payloads)
                    if wire.parse(wire.Approve, *values).model_dump() == request["approve"]:
                        return True
        return False

    @activity.defn(name=names.NOTIFY)
    async def notify(self, request: Any) -> None:
        if notifier := self._catalog.find(request["agent"]).agent.notify:
            try:
                await call(notifier, request["waiting"])
            except Exception as error:
                message = f"Notifying failed: {redaction.describe(error)}"
                raise ApplicationError(message, type="NotNotified") from None

    @activity.defn(name=names.RESERVE)
    async def reserve(self, given: Any) -> Any:
        reservation: Reservation = given
        task_queue = activity.info().task_queue
        limiter: WithStartWorkflowOperation[Any, Any] = WithStartWorkflowOperation(
            names.LIMITER_WORKFLOW,
            args=[[]],
            id=f"onceward-limit-{digest(task_queue, reservation['user'])}",
            task_queue=task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        )
        slots = await activity.client().execute_update_with_start_workflow(
            "book",
            args=[reservation["calls"], reservation["per_minute"]],
            start_workflow_operation=limiter,
            id=reservation["id"],
        )
        return [slot if slot > time.time() else 0 for slot in slots]  # A run's clock can lag.

    @activity.defn(name=names.STORE)
    async def store(self, request: Any) -> Any:
        text, scope, inline = request["text"], request["caller"]["scope"], request["inline"]
        message = await results.as_message(text, self._catalog.store, scope, inline, False, 25)
        return {"message": message}
