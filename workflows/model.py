"""Asking the model, and keeping the transcript and the history small enough to go on."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from onceward.core import budget, names, sizes
from onceward.core.payloads import (
    DEFAULT_MODEL_TIMEOUT,
    NOTHING_SPENT,
    ModelReply,
    ModelRequest,
    Shrunk,
)
from onceward.workflows.cancellation import check_cancelled
from onceward.workflows.conversation import Conversation
from onceward.workflows.dispatch import HEARTBEAT_TIMEOUT

FIRST_TRIES = RetryPolicy(maximum_attempts=3)
# At least 14 minutes. Counted in attempts, so that time without a worker uses none of it.
OUTAGE = RetryPolicy(maximum_attempts=60, maximum_interval=timedelta(seconds=15))


async def ask(conversation: Conversation, closing: str | None) -> ModelReply:
    """One model call. Its message joins the transcript, and its cost the budget."""
    state, turn = conversation.state, conversation.turn
    request = _request(conversation)
    if closing:
        request["closing"] = True
    if not turn.has_policy:
        request["first"] = True
    try:
        reply: ModelReply = await _with_patience(conversation, names.ASK_MODEL, request)
    except ApplicationError as error:
        if not closing:
            raise
        # The work is done, and can be reported without the model.
        return {"kind": "correct", "usage": NOTHING_SPENT, "problem": error.message}
    if "policy" in reply:
        state.policy, state.room, turn.has_policy = reply["policy"], reply["policy"]["room"], True
        state.caller["agent"] = reply["policy"]["agent"]
        if not conversation.noticed_reset():  # The seed gives no sign in the first task.
            state.seen_in(reply["run"], workflow.time())
    if "trace" in reply:
        state.caller["trace"] = reply["trace"]
    turn.model = reply.get("model", 0)
    if "crowded" in reply or reply["kind"] == "overflow":
        state.room = min(state.room, conversation.transcript.size * 4 // 5)
    if reply["kind"] == "overflow":
        turn.overflows += 1
        if turn.overflows > budget.MAX_OVERFLOWS:
            message = f"The request does not fit the model, even shortened: {reply['problem']}"
            raise ApplicationError(message, type="ContextOverflow")
        return reply
    turn.steps, turn.overflows = turn.steps + 1, 0
    if reply["kind"] == "calls":
        turn.corrections = 0
    state.charge(reply["usage"], steps=1)
    if "message" in reply:
        conversation.transcript.append(reply["message"], reply.get("ref"))
    return reply


async def keep_in_bounds(conversation: Conversation) -> None:
    """Between steps nothing is outstanding, so this is where a run may continue as new."""
    state, transcript = conversation.state, conversation.transcript
    if transcript.size > state.room:
        request = _request(conversation)
        request["room"] = state.room
        shrunk: Shrunk = await _with_patience(conversation, names.SHRINK, request)
        transcript.rewrite(shrunk["transcript"])
        state.has_stored = any("stored" in message for message in state.transcript)
        if shrunk["usage"]:
            state.charge(shrunk["usage"], steps=0)
        # What cannot shrink, such as a long request, must not cause another try at each step.
        state.room = min(sizes.TRANSCRIPT, max(state.room, transcript.size * 5 // 4))
    check_cancelled()
    if workflow.info().is_continue_as_new_suggested() and conversation.has_asked:
        conversation.continue_as_new()
    conversation.has_asked = True


def _request(conversation: Conversation) -> ModelRequest:
    state = conversation.state
    request: ModelRequest = {
        "caller": state.caller,
        "transcript": conversation.transcript.excerpt(),
        "step": state.usage.steps + 1,
    }
    if state.stream:
        request["stream"] = True
    if state.chat:
        request["chat"] = True
    if state.has_stored:
        request["stored"] = True
    if conversation.turn.model:
        request["model"] = conversation.turn.model
    return request


async def _with_patience(conversation: Conversation, activity: str, request: ModelRequest) -> Any:
    """A few quick attempts, then a long retry that `status` can report and a fallback can take."""
    policy = conversation.state.policy
    timeout = timedelta(seconds=policy["model_timeout"] if policy else DEFAULT_MODEL_TIMEOUT)
    try:
        while True:
            check_cancelled()
            try:
                return await workflow.execute_activity(
                    activity,
                    request,
                    start_to_close_timeout=timeout * 4,  # The activity keeps the real limit.
                    heartbeat_timeout=HEARTBEAT_TIMEOUT,
                    retry_policy=OUTAGE if "outage" in request else FIRST_TRIES,
                )
            except ActivityError as error:
                check_cancelled()
                cause = error.cause
                reason = getattr(cause, "message", error.message)
                failure = cause if isinstance(cause, ApplicationError) else None
                if "outage" in request or (failure and failure.non_retryable):
                    kind = failure.type if failure else names.MODEL_UNAVAILABLE
                    raise ApplicationError(reason, type=kind) from None
                conversation.retrying, request["outage"] = reason, True
                if failure and failure.next_retry_delay:
                    await workflow.sleep(failure.next_retry_delay, summary="Retry-After")
    finally:
        conversation.retrying = None
