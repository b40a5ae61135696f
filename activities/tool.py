"""The activities that run a tool, or look its effect up."""

import asyncio
import contextlib
import inspect
import logging
import time
import traceback
from collections.abc import Sequence
from typing import Any, cast

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from onceward.activities import results
from onceward.activities.catalog import Catalog, context_for
from onceward.activities.fence import awaits_a_thread, fenced, uninterrupted
from onceward.activities.heartbeat import Heartbeat
from onceward.activities.planning import fingerprint
from onceward.activities.telemetry import Telemetry
from onceward.activities.transcripts import Transcripts
from onceward.core import effects, names
from onceward.core.errors import RetryableError, ToolError
from onceward.core.messages import Outcome, observation
from onceward.core.payloads import DEFAULT_VERSION, ToolReply, ToolRequest
from onceward.core.text import head, printable
from onceward.runtime import redaction
from onceward.toolkit.definition import Tool
from onceward.toolkit.toolbox import allows

logger = logging.getLogger("onceward")

UNWINDING = 0.25


class Refusal(Exception):
    """The call is not the one that was planned, or is no longer allowed."""


class Attempt:
    """One attempt at one call."""

    def __init__(self, request: ToolRequest, catalog: Catalog) -> None:
        self.request, self.plan, self.catalog = request, request["plan"], catalog
        self.info = activity.info()
        self.ctx = context_for(
            request["caller"], request["key"], self.info.attempt, request["inline"]
        )
        mark = self.info.heartbeat_details[-1] if self.info.heartbeat_details else {}
        self.in_doubt = "doubt" in request or effects.earlier_attempt_in_doubt(
            self.plan["effect"], self.info.attempt, mark
        )
        # By the server's clock: a worker may have been frozen since the attempt began.
        self.reported_by = self.info.started_time.timestamp() + effects.attempt_timeout(self.plan)

    async def prepare(self) -> tuple[Tool, Any]:
        plan, caller = self.plan, self.request["caller"]
        try:
            tool = self.catalog.find(caller).toolbox.by_name.get(plan["tool"])
        except ApplicationError as error:
            raise RetryableError(error.message) from None
        if tool is None or not await allows(tool, self.ctx):
            raise Refusal(f"the tool {plan['tool']} is no longer available")
        changed = Refusal(f"{tool.name} has changed since this call was planned; call it again")
        if (tool.effect, str(tool.version)) != (
            plan["effect"],
            plan.get("version", DEFAULT_VERSION),
        ):
            raise changed
        try:
            arguments = tool.signature.validate(plan.get("raw", plan["arguments"]))
        except Exception:
            raise changed from None
        if fingerprint(tool, arguments) != plan["fingerprint"]:  # Not what the approver saw.
            raise changed
        return tool, arguments.value

    async def run(self) -> ToolReply:
        effect = self.plan["effect"]
        try:
            if effect == "once" and self.in_doubt:
                return self.unknown("an earlier attempt began and did not report back")
            if effect != "read" and self.request["run"] != self.info.workflow_run_id:
                return {"message": observation("reset", ""), "run": self.info.workflow_run_id or ""}
            tool, value = await self.prepare()
            return await (self.read(tool, value) if effect == "read" else self.write(tool, value))
        except Refusal as error:
            return self.nothing_happened("invalid", str(error))
        except ToolError as error:
            return self.nothing_happened("error", redaction.redact(str(error)))
        except RetryableError as error:
            if effect != "read" and not self.in_doubt:
                activity.heartbeat({"clean": self.info.attempt})
            raise self.retry(error, clean=not self.in_doubt) from None
        except Exception as error:
            if not isinstance(error, TimeoutError):
                logger.warning(
                    "%s raised:\n%s",
                    self.plan["tool"],
                    printable(redaction.redact(traceback.format_exc())),
                )
            if effect == "once":
                return self.unknown(redaction.describe(error))
            raise self.retry(error, clean=False) from None

    async def read(self, tool: Tool, value: Any) -> ToolReply:
        return await self.succeeded(await self.run_abandonable(tool, tool.handler, value))

    async def run_abandonable(self, tool: Tool, function: Any, value: Any) -> Any:
        """For code that changes nothing, and so may be abandoned at any moment."""
        with Heartbeat():
            try:
                async with asyncio.timeout(tool.timeout_seconds) as limit:
                    return await tool.invoke(function, self.ctx, value)
            except TimeoutError:
                raise _timed_out(tool) if limit.expired() else RuntimeError("timed out") from None
            except SystemExit as error:
                raise RuntimeError("the tool raised SystemExit") from error

    async def write(self, tool: Tool, value: Any) -> ToolReply:
        if time.time() >= self.reported_by:
            raise RetryableError(
                "the attempt's time was up before it began; check the worker's clock"
            )
        if tool.effect == "once":
            await self.claim()
        deadline = min(time.time() + tool.timeout_seconds, self.reported_by)
        work = tool.invoke(tool.handler, self.ctx, value)
        task = asyncio.create_task(fenced(deadline, work))
        await asyncio.wait([task], timeout=deadline - time.time())
        in_thread = not inspect.iscoroutinefunction(tool.handler) or awaits_a_thread(task, work)
        if overdue := not task.done():
            task.cancel()
            await asyncio.wait([task], timeout=UNWINDING)
        if task.done() and not task.cancelled():
            return await self.succeeded(task.result())
        error = (
            _timed_out(tool) if overdue or time.time() >= deadline else RuntimeError("cancelled")
        )
        if tool.effect == "idempotent":
            raise error
        reply = self.unknown(str(error))
        if in_thread or not task.done():
            reply["running"] = True  # A thread cannot be stopped.
        return reply

    async def claim(self) -> None:
        """The server refuses the claim of an attempt that it has given up on."""
        client, info = activity.client(), self.info
        attempt = client.get_async_activity_handle(task_token=info.task_token)
        run = client.get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
        try:
            await attempt.heartbeat({"claimed": info.attempt})
            await run.signal(names.CLAIM_SIGNAL, info.activity_id)
        except Exception as error:
            raise RetryableError(f"the call was not started: {type(error).__name__}") from None

    async def look_up(self) -> ToolReply:
        try:
            tool, value = await self.prepare()
            if tool.reconcile is None:
                raise Refusal("the tool no longer has a reconcile function")
            found = await self.run_abandonable(tool, tool.reconcile, value)
        except RetryableError as error:
            raise self.retry(error, clean=False) from None
        except Exception as error:
            return self.unknown(f"looking the effect up failed: {redaction.describe(error)}")
        return (
            {"message": observation("absent", "")} if found is None else await self.succeeded(found)
        )

    async def succeeded(self, value: Any) -> ToolReply:
        if value is None and self.plan["effect"] != "read":
            value = "Done."
        request, time_left = self.request, max(0.5, self.reported_by - time.time() - UNWINDING)
        with Heartbeat() if self.info.heartbeat_timeout else contextlib.nullcontext():
            message = await results.as_message(
                results.as_text(value),
                self.catalog.store,
                request["caller"]["scope"],
                request["inline"],
                "untrusted" in self.plan,
                time_left,
            )
        return {"message": message}

    def nothing_happened(self, outcome: Outcome, reason: str) -> ToolReply:
        reason = head(reason, self.request["inline"] - 300)
        if self.in_doubt:
            return self.unknown(
                f"an earlier attempt may have worked, and the last one said: {reason}"
            )
        return {"message": observation(outcome, f"Error: {reason.removeprefix('Error: ')}")}

    def unknown(self, cause: str) -> ToolReply:
        remaining = round(max(0, self.reported_by - time.time()), 2)
        return {"message": effects.unknown(cause), "remaining": remaining}

    def retry(self, error: Exception, clean: bool) -> ApplicationError:
        never = self.plan["retry"]["never"] if "retry" in self.plan else []
        return ApplicationError(
            head(redaction.describe(error), self.request["inline"] - 300),
            type=names.CLEAN_FAILURE if clean else names.AMBIGUOUS_FAILURE,
            non_retryable=type(error).__name__ in never,
            category=ApplicationErrorCategory.BENIGN,  # It is logged already.
        )


def _timed_out(tool: Tool) -> TimeoutError:
    return TimeoutError(f"the call timed out after {tool.timeout_seconds:g} s")


class ToolActivities:
    def __init__(self, catalog: Catalog, transcripts: Transcripts, telemetry: Telemetry) -> None:
        self._catalog, self._transcripts, self._telemetry = catalog, transcripts, telemetry

    @activity.defn(dynamic=True)
    async def run(self, given: Sequence[RawValue]) -> Any:
        request = activity.payload_converter().from_payload(given[0].payload) if given else None
        if not (isinstance(request, dict) and "plan" in request):
            name = activity.info().activity_type
            raise ApplicationError(f"The activity {name} is not registered.", type="NotFoundError")
        return await self._observed(Attempt(cast(ToolRequest, request), self._catalog), "tool")

    @activity.defn(name=names.RECONCILE)
    async def reconcile(self, request: Any) -> Any:
        return await self._observed(Attempt(request, self._catalog), "reconcile")

    async def _observed(self, attempt: Attempt, kind: str) -> ToolReply:
        request, plan = attempt.request, attempt.plan
        is_write = plan["effect"] != "read"
        with self._telemetry.call(kind, plan["tool"], request["caller"]) as record:
            record.update(arguments=plan["arguments"], key=request["key"])
            if kind == "reconcile":
                reply = await attempt.look_up()
            else:
                reply = await (uninterrupted(attempt.run()) if is_write else attempt.run())
            message = reply["message"]
            record.update(outcome=message["outcome"], result=message["content"])
        if "untrusted" in plan and message["outcome"] != "invalid":
            message["untrusted"] = True
        if is_write:
            message["write"] = True
        if attempt.info.is_local:
            reply["key"], reply["latency_ms"] = request["key"], record["latency_ms"]
        reply["ref"] = self._transcripts.keep(message)
        return reply
