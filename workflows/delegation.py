"""Running another agent as a child workflow, on its parent's budget."""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import ActivityError, ChildWorkflowError, WorkflowAlreadyStartedError

from onceward.core import names
from onceward.core.entries import Entry, Failed, Succeeded, Unclear
from onceward.core.journal import Journal
from onceward.core.messages import ToolMessage, observation
from onceward.core.plans import Delegation
from onceward.core.state import MAX_SUBAGENT_DEPTH, Queued, State
from onceward.core.text import Json, code_span, head, size_of
from onceward.workflows.cancellation import check_cancelled, to_the_end
from onceward.workflows.children import Child
from onceward.workflows.conversation import Conversation
from onceward.workflows.origin import Origin
from onceward.workflows.workers import execute

MAX_LISTED = 50


async def delegate(
    conversation: Conversation, origin: Origin, entry: Entry, plan: Delegation, call: str
) -> Succeeded | Failed | Unclear:
    state, format1 = conversation.state, conversation.format1
    if state.depth >= MAX_SUBAGENT_DEPTH:
        text = f"Error: sub-agents may be nested at most {MAX_SUBAGENT_DEPTH} deep."
        return Failed(observation("invalid", text))
    if borrows := format1.applies() and plan.writes:
        format1.lend()
    while True:
        try:
            child, result = await _run_child(conversation, origin, plan, call)
            break
        except WorkflowAlreadyStartedError:
            # A signal that a reset delivers is handled before the seed changes, so the id can be
            # that of a sub-agent on the abandoned branch.
            if format1.applies():
                raise
            check_cancelled()
    origin.was_warned |= child.was_warned
    has_answered = result is not None and result["status"] != "failed"
    if borrows and result is None:
        return Unclear(format1.lose(entry))
    handed_back = (result.get("subagent") or result["ledger"]) if result else {}
    await _settle(conversation, child, handed_back.get("seen") if has_answered else state.seen)
    if result is None:
        return Failed(_lost(conversation, origin, child, "the sub-agent was stopped."))
    if borrows:
        format1.take_back(result)
    state.charge(result["usage"], result["usage"]["steps"])
    state.untrusted |= handed_back["untrusted"]
    unknown = [made for made, outcome in child.writes if outcome == "unknown"]
    text = result["answer"] + "".join(f"\nOutcome unknown: its call {made}." for made in unknown)
    answer = await _fit(state, text, origin.inline)
    if has_answered:
        return Succeeded(answer)
    return Failed(_lost(conversation, origin, child, head(result["answer"], origin.inline // 2)))


async def _run_child(
    conversation: Conversation, origin: Origin, plan: Delegation, call: str
) -> tuple[Child, Json | None]:
    state, request = conversation.state, plan.arguments["request"]
    start = State(
        {**state.caller, "agent": plan.agent},
        Journal(state.journal.scope),
        state.conversation,
        state.execution,
        untrusted=state.untrusted,
        inbox=[Queued(request)],
        depth=state.depth + 1,
        read_only=not plan.writes,
        allowance=state.left(1 if plan.writes else origin.shares),
        parent_branch=conversation.branch,
        seen=state.seen,
    )
    child_id = f"{conversation.id[:200]}/{call}-{workflow.uuid4().hex[:8]}"
    starting = workflow.execute_child_workflow(
        names.WORKFLOW,
        {"resume": start.dump()},
        id=child_id,
        id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
        parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        static_summary=code_span(request, 190),
    )
    running = asyncio.ensure_future(starting)
    child = conversation.children.running[child_id] = Child(running)
    try:
        result: Json | None = await to_the_end(running, shield=child.shield)
    except (ChildWorkflowError, asyncio.CancelledError):
        result = None
    except WorkflowAlreadyStartedError:
        conversation.children.running.pop(child_id).withdraw()
        raise
    conversation.format1.forget(child_id)
    del conversation.children.running[child_id]
    return child, result


async def _settle(conversation: Conversation, child: Child, seen: str | None) -> None:
    """Let its write in flight end, and take into account what it did not live to report."""
    state = conversation.state
    if child.active:
        child.withdraw()
        ended = asyncio.ensure_future(workflow.wait_condition(lambda: not child.active))
        await to_the_end(ended, cancel=False)
    if not state.has_journal:
        state.seen = seen if child.links else state.seen
    elif child.links:
        await conversation.rewinds.catch_up()
        align(conversation, child, seen)
        state.journal.release(child.links, state.turns)


def align(conversation: Conversation, child: Child, seen: str | None) -> None:
    """What a sub-agent does not remember is abandoned: it was reset, or it is lost."""
    state, remembered = conversation.state, child.remembered(seen)
    state.journal.adopt(remembered, state.turns)
    child.forgotten += state.journal.abandon(child.links.keys() - remembered, state.turns)


def _lost(conversation: Conversation, origin: Origin, child: Child, reason: str) -> ToolMessage:
    made = [f"- {call}: {outcome}" for call, outcome in child.writes]
    if len(made) > MAX_LISTED:
        made[MAX_LISTED:] = [f"- and {len(made) - MAX_LISTED} more, which the audit lists"]
    journal = conversation.state.journal
    journal.tell(child.forgotten)
    origin.was_warned |= any(not entry.told for entry in journal.unmatched())
    lines = [
        f"Error: {reason}",
        *(["Its writes so far, and how they ended:", *made] if made else []),
    ]
    result = observation("error", "\n".join(lines))
    if child.tainted:
        result["untrusted"] = True
    return result


async def _fit(state: State, text: str, inline: int) -> ToolMessage:
    if size_of(text) > inline:
        try:
            stored = await execute(
                names.STORE,
                {"caller": state.caller, "text": text, "inline": inline},
                start_to_close_timeout=timedelta(seconds=30),
                retry_policy=RetryPolicy(maximum_attempts=3),
            )
            message: ToolMessage = stored["message"]
            return message
        except ActivityError:
            text = head(text, inline) + " [cut off]"
    return observation("ok", text)
