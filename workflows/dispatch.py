"""Running one call as an activity, with the timeouts and retries that its effect class allows."""

import asyncio
from collections.abc import Container
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import exceptions, workflow
from temporalio.common import RetryPolicy

from onceward.core import effects, names
from onceward.core.entries import Unclear, Unreported
from onceward.core.payloads import ToolRequest
from onceward.core.plans import Runnable, effect_of
from onceward.core.records import dump
from onceward.core.text import Json, clip, code_span, show
from onceward.workflows.cancellation import to_the_end
from onceward.workflows.workers import execute, met_the_wrong_worker

HEARTBEAT_TIMEOUT = timedelta(seconds=6)
TIMEOUTS = ("TemporalTimeout:StartToClose", "TemporalTimeout:Heartbeat")


def describe_call(plan: Runnable, limit: int) -> str:
    return code_span(f"{plan.tool} {show(plan.arguments)}", limit)


def retry_policy(plan: Runnable) -> RetryPolicy:
    retry = plan.retry
    return RetryPolicy(
        initial_interval=timedelta(seconds=retry.initial),
        backoff_coefficient=retry.backoff,
        maximum_interval=timedelta(seconds=retry.longest) if retry.longest else None,
        maximum_attempts=retry.attempts,
        non_retryable_error_types=retry.never + (TIMEOUTS if effect_of(plan) == "once" else ()),
    )


async def dispatch(
    request: ToolRequest, activity_id: str, claimed: Container[str]
) -> Json | Unreported:
    """The activity's reply, if it gives one."""
    while True:
        try:
            reply: Json = await _attempt(request, activity_id)
            return reply
        except exceptions.ActivityError as error:
            has_begun = activity_id in claimed and effect_of(request.call) == "once"
            if has_begun or not met_the_wrong_worker(error):
                return _unreported(request.call, error.cause, activity_id in claimed)
            # Another worker may have made some of the attempts.
            request = replace(request, doubt=effect_of(request.call) == "idempotent")
        except exceptions.FailureError as error:  # Local activities raise the cause itself.
            return _unreported(request.call, error, signalled=False)


async def _attempt(request: ToolRequest, activity_id: str) -> Any:
    plan, cancellation = request.call, workflow.ActivityCancellationType
    options: dict[str, Any] = {
        "activity_id": activity_id,
        "start_to_close_timeout": timedelta(seconds=effects.attempt_timeout(plan)),
        "retry_policy": retry_policy(plan),
        "summary": code_span(show(plan.arguments), 190),
    }
    reply: Any
    if plan.kind != "read":  # A late heartbeat must not make a healthy write unknown.
        options["cancellation_type"] = cancellation.WAIT_CANCELLATION_COMPLETED
        reply = await to_the_end(workflow.start_activity(plan.tool, dump(request), **options))
    elif plan.local:
        reply = await workflow.execute_local_activity(plan.tool, dump(request), **options)
    else:
        options["heartbeat_timeout"] = HEARTBEAT_TIMEOUT
        reply = await workflow.execute_activity(plan.tool, dump(request), **options)
    return reply


def _unreported(plan: Runnable, cause: BaseException | None, signalled: bool) -> Unreported:
    text = clip(getattr(cause, "message", str(cause)), 2000)
    match cause:
        case exceptions.TimeoutError():
            claimed = effects.was_claimed(cause.last_heartbeat_details, signalled)
            return Unreported("timeout", "the call timed out, or its worker stopped", claimed)
        case exceptions.CancelledError() if plan.kind == "read":
            raise asyncio.CancelledError
        case exceptions.CancelledError():
            return Unreported("cancelled", "the run was cancelled")
        case exceptions.ApplicationError():
            is_clean = cause.type == names.CLEAN_FAILURE
            return Unreported("clean" if is_clean else "other", text, untrusted=plan.untrusted)
    return Unreported("other", text)


async def look_up(request: ToolRequest, activity_id: str) -> Json | Unclear:
    """Ask the tool's `reconcile` function."""
    try:
        reply: Json = await execute(
            names.RECONCILE,
            dump(request),
            activity_id=activity_id,
            start_to_close_timeout=timedelta(seconds=effects.attempt_timeout(request.call)),
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=RetryPolicy(timedelta(seconds=0.5), maximum_attempts=5),
            summary=describe_call(request.call, 190),
        )
    except exceptions.ActivityError as error:
        cause = clip(getattr(error.cause, "message", ""), 500)
        return Unclear(effects.unknown(f"looking the effect up failed: {cause}"))
    return reply
