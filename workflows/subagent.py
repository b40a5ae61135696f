"""Running another agent as a child workflow, on the parent's budget and ledger."""

import asyncio
from dataclasses import replace
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ChildWorkflowError

from onceward.core import effects, names
from onceward.core.effects import Ledger
from onceward.core.messages import observation
from onceward.core.payloads import Plan, ToolReply
from onceward.core.state import MAX_SUBAGENT_DEPTH, Queued, State
from onceward.core.text import Json, code_span, head, size_of
from onceward.workflows.conversation import Conversation
from onceward.workflows.dispatch import to_the_end


async def delegate(
    conversation: Conversation, plan: Plan, call: str, shares: int, inline: int
) -> ToolReply:
    state, ledger = conversation.state, conversation.state.ledger
    if state.depth >= MAX_SUBAGENT_DEPTH:
        text = f"Error: sub-agents may be nested at most {MAX_SUBAGENT_DEPTH} deep."
        return {"message": observation("invalid", text)}
    # A child that can write runs alone, so it can borrow the ledger and hand it back.
    writes = plan["effect"] != "read"
    child = State(
        {**state.caller, "agent": plan["subagent"]},
        replace(ledger) if writes else Ledger(ledger.scope, untrusted=ledger.untrusted),
        conversation.current_run(),
        inbox=[Queued(plan["arguments"]["request"])],
        depth=state.depth + 1,
        read_only=not writes,
        allowance=state.left(shares),
    )
    start = {"resume": child.dump()}
    child_id = f"{workflow.info().workflow_id[:200]}/{call}-{workflow.uuid4().hex[:8]}"
    conversation.approvals.children.add(child_id)
    if writes:
        ledger.begin(plan)
    try:
        result = await _run_child(start, child_id, plan)
    except (ChildWorkflowError, asyncio.CancelledError):
        conversation.approvals.forget(child_id)
        if not writes:
            return {"message": observation("error", "Error: the sub-agent was stopped.")}
        ledger.abandon(workflow.time())
        return {"message": {**effects.unknown("the sub-agent was stopped"), "write": True}}
    conversation.approvals.forget(child_id)
    state.charge(result["usage"], result["usage"]["steps"])
    text = result["answer"]
    if writes:
        news = [effect for effect in result["unknown_effects"] if effect not in ledger.unknown]
        text += "".join(f"\nOutcome unknown: its call of {effect['tool']}." for effect in news)
        vars(ledger).update(result["ledger"])
    ledger.untrusted |= result["ledger"]["untrusted"]
    reply = await _fit(state, text, inline)
    if result["status"] == "failed":
        reply["message"].update({"outcome": "error", "content": f"Error: {head(text, inline)}"})
    if writes:
        reply["message"]["write"] = True
    return reply


async def _run_child(start: Json, child_id: str, plan: Plan) -> Json:
    running = asyncio.ensure_future(
        workflow.execute_child_workflow(
            names.WORKFLOW,
            start,
            id=child_id,
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
            static_summary=code_span(plan["arguments"]["request"], 190),
        )
    )
    result: Json = await to_the_end(running)
    return result


async def _fit(state: State, text: str, inline: int) -> ToolReply:
    if size_of(text) > inline:
        try:
            reply: ToolReply = await workflow.execute_activity(
                names.STORE,
                {"caller": state.caller, "text": text, "inline": inline},
                start_to_close_timeout=timedelta(seconds=30),
                retry_policy=RetryPolicy(maximum_attempts=3),
            )
            return reply
        except ActivityError:
            text = head(text, inline) + " [cut off]"
    return {"message": observation("ok", text)}
