"""One attempt at one call, or at looking its effect up."""

import asyncio
import contextlib
import logging
import time
import traceback
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from onceward.activities import results
from onceward.activities.catalog import Catalog, context_for
from onceward.activities.heartbeat import Heartbeat
from onceward.activities.lingering import UNWINDING, Lingering, Overdue
from onceward.activities.planning import fingerprint
from onceward.core import effects, names
from onceward.core.entries import Failed, Misplaced, NotFound, Reported, Succeeded, Unclear
from onceward.core.errors import RetryableError, ToolError
from onceward.core.messages import Outcome, observation
from onceward.core.payloads import Claim, ToolRequest
from onceward.core.plans import effect_of
from onceward.core.records import dump
from onceward.core.text import head, printable
from onceward.runtime import processes, redaction
from onceward.toolkit.definition import Tool
from onceward.toolkit.toolbox import allows

logger = logging.getLogger("onceward")

# Threads belong to the process, however many workers it has.
lingering = Lingering()


class Refusal(Exception):
    """The call is not the one that was planned, or is no longer allowed."""


class Attempt:
    def __init__(self, request: ToolRequest, catalog: Catalog) -> None:
        self.request, self.plan, self.catalog = request, request.call, catalog
        self.info, self.effect = activity.info(), effect_of(request.call)
        self.ctx = context_for(request.caller, request.key, self.info.attempt, request.inline)
        mark = self.info.heartbeat_details[-1] if self.info.heartbeat_details else {}
        self.in_doubt = request.doubt or effects.earlier_attempt_in_doubt(
            self.effect, self.info.attempt, mark
        )
        # By the server's clock: a worker may have been frozen since the attempt began.
        self.reported_by = self.info.started_time.timestamp() + effects.attempt_timeout(self.plan)

    async def prepare(self) -> tuple[Tool, Any]:
        plan = self.plan
        try:
            hosted = self.catalog.find(self.request.caller.get("agent"))
        except ApplicationError as error:
            raise RetryableError(error.message) from None
        tool = hosted.toolbox.by_name.get(plan.tool)
        if tool is None or not await allows(tool, self.ctx):
            raise Refusal(f"the tool {plan.tool} is no longer available")
        changed = Refusal(f"{tool.name} has changed since this call was planned; call it again")
        if (tool.effect, str(tool.version)) != (self.effect, plan.version):
            raise changed
        try:
            arguments = tool.signature.validate(plan.arguments if plan.raw is None else plan.raw)
        except Exception:
            raise changed from None
        if fingerprint(tool, arguments) != plan.fingerprint:  # Not what the approver saw.
            raise changed
        return tool, arguments.value

    async def run(self) -> Reported:
        effect = self.effect
        try:
            if effect != "read" and self.request.execution != self.info.workflow_run_id:
                return Misplaced(self.info.workflow_run_id or "")
            if effect == "once" and self.in_doubt:
                return self.unclear("an earlier attempt began and did not report back")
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
                    self.plan.tool,
                    printable(redaction.redact(traceback.format_exc())),
                )
            if effect == "once":
                return self.unclear(redaction.describe(error))
            raise self.retry(error, clean=False) from None

    async def read(self, tool: Tool, value: Any) -> Succeeded:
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

    async def write(self, tool: Tool, value: Any) -> Succeeded:
        if time.time() >= self.reported_by:
            raise RetryableError(
                "the attempt's time was up before it began; check the worker's clock"
            )
        watched = tool.reconcile is not None
        if tool.effect == "once" or watched:
            await self.claim()
        deadline = min(time.time() + tool.timeout_seconds, self.reported_by)
        work = tool.invoke(tool.handler, self.ctx, value)
        try:
            result = await lingering.run(self.request.key, work, deadline, watched)
        except Overdue:
            raise _timed_out(tool) from None
        return await self.succeeded(result)

    async def claim(self) -> None:
        """The server refuses the claim of an attempt that it has given up on."""
        client, info = activity.client(), self.info
        attempt = client.get_async_activity_handle(task_token=info.task_token)
        run = client.get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
        try:
            await attempt.heartbeat({"claimed": info.attempt})
            claim = Claim(info.activity_id, processes.this_process())
            await run.signal(names.CLAIM_SIGNAL, dump(claim))
        except Exception as error:
            raise RetryableError(f"the call was not started: {type(error).__name__}") from None

    async def look_up(self) -> Reported:
        may_run = self.code_may_run()  # Before the look: it could land, and end, just after it.
        try:
            tool, value = await self.prepare()
            if tool.reconcile is None:
                raise Refusal("the tool no longer has a reconcile function")
            found = await self.run_abandonable(tool, tool.reconcile, value)
        except RetryableError as error:
            raise self.retry(error, clean=False) from None
        except Exception as error:
            cause = f"looking the effect up failed: {redaction.describe(error)}"
            return Unclear(effects.unknown(cause))
        return NotFound(may_run) if found is None else await self.succeeded(found)

    def code_may_run(self) -> bool:
        """A worker that says nothing may be dead, or only blocked. Only proof counts."""
        others = set(self.request.workers) - {processes.this_process()}
        is_here = lingering.may_run(self.request.key, within=effects.SETTLING_DELAY)
        return is_here or not all(map(processes.has_ended, others))

    async def succeeded(self, value: Any) -> Succeeded:
        if value is None and self.effect != "read":
            value = "Done."
        request, time_left = self.request, max(0.5, self.reported_by - time.time() - UNWINDING)
        with Heartbeat() if self.info.heartbeat_timeout else contextlib.nullcontext():
            message = await results.as_message(
                results.as_text(value),
                self.catalog.store,
                request.caller["scope"],
                request.inline,
                self.plan.untrusted,
                time_left,
            )
        return Succeeded(message)

    def nothing_happened(self, outcome: Outcome, reason: str) -> Failed | Unclear:
        reason = head(reason, self.request.inline - 300)
        if self.in_doubt:
            return self.unclear(
                f"an earlier attempt may have worked, and the last one said: {reason}"
            )
        return Failed(observation(outcome, f"Error: {reason.removeprefix('Error: ')}"))

    def unclear(self, cause: str) -> Unclear:
        result, remaining = effects.unknown(cause), round(max(0, self.reported_by - time.time()), 2)
        # Whatever is left of an attempt can be seen only from the process that made it.
        if self.in_doubt or lingering.may_run(self.request.key):
            return Unclear(result, remaining, "unseen")
        return Unclear(result, remaining, "ended")

    def retry(self, error: Exception, clean: bool) -> ApplicationError:
        return ApplicationError(
            head(redaction.describe(error), self.request.inline - 300),
            type=names.CLEAN_FAILURE if clean else names.AMBIGUOUS_FAILURE,
            non_retryable=type(error).__name__ in self.plan.retry.never,
            category=ApplicationErrorCategory.BENIGN,  # It is logged already.
        )


def _timed_out(tool: Tool) -> TimeoutError:
    return TimeoutError(f"the call timed out after {tool.timeout_seconds:g} s")
