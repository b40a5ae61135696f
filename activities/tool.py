"""The activities that run a tool, or look its effect up."""

from collections.abc import Sequence
from typing import Any

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from onceward.activities.attempt import Attempt
from onceward.activities.catalog import Catalog
from onceward.activities.fence import uninterrupted
from onceward.activities.telemetry import Telemetry
from onceward.activities.transcripts import Transcripts
from onceward.core import names, parsing
from onceward.core.entries import Misplaced, NotFound
from onceward.core.payloads import ToolReply, ToolRequest
from onceward.core.plans import Write
from onceward.core.records import dump


class ToolActivities:
    def __init__(self, catalog: Catalog, transcripts: Transcripts, telemetry: Telemetry) -> None:
        self._catalog, self._transcripts, self._telemetry = catalog, transcripts, telemetry

    @activity.defn(dynamic=True)
    async def run(self, given: Sequence[RawValue]) -> Any:
        try:
            data = activity.payload_converter().from_payload(given[0].payload)
            request = parsing.tool_request(data)
        except (LookupError, TypeError, ValueError, RuntimeError):
            raise ApplicationError(
                f"The activity {activity.info().activity_type} is not registered, or this worker "
                "cannot read its input: it lacks the encryption key, or is out of date.",
                type=names.NOT_REGISTERED,
            ) from None
        return dump(await self._observed(request, "tool"))

    @activity.defn(name=names.RECONCILE)
    async def reconcile(self, given: Any) -> Any:
        return dump(await self._observed(parsing.tool_request(given), "reconcile"))

    async def _observed(self, request: ToolRequest, kind: str) -> ToolReply:
        attempt, plan = Attempt(request, self._catalog), request.call
        with self._telemetry.call(kind, plan.tool, request.caller) as record:
            record.update(arguments=plan.arguments, key=request.key)
            if kind == "reconcile":
                outcome = await attempt.look_up()
            elif isinstance(plan, Write):
                outcome = await uninterrupted(attempt.run())
            else:
                outcome = await attempt.run()
            if isinstance(outcome, Misplaced | NotFound):
                record.update(outcome=outcome.kind, result="")
                return ToolReply(outcome)
            result = outcome.result
            record.update(outcome=result["outcome"], result=result["content"])
        if plan.untrusted and result["outcome"] != "invalid":
            result["untrusted"] = True
        if isinstance(plan, Write):
            result["write"] = True
        ref = self._transcripts.keep(result)
        if attempt.info.is_local:
            return ToolReply(outcome, ref, request.key, record["latency_ms"])
        return ToolReply(outcome, ref)
