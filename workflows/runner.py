"""The runner of one call, whoever makes it. It carries out what `core/transitions.py` decides."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import assert_never

from temporalio import workflow

from onceward.core import approvals, budget, effects, entries, parsing, transitions
from onceward.core.entries import (
    Action,
    Approved,
    Ask,
    Attempted,
    Dispatch,
    Entry,
    Event,
    Judge,
    Judged,
    LookUp,
    Misplaced,
    NotFound,
    Pace,
    Paced,
    Recorded,
    Report,
    Reported,
    Stopped,
    Unreported,
)
from onceward.core.journal import CANCELLED
from onceward.core.messages import ToolMessage, observation
from onceward.core.payloads import ToolRequest
from onceward.core.plans import Delegation, Runnable, effect_of, own_risks
from onceward.core.risks import Risk, are_covered, as_text
from onceward.core.text import Json, clip, digest
from onceward.workflows.approvals import Ruling
from onceward.workflows.cancellation import check_cancelled, is_cancelled
from onceward.workflows.conversation import Conversation
from onceward.workflows.delegation import delegate
from onceward.workflows.dispatch import dispatch, look_up
from onceward.workflows.notes import count_call, record
from onceward.workflows.origin import Origin

TWIN = observation(
    "skipped", "Not run: this reply has an identical call, and only one of them runs."
)

# Takes a call's result, or what stands for it so far, and the reference to an activity's own.
Show = Callable[[ToolMessage, str | None], None]


class CallRunner:
    def __init__(
        self, conversation: Conversation, origin: Origin, call: str, plan: Runnable, show: Show
    ) -> None:
        self.conversation, self.state, self.origin = conversation, conversation.state, origin
        self.call, self.plan, self.show = call, plan, show
        self.id = f"{call}@{origin.request}" if origin.request else call
        self.entry = Entry(
            id="w" + digest(conversation.branch, self.id, length=11) if plan.kind != "read" else "",
            agent=origin.caller["agent"],
            request=origin.request,
            tainted=origin.tainted,
            **entries.describing(plan),
        )
        self.action: Action = Judge()
        self.asking: asyncio.Task[Ruling] | None = None
        self.edited = False
        self._looked_at = 0.0
        self._altered: list[Risk] = []
        self._activities = (f"{self.id}.{number}" for number in itertools.count(1))
        self._reported: tuple[ToolMessage | None, str | None] = (None, None)

    @property
    def has_ended(self) -> bool:
        return type(self.action) is Report

    @property
    def is_cleared_to_delegate(self) -> bool:
        """A sub-agent starts its own sub-agents. It asks only for the approval."""
        is_foreign = self.plan.kind == "delegation" and self.origin.request is not None
        return is_foreign and type(self.action) is Pace

    def screen(self, is_twin: bool) -> None:
        """End the call at once if it may not run, or need not."""
        if event := self._refusal(is_twin) or self._recorded():
            self._apply(event)

    def needs_approval(self) -> bool:
        judgement = self._judge()
        return type(judgement) is Judged and not are_covered(judgement.risks, None)

    def ask_early(self) -> None:
        if not self.has_ended and self.needs_approval():
            self._apply(self._judge())

    def approve(self, plan: Delegation) -> None:
        """The top run has had this delegation approved."""
        self.edited, self.plan = plan.arguments != self.plan.arguments, replace(plan, approval=None)

    async def run(self) -> None:
        try:
            while not (type(self.action) is Report or self.is_cleared_to_delegate):
                self._apply(await self._carry_out(self.action))
        except asyncio.CancelledError:
            if self.plan.kind == "write" and self.entry.stage in entries.IN_FLIGHT:
                self._apply(Stopped(CANCELLED))
            raise

    def _apply(self, event: Event) -> None:
        if self.plan.kind == "write":
            self.entry, self.action = self.state.journal.advance(
                self.entry, event, self.state.turns
            )
        else:
            self.entry, self.action = transitions.advance(self.entry, event)
        if type(self.action) is Ask:
            self.asking = asyncio.create_task(
                self.conversation.approvals.ask(
                    self.origin, self.id, self.plan, as_text(self.action.risks), self._is_moot
                )
            )
        elif type(self.action) is Report:
            self._report(self.action.result, event)

    async def _carry_out(self, action: Judge | Ask | Pace | Dispatch | LookUp) -> Event:
        match action:
            case Judge():
                await self.conversation.rewinds.catch_up()
                return self._judge()
            case Ask():
                return await self._await_decision()
            case Pace():
                return await self._pace()
            case Dispatch():
                return await self._dispatch()
            case LookUp(not_before):
                return await self._look_up(not_before)
        assert_never(action)

    def _judge(self) -> Event:
        plan, format1 = self.plan, self.conversation.format1
        if self.origin.withdrawn:
            return self._recorded() or Stopped(approvals.WITHDRAWN)
        own = [*own_risks(plan, self.origin.tainted), *self._altered]
        if plan.kind != "write":
            return Judged(tuple(own))
        if format1.applies():
            event = format1.judge(self.entry, plan, own)
        elif self._is_twin():
            return Stopped(TWIN)
        else:
            event = self.state.journal.judge(
                self.entry, plan, own, self.conversation.turn.since_turn
            )
        is_last_check = type(event) is Judged and self.entry.paced
        return Stopped(CANCELLED) if is_last_check and is_cancelled() else event

    def _recorded(self) -> Recorded | None:
        journal = self.state.journal
        recorded = journal.recorded(self.entry, self.plan) if self.plan.kind == "write" else None
        if recorded and self.origin.withdrawn:  # Nobody waits for it, so it uses up no other's.
            return (
                recorded if journal.entries[recorded.twin].request == self.origin.request else None
            )
        return recorded

    def _is_moot(self) -> bool:
        return self.origin.withdrawn or self._recorded() is not None

    async def _await_decision(self) -> Event:
        assert self.asking
        decision, plan, typed = await asyncio.shield(self.asking)
        format1, self.asking = self.conversation.format1, None
        if decision["verdict"] != "approved":
            await self.conversation.rewinds.catch_up()
            refusal = approvals.refusal(decision)
            if plan.kind == "write" and format1.applies():
                refusal = format1.refusal(plan, refusal)
            return self._recorded() or Stopped(refusal)
        if typed is None:
            return Approved()
        self.plan, self.edited = plan, True
        altered = approvals.is_altered(typed, plan.arguments) and not format1.applies()
        self._altered = [Risk("altered_edit", decision["id"])] if altered else []
        return Approved(plan)

    def _is_twin(self) -> bool:
        """An edit can make one."""
        return self.origin.written.get(self.plan.fingerprint, self.id) != self.id

    def _refusal(self, is_twin: bool) -> Stopped | None:
        is_write = effect_of(self.plan) != "read"
        if limit := budget.spent(self.state.left()):
            return Stopped(observation("skipped", f"Not run: {limit}."))
        if is_twin:
            return Stopped(TWIN)
        if is_write and self.state.read_only:
            text = "Error: this sub-agent was started to read only."
            return Stopped(observation("invalid", text))
        if is_write and self.state.journal.is_full():
            text = "Not run: too many effects have an unknown outcome."
            return Stopped(observation("skipped", text))
        return None

    async def _pace(self) -> Event:
        origin = self.origin
        if refusal := self._refusal(self._is_twin()):
            return refusal
        user, per_minute = origin.caller.get("user"), origin.policy.user_calls_per_minute
        if (
            user
            and per_minute
            and (text := await self.conversation.throttle.wait(user, per_minute))
        ):
            return Stopped(observation("skipped", text))
        check_cancelled()
        return Paced()

    async def _dispatch(self) -> Event:
        conversation, plan, origin = self.conversation, self.plan, self.origin
        if effect_of(plan) != "read":  # Until it ends, a terminated run must show it as unknown.
            origin.written[plan.fingerprint] = self.id
            self.show({**effects.unknown("the run was stopped"), "write": True}, None)
        async with conversation.slots:
            if plan.kind == "delegation":
                return Attempted(await delegate(conversation, origin, self.entry, plan, self.call))
            activity = next(self._activities)
            reply = await dispatch(self._request(), activity, conversation.claims)
        return self._attempted(reply, activity, workflow.time())

    async def _look_up(self, not_before: float | None) -> Event:
        """No branch rests on the clock. A query can make the SDK run ahead with a stale one."""
        if not_before is None:
            self._looked_at = workflow.time()
            is_old = self.entry.suspicion == "open" and self.conversation.format1.applies()
            began = self._looked_at if is_old else 0
        else:
            await workflow.sleep(max(not_before - self._looked_at, 0) + 0.01, summary="Settling")
            began = not_before
        activity = next(self._activities)
        return self._attempted(await look_up(self._request(), activity), activity, began)

    def _request(self) -> ToolRequest:
        entry, origin, state = self.entry, self.origin, self.state
        assert self.plan.kind != "delegation"
        if self.plan.kind == "read":
            key = digest(state.journal.scope, state.execution, self.id)
            return ToolRequest(origin.caller, self.plan, key, origin.inline)
        request = ToolRequest(origin.caller, self.plan, entry.key, origin.inline, state.execution)
        return replace(request, doubt=entry.doubt, workers=entry.workers)

    def _attempted(self, reply: Json | Reported | Unreported, activity: str, began: float) -> Event:
        outcome = reply
        if isinstance(outcome, dict):
            self.conversation.format1.observe(outcome)
            parsed = parsing.tool_reply(outcome)
            outcome = parsed.outcome
            if isinstance(outcome, Misplaced):
                self.conversation.rewinds.notice(outcome.execution)
            elif not isinstance(outcome, NotFound):
                self._reported = (outcome.result, parsed.ref)
        workers = tuple(self.conversation.claims.pop(activity, ()))
        return Attempted(outcome, began, workflow.time(), workers, is_cancelled())

    def _report(self, result: ToolMessage, event: Event) -> None:
        entry, plan = self.entry, self.plan
        if effect_of(plan) != "read" and entry.stage != "not_run":
            result["write"] = True
        if self.edited and entry.stage != "not_run":
            result = approvals.after_edit(plan, result)
        has_asked = plan.kind == "write" and entry.shown and type(event) is not Recorded
        if has_asked or (plan.kind == "delegation" and self.origin.was_warned):
            warned = self.state.with_unmatched(result, for_own_model=not self.origin.request)
            self.origin.was_warned |= warned is not result
            result = warned
        ref = self._reported[1] if result is self._reported[0] else None
        self.show(result, ref)
        if not ref:  # No activity's result says this.
            content = clip(result["content"], 1000)
            note = {"call": self.id, "outcome": result["outcome"], "result": content}
            twin = {"recorded": event.key} if type(event) is Recorded else {}
            record({"kind": "result", **note, **twin})
        if self.origin.policy.metered:
            count_call(plan.tool, result["outcome"])
