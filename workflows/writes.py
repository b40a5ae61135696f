"""Seeing one write through to an outcome, without ever repeating it blindly."""

from collections.abc import Iterator

from temporalio import workflow

from onceward.core import effects
from onceward.core.messages import observation
from onceward.core.payloads import ToolReply, ToolRequest
from onceward.workflows.cancellation import is_cancelled
from onceward.workflows.conversation import Conversation
from onceward.workflows.dispatch import dispatch, look_up


async def write(
    conversation: Conversation, request: ToolRequest, ids: Iterator[str], approved_in: str | None
) -> ToolReply:
    """The outcome is "reset" if the call did not run and needs a fresh approval."""
    plan, state, ledger = request["plan"], conversation.state, conversation.state.ledger
    timeout, reruns = effects.attempt_timeout(plan), 0
    check_first = plan["effect"] == "once" and "reconcile" in plan
    for _ in range(effects.MAX_DISPATCHES):
        # A reset can fall into any wait, so these checks come last before the dispatch.
        if ledger.needs_fresh_approval(plan) and approved_in != state.run:
            return {"message": observation("reset", "")}
        if check_first and ledger.reset_at is not None:
            asked_in = state.run
            reply = await _reconcile(request, ids, ledger.reset_at + timeout)
            if reply["message"]["outcome"] != "absent":
                return reply
            if asked_in != state.run:
                continue
        if is_cancelled():
            return {"message": observation("cancelled", "Not run: the run was cancelled.")}
        request = {**request, "run": conversation.current_run()}
        if ledger.in_doubt(plan):
            request["doubt"] = True
        reply = await dispatch(request, next(ids), conversation.claims)
        match reply["message"]["outcome"]:
            case "unstarted":
                continue
            case "reset":
                state.seen_in(reply["run"], workflow.time())
            case "unknown" if "reconcile" in plan:
                deadline = workflow.time() + reply.get("remaining", 0)
                found = await _reconcile(request, ids, None if "running" in reply else deadline)
                if found["message"]["outcome"] != "absent":
                    return found
                if (reruns := reruns + 1) > effects.MAX_RERUNS:
                    text = "Error: the call failed each time, and a look-up shows no effect."
                    return {"message": observation("error", text)}
            case _:
                return reply
    return {"message": observation("error", "Error: the call could not be started.")}


async def _reconcile(request: ToolRequest, ids: Iterator[str], deadline: float | None) -> ToolReply:
    """A found effect is believed at once; an absent one only when no attempt can still land."""
    while True:
        asked_at = workflow.time()
        reply = await look_up(request, next(ids))
        if reply["message"]["outcome"] != "absent":
            return reply
        if deadline is None or is_cancelled():
            return {"message": effects.unknown("no effect was found, but it may still land")}
        settled_at = deadline + effects.SETTLING_DELAY
        if asked_at >= settled_at:
            return reply
        await workflow.sleep(max(settled_at - workflow.time(), 0) + 0.01, summary="Settling")
