"""Asking the model, and keeping the transcript and the history small enough to go on."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from onceward.core import budget, names, parsing, sizes
from onceward.core.payloads import (
    DEFAULT_MODEL_TIMEOUT,
    Calls,
    Mistake,
    ModelRequest,
    Overflow,
    Said,
    Shrunk,
)
from onceward.core.records import dump
from onceward.workflows.cancellation import check_cancelled
from onceward.workflows.conversation import Conversation
from onceward.workflows.dispatch import HEARTBEAT_TIMEOUT
from onceward.workflows.workers import execute

FIRST_TRIES = RetryPolicy(maximum_attempts=3)
# At least 14 minutes. Counted in attempts, so that time without a worker uses none of it.
OUTAGE = RetryPolicy(maximum_attempts=60, maximum_interval=timedelta(seconds=15))


async def ask(conversation: Conversation, closing: str | None) -> Said:
    """One model call. Its message joins the transcript, and its cost the budget."""
    state, turn = conversation.state, conversation.turn
    request = _request(conversation, closing=bool(closing), first=not turn.has_policy)
    try:
        raw = await _with_patience(conversation, names.ASK_MODEL, request)
    except ApplicationError as error:
        if not closing:
            raise
        return Mistake(error.message)  # The work is done, and can be reported without the model.
    conversation.format1.observe(raw, from_model=True)
    reply = parsing.model_reply(raw)
    said, conversation.has_replied = reply.said, True
    if reply.misplaced:  # A reset to an execution's first task does not show in the seed.
        conversation.rewinds.notice()
    await conversation.rewinds.catch_up()
    if reply.policy:
        state.policy, state.transcript_limit = reply.policy, reply.policy.transcript_limit
        state.caller["agent"], turn.has_policy = reply.policy.agent, True
    if reply.trace:
        state.caller["trace"] = reply.trace
    turn.model = reply.model
    if reply.crowded or isinstance(said, Overflow):
        state.transcript_limit = min(state.transcript_limit, conversation.transcript.size * 4 // 5)
    if isinstance(said, Overflow):
        turn.overflows += 1
        if turn.overflows > budget.MAX_OVERFLOWS:
            message = f"The request does not fit the model, even shortened: {said.problem}"
            raise ApplicationError(message, type="ContextOverflow")
        return said
    turn.steps, turn.overflows = turn.steps + 1, 0
    if isinstance(said, Calls):
        turn.corrections = 0
    state.charge(reply.spend, steps=1)
    if said.message:
        conversation.transcript.append(said.message, reply.ref)
    return said


async def keep_in_bounds(conversation: Conversation) -> None:
    """Between steps nothing is outstanding, so this is where a run may continue as new."""
    state, transcript = conversation.state, conversation.transcript
    if transcript.size > state.transcript_limit:
        request = _request(conversation, shrink_to=state.transcript_limit)
        shrunk: Shrunk = await _with_patience(conversation, names.SHRINK, request)
        transcript.rewrite(shrunk["transcript"])
        state.has_stored = any("stored" in message for message in state.transcript)
        if shrunk["usage"]:
            state.charge(shrunk["usage"], steps=0)
        # What cannot shrink, such as a long request, must not cause another try at each step.
        needed = max(state.transcript_limit, transcript.size * 5 // 4)
        state.transcript_limit = min(sizes.TRANSCRIPT, needed)
    await conversation.rewinds.catch_up()
    conversation.parent.check_owned()
    check_cancelled()
    conversation.continue_if_due()


def _request(conversation: Conversation, **options: Any) -> ModelRequest:
    state, turn = conversation.state, conversation.turn
    # Later in an execution, a reset shows in the seed.
    is_watchful = state.has_journal and not conversation.has_replied
    return ModelRequest(
        state.caller,
        conversation.transcript.excerpt(),
        state.usage.steps + 1,
        state.execution if is_watchful else "",
        stream=state.stream,
        chat=state.chat,
        stored=state.has_stored,
        model=turn.model,
        **options,
    )


async def _with_patience(conversation: Conversation, activity: str, request: ModelRequest) -> Any:
    """A few quick attempts, then a long retry that `status` can report and a fallback can take."""
    policy = conversation.state.policy
    timeout = timedelta(seconds=policy.model_timeout if policy else DEFAULT_MODEL_TIMEOUT)
    try:
        while True:
            check_cancelled()
            try:
                return await execute(
                    activity,
                    dump(request),
                    start_to_close_timeout=timeout * 4,  # The activity keeps the real limit.
                    heartbeat_timeout=HEARTBEAT_TIMEOUT,
                    retry_policy=OUTAGE if request.outage else FIRST_TRIES,
                )
            except ActivityError as error:
                check_cancelled()
                cause = error.cause
                reason = getattr(cause, "message", error.message)
                failure = cause if isinstance(cause, ApplicationError) else None
                if request.outage or (failure and failure.non_retryable):
                    kind = failure.type if failure else names.MODEL_UNAVAILABLE
                    raise ApplicationError(reason, type=kind) from None
                conversation.retrying, request = reason, replace(request, outage=True)
                if failure and failure.next_retry_delay:
                    await workflow.sleep(failure.next_retry_delay, summary="Retry-After")
    finally:
        conversation.retrying = None
