"""Running one call as an activity, with the timeouts and retries that its effect class allows."""

import asyncio
from collections.abc import Container
from datetime import timedelta
from typing import TypeVar

from temporalio import exceptions, workflow
from temporalio.common import RetryPolicy

from onceward.core import effects, names
from onceward.core.messages import observation
from onceward.core.payloads import Plan, Retry, ToolReply, ToolRequest
from onceward.core.text import clip, code_span, show
from onceward.workflows.cancellation import is_cancelled

T = TypeVar("T")

HEARTBEAT_TIMEOUT = timedelta(seconds=6)
DEFAULT_RETRY: Retry = {"initial": 0.5, "backoff": 2, "longest": 8, "attempts": 5, "never": []}
TIMEOUTS = ["TemporalTimeout:StartToClose", "TemporalTimeout:Heartbeat"]


def describe_call(plan: Plan, limit: int) -> str:
    return code_span(f"{plan['tool']} {show(plan['arguments'])}", limit)


def retry_policy(plan: Plan) -> RetryPolicy:
    retry = plan.get("retry", DEFAULT_RETRY)
    return RetryPolicy(
        initial_interval=timedelta(seconds=retry["initial"]),
        backoff_coefficient=retry["backoff"],
        maximum_interval=timedelta(seconds=retry["longest"]) if retry["longest"] else None,
        maximum_attempts=retry["attempts"],
        non_retryable_error_types=retry["never"] + (TIMEOUTS if plan["effect"] == "once" else []),
    )


async def dispatch(
    request: ToolRequest, activity_id: str, claims: Container[str] = ()
) -> ToolReply:
    plan = request["plan"]
    timeout = timedelta(seconds=effects.attempt_timeout(plan))
    summary = code_span(show(plan["arguments"]), 190)
    try:
        if "local" in plan:
            reply: ToolReply = await workflow.execute_local_activity(
                plan["tool"],
                request,
                activity_id=activity_id,
                start_to_close_timeout=timeout,
                retry_policy=retry_policy(plan),
                summary=summary,
            )
            return reply
        is_read = plan["effect"] == "read"
        cancellation = workflow.ActivityCancellationType
        handle: workflow.ActivityHandle[ToolReply] = workflow.start_activity(
            plan["tool"],
            request,
            activity_id=activity_id,
            start_to_close_timeout=timeout,
            # A late heartbeat must not make a healthy write unknown.
            heartbeat_timeout=HEARTBEAT_TIMEOUT if is_read else None,
            retry_policy=retry_policy(plan),
            cancellation_type=(
                cancellation.TRY_CANCEL if is_read else cancellation.WAIT_CANCELLATION_COMPLETED
            ),
            summary=summary,
        )
        return await (handle if is_read else to_the_end(handle))
    except exceptions.ActivityError as error:
        return _failed(request, error.cause, activity_id in claims)
    except exceptions.FailureError as error:  # Local activities raise the cause itself.
        return _failed(request, error, signalled=False)


async def to_the_end(write: asyncio.Future[T]) -> T:
    """Cancelling a run stops a write's further attempts, and waits for the one under way."""
    try:
        return await asyncio.shield(write)
    except asyncio.CancelledError:
        if not is_cancelled():  # The worker is evicting the run.
            raise
        await asyncio.sleep(0)  # A result that came with the cancellation lands first.
        write.cancel()
        return await write


def _failed(request: ToolRequest, cause: BaseException | None, signalled: bool) -> ToolReply:
    effect = request["plan"]["effect"]
    failure: effects.Failure = "other"
    claimed = False
    text = clip(getattr(cause, "message", str(cause)), 2000)
    if isinstance(cause, exceptions.TimeoutError):
        failure, text = "timeout", "the call timed out, or its worker stopped"
        claimed = effects.was_claimed(cause.last_heartbeat_details, signalled)
    elif isinstance(cause, exceptions.CancelledError):
        if effect == "read":
            raise asyncio.CancelledError
        failure, text = "cancelled", "the run was cancelled"
    elif isinstance(cause, exceptions.ApplicationError) and cause.type == names.CLEAN_FAILURE:
        failure = "clean"
    outcome = effects.after_failure(effect, failure, claimed, "doubt" in request)
    message = (
        effects.unknown(text) if outcome == "unknown" else observation(outcome, f"Error: {text}")
    )
    if "untrusted" in request["plan"] and isinstance(cause, exceptions.ApplicationError):
        message["untrusted"] = True  # An exception can quote a page.
    return {"message": message}


async def look_up(request: ToolRequest, activity_id: str) -> ToolReply:
    """Ask the tool's `reconcile` function: the outcome is ok, absent or unknown."""
    plan = request["plan"]
    try:
        reply: ToolReply = await workflow.execute_activity(
            names.RECONCILE,
            request,
            activity_id=activity_id,
            start_to_close_timeout=timedelta(seconds=effects.attempt_timeout(plan)),
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=RetryPolicy(timedelta(seconds=0.5), maximum_attempts=5),
            summary=describe_call(plan, 190),
        )
    except exceptions.ActivityError as error:
        cause = clip(getattr(error.cause, "message", ""), 500)
        return {"message": effects.unknown(f"looking the effect up failed: {cause}")}
    return reply
