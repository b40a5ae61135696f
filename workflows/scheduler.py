"""The calls of one reply: which are asked for at once, which run together, and in what order."""

import asyncio
from collections.abc import Coroutine, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from onceward.core import sizes
from onceward.core.journal import CANCELLED
from onceward.core.messages import Message, ToolMessage, observation
from onceward.core.plans import Plan, batches, effect_of
from onceward.workflows.cancellation import check_cancelled
from onceward.workflows.conversation import Conversation
from onceward.workflows.notes import count_call
from onceward.workflows.origin import Origin
from onceward.workflows.runner import CallRunner


async def run_reply(conversation: Conversation, plans: Sequence[Plan]) -> list[Message]:
    """Give each call one result in the transcript, by position."""
    state, policy, first = (
        conversation.state,
        conversation.policy,
        len(conversation.state.transcript),
    )
    origin = Origin(
        conversation.id,
        state.caller,
        policy,
        # The model chose these calls before it could see any of their results.
        tainted=state.untrusted and policy.guard_untrusted,
        inline=sizes.inline_limit(len(plans), state.transcript_limit),
        shares=sum(plan.kind == "delegation" for plan in plans),
    )

    def show(position: int, result: ToolMessage, ref: str | None) -> None:
        conversation.transcript.put(first + position, result, ref)
        state.untrusted |= "untrusted" in result
        state.has_stored |= "stored" in result

    for _ in plans:  # These keep each call paired with a result, however the run ends.
        conversation.transcript.append(CANCELLED)
    check_cancelled()
    calls = []
    for position, plan in enumerate(plans):
        if plan.kind == "invalid":
            show(position, observation("invalid", f"Error: {plan.problem}"), None)
            if policy.metered:
                count_call("(invalid)", "invalid")
        else:
            call = f"{state.usage.steps}.{position + 1}"
            calls.append(CallRunner(conversation, origin, call, plan, partial(show, position)))
    screen(calls)
    if state.has_journal:
        await schedule(calls)
    else:
        await _with_the_parent(conversation, origin, [call for call in calls if not call.has_ended])
    return state.transcript[first:]


def screen(calls: list[CallRunner]) -> None:
    writes: set[str] = set()
    for call in calls:
        call.screen(is_twin=call.plan.fingerprint in writes)
        if effect_of(call.plan) != "read":
            writes.add(call.plan.fingerprint)


async def schedule(calls: list[CallRunner]) -> None:
    """All that need approval ask at once. Then neighbouring reads run together, a write alone."""
    for call in calls:
        call.ask_early()
    try:
        for batch in batches([call.plan for call in calls]):
            running = [calls[position].run() for position in batch if not calls[position].has_ended]
            await (running[0] if len(running) == 1 else _all(running))
            check_cancelled()
    except asyncio.CancelledError:
        asking = [call.asking for call in calls if call.asking]
        for task in asking:
            task.cancel()
        await asyncio.gather(*asking, return_exceptions=True)
        raise


async def _all(calls: list[Coroutine[Any, Any, None]]) -> None:
    """Wait for every call, also after a cancellation, so that each can record how it ended."""
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


async def _with_the_parent(
    conversation: Conversation, origin: Origin, calls: list[CallRunner]
) -> None:
    """A sub-agent runs its plain reads and its own sub-agents. The rest is the top run's."""

    def needs_the_parent(call: CallRunner) -> bool:
        return call.plan.kind == "write" or call.needs_approval()

    if not any(map(needs_the_parent, calls)):
        return await schedule(calls)
    for delegates, group in groupby(calls, lambda call: call.plan.kind == "delegation"):
        own = list(group)
        if sent := [call for call in own if needs_the_parent(call)]:
            # Reads go along, so that they keep their place between writes.
            answered = await _request(conversation, origin, sent if delegates else own)
            own = [call for call in own if call.call not in answered]
        await schedule(own)
    return None


async def _request(conversation: Conversation, origin: Origin, calls: list[CallRunner]) -> set[str]:
    """Gives the calls that have their result. A delegation gets only its approval."""
    state, by_id = conversation.state, {call.call: call for call in calls}
    plans = [call.plan for call in calls]
    reply = await conversation.parent.request(origin, list(by_id), plans, state.seen)
    if reply:
        state.seen = reply.seen
        for call, plan in reply.approved:
            by_id.pop(call).approve(plan)
        for call, runner in by_id.items():
            runner.show(reply.results[call], None)
    conversation.parent.check_owned()
    check_cancelled()
    return set(by_id)
