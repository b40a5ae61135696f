"""Taking the calls of one reply through budget, approval and rate limit, to one result each."""

import asyncio
import itertools
from collections.abc import Coroutine, Iterator
from typing import Any

from temporalio import workflow

from onceward.core import approvals, budget, effects, sizes, wire
from onceward.core.messages import Message, observation
from onceward.core.payloads import Plan, ToolReply, ToolRequest
from onceward.core.text import clip, digest
from onceward.workflows.approvals import record
from onceward.workflows.cancellation import check_cancelled
from onceward.workflows.conversation import Conversation
from onceward.workflows.dispatch import dispatch
from onceward.workflows.subagent import delegate
from onceward.workflows.writes import write

# All activities that start together share one gRPC message of at most 4 MB.
MAX_PARALLEL = 100
NOT_RUN = observation("cancelled", "Not run: the run was cancelled.")
TWIN = observation(
    "skipped", "Not run: this reply has an identical call, and only one of them runs."
)

Answered = tuple[wire.Decision, Plan, effects.Clearance]


class Step:
    def __init__(self, conversation: Conversation, plans: list[Plan]) -> None:
        self.conversation, self.state, self.plans = conversation, conversation.state, plans
        self.number = self.state.usage.steps
        self.first = len(self.state.transcript)
        self.inline = sizes.inline_limit(len(plans), self.state.room)
        # The model chose these calls before it could see any of their results.
        self.tainted = self.state.ledger.untrusted and conversation.policy["guard_untrusted"]
        self.asking: dict[int, asyncio.Task[Answered]] = {}
        self.written: set[str] = set()
        self.slots = asyncio.Semaphore(MAX_PARALLEL)

    async def run(self) -> list[Message]:
        # Placeholders keep each call paired with a result, however the run ends.
        for _ in self.plans:
            self.conversation.transcript.append(NOT_RUN)
        check_cancelled()
        refused = self._refuse_or_ask()
        try:
            for batch in effects.batches(self.plans):
                calls = [self._settle(position) for position in batch if position not in refused]
                await (calls[0] if len(calls) == 1 else _all(calls))
                check_cancelled()
        except asyncio.CancelledError:
            for task in self.asking.values():
                task.cancel()
            await asyncio.gather(*self.asking.values(), return_exceptions=True)
            raise
        return self.state.transcript[self.first :]

    def _refuse_or_ask(self) -> set[int]:
        """Answer the calls that cannot run, and put all that need approval up at once."""
        refused: dict[int, Message] = {}
        writes: set[str] = set()
        for position, plan in enumerate(self.plans):
            if refusal := self._refusal(plan, writes):
                refused[position] = refusal
            elif reason := effects.approval_reason(plan, self.state.ledger, self.tainted):
                self._ask(position, plan, reason)
            if plan["effect"] != "read":
                writes.add(plan["fingerprint"])
        for position, message in refused.items():
            self._finish(position, {"message": message})
        return set(refused)

    def _refusal(self, plan: Plan, writes: set[str]) -> Message | None:
        if "problem" in plan:
            return observation("invalid", f"Error: {plan['problem']}")
        if limit := budget.spent(self.state.left()):
            return observation("skipped", f"Not run: {limit}.")
        if plan["fingerprint"] in writes:
            return TWIN
        if plan["effect"] != "read" and self.state.read_only:
            return observation("invalid", "Error: this sub-agent was started to read only.")
        if plan["effect"] != "read" and self.state.ledger.is_full():
            return observation("skipped", "Not run: too many effects have an unknown outcome.")
        return None

    def _ask(self, position: int, plan: Plan, reason: str) -> None:
        async def ask() -> Answered:
            run = self.state.run
            decision, decided = await self.conversation.approvals.ask(
                self._id(position), plan, reason
            )
            return decision, decided, effects.Clearance(run, reason)

        self.asking[position] = asyncio.create_task(ask())

    async def _settle(self, position: int) -> None:
        plan, ledger = self.plans[position], self.state.ledger
        ids = (f"{self._id(position)}.{attempt}" for attempt in itertools.count(1))
        clearance: effects.Clearance | None = None
        edited = False
        while True:
            if position not in self.asking:
                # An earlier call of this reply may have ended unknown, or have met a reset.
                reason = effects.approval_reason(plan, ledger, self.tainted)
                if not effects.covers(clearance, reason, self.state.run):
                    self._ask(position, plan, reason)
            if position in self.asking:
                decision, plan, clearance = await asyncio.shield(self.asking[position])
                del self.asking[position]
                if decision["verdict"] != "approved":
                    return self._finish(position, self._denied(plan, decision))
                edited = edited or "edit" in decision
                continue
            reply = await self._run(position, plan, ids, clearance.run if clearance else None)
            if reply["message"]["outcome"] != "reset":
                if edited:
                    reply = {"message": approvals.after_edit(plan, reply["message"])}
                return self._finish(position, reply)

    def _denied(self, plan: Plan, decision: wire.Decision) -> ToolReply:
        message, ledger = approvals.refusal(decision), self.state.ledger
        if ledger.replaying and ledger.needs_fresh_approval(plan) and "subagent" not in plan:
            ledger.begin(plan)
            ledger.settle("unknown")
            cause = f"{message['content']} But it may have run before the run was reset"
            message = {**effects.unknown(cause), "write": True}
        return {"message": message}

    async def _run(
        self, position: int, plan: Plan, ids: Iterator[str], approved_in: str | None
    ) -> ToolReply:
        state, ledger = self.state, self.state.ledger
        if refusal := self._refusal(plan, self.written) or await self.conversation.throttle.wait():
            return {"message": refusal}
        check_cancelled()
        if "subagent" in plan:
            siblings = sum("subagent" in other for other in self.plans)
            shares = siblings if plan["effect"] == "read" else 1
            self._hold(position, plan)
            async with self.slots:
                return await delegate(
                    self.conversation, plan, self._id(position), shares, self.inline
                )
        is_read = plan["effect"] == "read"
        key = digest(ledger.scope, state.run, self._id(position)) if is_read else ledger.key(plan)
        request: ToolRequest = {
            "caller": state.caller,
            "plan": plan,
            "key": key,
            "inline": self.inline,
        }
        if is_read:
            async with self.slots:
                return await dispatch(request, next(ids))
        self._hold(position, plan)
        ledger.begin(plan)
        try:
            reply = await write(self.conversation, request, ids, approved_in)
        except asyncio.CancelledError:
            ledger.settle("unknown")
            self._finish(position, {"message": state.transcript[self.first + position]})
            raise
        ledger.settle(reply["message"]["outcome"])
        if reply["message"]["outcome"] == "reset":
            self.written.discard(plan["fingerprint"])
        else:
            reply["message"]["write"] = True
        return reply

    def _hold(self, position: int, plan: Plan) -> None:
        """Until a write ends, a run that is terminated must show it as unknown."""
        if plan["effect"] != "read":
            self.written.add(plan["fingerprint"])
            interrupted: Message = {**effects.unknown("the run was stopped"), "write": True}
            self.conversation.transcript.put(self.first + position, interrupted)

    def _finish(self, position: int, reply: ToolReply) -> None:
        message, plan = reply["message"], self.plans[position]
        self.conversation.transcript.put(self.first + position, message, reply.get("ref"))
        self.state.ledger.untrusted |= "untrusted" in message
        self.state.has_stored |= "stored" in message
        if "ref" not in reply and "problem" not in plan:  # No activity's result says this.
            content = clip(message["content"], 1000)
            note = {"call": self._id(position), "outcome": message["outcome"], "result": content}
            record({"kind": "result", **note})
        if self.conversation.policy["metered"]:
            tool = "(invalid)" if "problem" in plan else plan["tool"]
            counter = workflow.metric_meter().create_counter("onceward_tool_calls", "Tool calls")
            counter.add(1, {"tool": tool, "outcome": message["outcome"]})
            if message["outcome"] == "unknown":
                workflow.metric_meter().create_counter("onceward_unknown_effects").add(1)

    def _id(self, position: int) -> str:
        return f"{self.number}.{position + 1}"


async def _all(calls: list[Coroutine[Any, Any, None]]) -> None:
    """Wait for every call, also after a cancellation, so that each can record how it ended."""
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
