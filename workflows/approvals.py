"""Calls that wait for a person, and the signals that decide them."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from onceward.core import approvals, names, parsing, wire
from onceward.core.errors import UsageError
from onceward.core.payloads import ReplanRequest
from onceward.core.plans import Invalid, Runnable, effect_of
from onceward.core.state import State
from onceward.core.text import Json
from onceward.core.waits import Approval
from onceward.workflows.background import Background
from onceward.workflows.cancellation import check_cancelled
from onceward.workflows.dispatch import describe_call
from onceward.workflows.format1 import Format1
from onceward.workflows.origin import Origin
from onceward.workflows.waits import Waits
from onceward.workflows.workers import execute

MINUTE = timedelta(minutes=1)
HELPER_RETRY = RetryPolicy(maximum_attempts=5)
NOTIFY_RETRY = RetryPolicy(maximum_attempts=20, maximum_interval=5 * MINUTE)

ALTERED = "validation changed the edit, so the call waits again, under a new id"

Answer = wire.Approve | wire.Reject
# The plan is the one to run, and the JSON is what the approver typed in its place.
Ruling = tuple[wire.Decision, Runnable, Json | None]


class Approvals:
    def __init__(self, state: State, waits: Waits, format1: Format1) -> None:
        self._state, self._waits, self._format1 = state, waits, format1
        self._serial = 0
        self._answers: dict[str, list[Answer]] = {}
        self._decided: dict[str, wire.Decision] = {}
        self._problems: dict[str, str] = {}
        self._background = Background()

    def ruling(self, approval_id: str) -> Json:
        return {
            "decision": self._decided.get(approval_id),
            "checking": bool(self._answers.get(approval_id)),
            "problem": self._problems.get(approval_id),
        }

    def receive(self, answer: Answer) -> None:
        if answer.id in self._answers:
            self._answers[answer.id].append(answer)
        elif answer.id in self._format1.relayed:
            self._format1.forward(answer)
        elif answer.id in self._decided:
            raise UsageError(approvals.too_late(self._decided[answer.id]))
        elif not self._state.has_journal:
            name = approvals.signal_name(answer)
            self._background.signal(self._state.conversation, name, answer.model_dump())
        else:
            raise UsageError(f"no call is waiting under the id {answer.id}")

    async def ask(
        self, origin: Origin, call: str, plan: Runnable, reason: str, is_moot: Callable[[], bool]
    ) -> Ruling:
        """Wait for the first valid decision."""
        self._serial += 1
        branch = self._format1.branch if self._format1.applies() else str(workflow.random_seed())
        wait = Approval(
            id=approvals.approval_id(branch, self._serial, plan.fingerprint),
            call=call,
            deadline=workflow.time() + origin.policy.approval_timeout,
            tool=plan.tool,
            arguments=plan.arguments,
            reason=reason,
        )
        answers = self._answers[wait.id] = []
        waiting = self._waits.open(wait)
        if origin.policy.notify:
            self._background.start(_notify(origin.caller["agent"], waiting))
        summary = f"Approval {wait.id}: {describe_call(plan, 160)}"
        # No `finally`: that also runs when a dead worker's coroutines are garbage collected.
        try:
            while True:
                await self._waits.until(wait, lambda: bool(answers) or is_moot(), summary)
                if not answers:
                    return self._close(wait, {"id": wait.id, "verdict": "withdrawn"}), plan, None
                is_late = workflow.time() > wait.deadline and self._format1.confirms(
                    f"late-{wait.id}"
                )
                if is_late and not await _was_in_time(answers[0], wait):
                    raise TimeoutError
                judged = await self._judge(origin, answers[0], plan)
                answer = answers.pop(0)
                if judged:
                    typed = answer.arguments if isinstance(answer, wire.Approve) else None
                    return self._close(wait, approvals.decision_of(answer)), judged, typed
        except TimeoutError:
            return self._close(wait, {"id": wait.id, "verdict": "expired"}), plan, None
        except asyncio.CancelledError:
            self._close(wait, {"id": wait.id, "verdict": "cancelled"})
            raise

    def _close(self, wait: Approval, decision: wire.Decision) -> wire.Decision:
        self._decided[wait.id] = decision
        if "edit" not in decision:
            self._problems.pop(wait.id, None)
        for late in self._answers.pop(wait.id):
            self._state.ignore(approvals.signal_name(late), approvals.too_late(decision))
        self._waits.close(wait, {"kind": "decision", **decision})
        return decision

    async def _judge(self, origin: Origin, answer: Answer, plan: Runnable) -> Runnable | None:
        """The plan that the answer is about, or None if its edit is invalid."""
        if isinstance(answer, wire.Reject) or answer.arguments is None:
            return plan
        request: ReplanRequest = {
            "caller": origin.caller,
            "tool": plan.tool,
            "arguments": approvals.unmasked(answer.arguments, plan.raw or {}),
        }
        try:
            edited = parsing.plan(await _check(names.REPLAN, request))
            if isinstance(edited, Invalid):
                problem = edited.problem
            elif effect_of(edited) != effect_of(plan):
                problem = "the tool's effect class has changed since the call was planned"
            else:
                self._problems.pop(answer.id, None)
                if approvals.is_altered(answer.arguments, edited.arguments):
                    self._problems[answer.id] = ALTERED
                return edited
        except ActivityError as error:
            problem = f"the arguments could not be checked: {error.cause}"
        self._problems[answer.id] = problem
        self._state.ignore("approve", f"{answer.id} is still waiting: {problem}")
        return None


async def _notify(agent: str, waiting: wire.Waiting) -> None:
    await execute(
        names.NOTIFY,
        {"agent": agent, "waiting": waiting},
        start_to_close_timeout=MINUTE / 2,
        retry_policy=NOTIFY_RETRY,
    )


async def _was_in_time(answer: Answer, wait: Approval) -> bool:
    """After time without a worker, a signal and the deadline arrive together, in no order."""
    if isinstance(answer, wire.Reject):
        return True
    try:
        request = {"approve": answer.model_dump(), "deadline": wait.deadline}
        return bool(await _check(names.CHECK_DEADLINE, request))
    except ActivityError:
        return False


async def _check(activity: str, request: object) -> Any:
    try:
        return await execute(
            activity, request, start_to_close_timeout=MINUTE / 6, retry_policy=HELPER_RETRY
        )
    except ActivityError:
        check_cancelled()
        raise
