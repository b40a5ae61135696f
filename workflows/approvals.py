"""Calls that wait for a person, and the signals that decide them."""

import asyncio
import contextlib
from collections.abc import Coroutine
from datetime import datetime, timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy, SearchAttributeKey
from temporalio.exceptions import ActivityError, FailureError

from onceward.core import approvals, names, wire
from onceward.core.errors import UsageError
from onceward.core.payloads import Plan, ReplanRequest
from onceward.core.state import State
from onceward.core.text import Json
from onceward.workflows.cancellation import check_cancelled
from onceward.workflows.dispatch import describe_call

INDEX = SearchAttributeKey.for_keyword_list(names.SEARCH_ATTRIBUTE)
MAX_INDEXED = 20
MINUTE = timedelta(minutes=1)
HELPER_RETRY = RetryPolicy(maximum_attempts=5)
NOTIFY_RETRY = RetryPolicy(maximum_attempts=20, maximum_interval=5 * MINUTE)


def record(note: Json, keep: bool = True) -> None:
    """Put a fact in the history, where clients and the audit read it without a worker."""
    workflow.upsert_memo({names.NOTE_MEMO: note})
    if not keep:  # It may be large, and every listing of runs fetches the memo.
        workflow.upsert_memo({names.NOTE_MEMO: None})


class Approvals:
    def __init__(self, state: State) -> None:
        self._state = state
        self._heading = ""
        self._serial = 0
        self._pending: dict[str, wire.Pending] = {}
        self._shown: dict[str, str] = {}
        self._answers: dict[str, list[wire.Approve | wire.Reject]] = {}
        self._decided: dict[str, wire.Decision] = {}
        self._problems: dict[str, str] = {}
        self._indexed: list[str] = []
        self._background: set[asyncio.Task[None]] = set()
        self.children: set[str] = set()
        self._child_of: dict[str, str] = {}

    def pending(self) -> list[wire.Pending]:
        return list(self._pending.values())

    def ruling(self, approval_id: str) -> Json:
        return {
            "decision": self._decided.get(approval_id),
            "checking": bool(self._answers.get(approval_id)),
            "problem": self._problems.get(approval_id),
        }

    def describe(self, heading: str) -> None:
        self._heading = heading
        workflow.set_current_details(approvals.details(heading, self._shown.values()))

    def receive(self, answer: wire.Approve | wire.Reject) -> None:
        if answer.id in self._answers:
            self._answers[answer.id].append(answer)
        elif answer.id in self._child_of:
            self._send(
                self._child_of[answer.id], approvals.signal_name(answer), answer.model_dump()
            )
        elif answer.id in self._decided:
            raise UsageError(approvals.too_late(self._decided[answer.id]))
        else:
            raise UsageError(f"no call is waiting under the id {answer.id}")

    async def ask(self, call: str, plan: Plan, reason: str) -> tuple[wire.Decision, Plan]:
        """Wait for the first valid decision. The plan returned is the one to run."""
        state, policy = self._state, self._state.policy
        assert policy, "a plan comes with a policy"
        self._serial += 1
        approval_id = approvals.approval_id(state.run, self._serial, plan)
        deadline = workflow.now() + timedelta(seconds=policy["approval_timeout"])
        pending: wire.Pending = {
            "id": approval_id,
            "tool": plan["tool"],
            "arguments": plan["arguments"],
            "reason": reason,
            "deadline": deadline.isoformat(timespec="seconds"),
        }
        user = state.caller.get("user")
        waiting: wire.Waiting = {**pending, "run": workflow.info().workflow_id, "user": user}
        answers = self._answers[approval_id] = []
        memo = {**waiting, "call": call, "since": workflow.time()}
        workflow.upsert_memo({names.PENDING_MEMO + approval_id: memo})
        self._publish(approval_id, pending)
        if policy["notify"]:
            self._in_background(self._notify(waiting))
        summary = f"Approval {approval_id}: {describe_call(plan, 160)}"
        # No `finally`: that also runs when a dead worker's coroutines are garbage collected.
        try:
            while True:
                seconds = max(0.001, (deadline - workflow.now()).total_seconds())
                await workflow.wait_condition(
                    lambda: bool(answers), timeout=seconds, timeout_summary=summary
                )
                if workflow.now() > deadline and not await _was_in_time(answers[0], deadline):
                    raise TimeoutError
                judged = await self._judge(answers[0], plan)
                answer = answers.pop(0)
                if judged:
                    return self._close(call, approvals.decision_of(answer)), judged
        except TimeoutError:
            return self._close(call, {"id": approval_id, "verdict": "expired"}), plan
        except asyncio.CancelledError:
            self._close(call, {"id": approval_id, "verdict": "cancelled"})
            raise

    def _close(self, call: str, decision: wire.Decision) -> wire.Decision:
        approval_id = decision["id"]
        self._decided[approval_id] = decision
        for late in self._answers.pop(approval_id):
            self._state.ignore(approvals.signal_name(late), approvals.too_late(decision))
        note = {"kind": "decision", "call": call, **decision}
        workflow.upsert_memo({names.PENDING_MEMO + approval_id: None, names.NOTE_MEMO: note})
        self._publish(approval_id, None)
        return decision

    async def _judge(self, answer: wire.Approve | wire.Reject, plan: Plan) -> Plan | None:
        """The plan that the answer is about, or None if its edit is invalid."""
        if isinstance(answer, wire.Reject) or answer.arguments is None:
            return plan
        request: ReplanRequest = {
            "caller": self._state.caller,
            "tool": plan["tool"],
            "arguments": answer.arguments,
        }
        try:
            edited: Plan = await _errand(names.REPLAN, request)
            problem = edited.get("problem")
            if not problem and edited["effect"] != plan["effect"]:
                problem = "the tool's effect class has changed since the call was planned"
        except ActivityError as error:
            problem = f"the arguments could not be checked: {error.cause}"
        if problem:
            self._problems[answer.id] = problem
            self._state.ignore("approve", f"{answer.id} is still waiting: {problem}")
            return None
        return edited

    def relay(self, news: wire.Relay) -> None:
        """Show a sub-agent's waiting calls as our own, so that either run can be signalled."""
        if news.child not in self.children:
            raise UsageError("it is not from a running sub-agent")
        if news.pending:
            self._child_of[news.id] = news.child
            self._publish(news.id, news.pending)
        elif self._child_of.pop(news.id, None):
            self._publish(news.id, None)

    def forget(self, child: str) -> None:
        for approval_id in [key for key, owner in self._child_of.items() if owner == child]:
            self.relay(wire.Relay(id=approval_id, child=child))
        self.children.discard(child)

    def _publish(self, approval_id: str, pending: wire.Pending | None) -> None:
        if pending:
            self._pending[approval_id] = pending
            self._shown[approval_id] = approvals.markdown(pending, workflow.info().workflow_id)
        else:
            del self._pending[approval_id], self._shown[approval_id]
        self.describe(self._heading)
        indexed = list(self._answers)[:MAX_INDEXED]
        if self._state.policy and self._state.policy["indexed"] and indexed != self._indexed:
            self._indexed = indexed
            update = INDEX.value_set(indexed) if indexed else INDEX.value_unset()
            workflow.upsert_search_attributes([update])
        info = workflow.info()
        if self._state.depth and info.parent:
            news = {"id": approval_id, "child": info.workflow_id, "pending": pending}
            self._send(info.parent.workflow_id, names.SUBAGENT_SIGNAL, news)

    async def _notify(self, waiting: wire.Waiting) -> None:
        await workflow.execute_activity(
            names.NOTIFY,
            {"agent": self._state.caller["agent"], "waiting": waiting},
            start_to_close_timeout=MINUTE / 2,
            retry_policy=NOTIFY_RETRY,
        )

    def _send(self, workflow_id: str, signal: str, value: Json) -> None:
        self._in_background(
            workflow.get_external_workflow_handle(workflow_id).signal(signal, value)
        )

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """For helpers whose failure must neither block nor fail the run."""

        async def attempt() -> None:
            with contextlib.suppress(FailureError):
                await work

        task = asyncio.create_task(attempt())
        self._background.add(task)
        task.add_done_callback(self._background.discard)


async def _was_in_time(answer: wire.Approve | wire.Reject, deadline: datetime) -> bool:
    """After time without a worker, a signal and the deadline arrive together, in no order."""
    if isinstance(answer, wire.Reject):
        return True
    try:
        request = {"approve": answer.model_dump(), "deadline": deadline.timestamp()}
        return bool(await _errand(names.CHECK_DEADLINE, request))
    except ActivityError:
        return False


async def _errand(name: str, request: object) -> Any:
    try:
        return await workflow.execute_activity(
            name, request, start_to_close_timeout=MINUTE / 6, retry_policy=HELPER_RETRY
        )
    except ActivityError:
        check_cancelled()
        raise
