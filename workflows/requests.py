"""Serving a sub-agent's request: the top run makes the calls, and a run in between passes it on."""

import asyncio
import contextlib
from functools import partial

from temporalio import workflow

from onceward.core import approvals, names
from onceward.core.journal import CANCELLED
from onceward.core.messages import ToolMessage, observation
from onceward.core.payloads import Disowned, Reminder, Request, Results, Rewound, ToParent
from onceward.core.plans import Delegation, Write
from onceward.core.records import dump
from onceward.core.text import clip, show
from onceward.workflows import scheduler
from onceward.workflows.background import deliver
from onceward.workflows.cancellation import is_cancelled
from onceward.workflows.children import Child
from onceward.workflows.conversation import Conversation
from onceward.workflows.delegation import align
from onceward.workflows.origin import Origin
from onceward.workflows.runner import CallRunner

TOO_LONG = observation(
    "skipped", "Not run: this sub-agent has made too many calls. Report what is done, and stop."
)


async def serve(conversation: Conversation, request: ToParent) -> None:
    child = conversation.children.running.get(request.sender)
    if child is None:
        return conversation.children.tell(request.sender, Disowned())
    if isinstance(request, Reminder):
        if request.withdraws and request.id in child.active:
            child.active[request.id].withdrawn = True
        return None
    if request.id in child.links:  # Its sender was reset, and asks anew once it notices.
        return None
    child.links[request.id] = request.after
    if request.branch != conversation.branch:  # A reset delivers answered requests again.
        return conversation.children.tell(request.sender, Rewound(conversation.branch))
    origin = await _take_turn(child, request)
    results = await _results(conversation, child, request, origin)
    for call, plan in zip(request.calls, request.plans, strict=True):
        # What is skipped now may have run before a reset delivered the request again.
        if isinstance(plan, Write) and results.results[call]["outcome"] != "skipped":
            made = f"{plan.tool} {clip(show(plan.arguments), 300)}"
            child.writes.append((made, results.results[call]["outcome"]))
            child.tainted |= request.tainted
    child.was_warned |= origin.was_warned
    if request.branch == conversation.branch:
        await deliver(request.sender, names.TO_CHILD_SIGNAL, dump(results))
    del child.active[request.id]
    return None


async def _take_turn(child: Child, request: Request) -> Origin:
    """A request replaces an earlier one whose sender has been reset, or lost."""
    writes = any(isinstance(plan, Write) for plan in request.plans)
    origin = Origin(
        request.run,
        request.caller,
        request.policy,
        request.tainted,
        request.inline,
        request=request.id,
        writes=writes,
    )
    earlier = [o for o in child.active.values() if o.run == origin.run or (o.writes and writes)]
    child.active[request.id] = origin
    for other in earlier:
        other.withdrawn = True
    await workflow.wait_condition(lambda: not any(o.request in child.active for o in earlier))
    return origin


async def _results(
    conversation: Conversation, child: Child, request: Request, origin: Origin
) -> Results:
    def none(result: ToolMessage) -> Results:
        return Results(request.id, request.run, dict.fromkeys(request.calls, result), request.after)

    if origin.withdrawn:
        return none(approvals.WITHDRAWN)
    if conversation.is_nearly_full():  # A run cannot continue as new while it has a sub-agent.
        return none(TOO_LONG)
    if not conversation.state.has_journal:
        reply = await conversation.parent.request(
            origin, request.calls, request.plans, request.after
        )
        if reply:
            return Results(request.id, request.run, reply.results, reply.seen, reply.approved)
        return none(approvals.WITHDRAWN)
    results = dict.fromkeys(request.calls, CANCELLED)
    calls = [
        CallRunner(conversation, origin, call, plan, partial(_keep, results, call))
        for call, plan in zip(request.calls, request.plans, strict=True)
    ]

    async def make_calls() -> None:
        await conversation.rewinds.catch_up()
        if origin.writes:
            align(conversation, child, request.after)
        scheduler.screen(calls)
        await scheduler.schedule(calls)

    # The SDK tells only the run's main task of a cancellation.
    making = asyncio.create_task(make_calls())
    await workflow.wait_condition(lambda: making.done() or is_cancelled())
    making.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await making
    approved = tuple(
        (call.call, call.plan)
        for call in calls
        if call.is_cleared_to_delegate and isinstance(call.plan, Delegation)
    )
    seen = request.id if origin.writes else request.after
    return Results(request.id, request.run, results, seen, approved)


def _keep(results: dict[str, ToolMessage], call: str, result: ToolMessage, ref: object) -> None:
    results[call] = result
