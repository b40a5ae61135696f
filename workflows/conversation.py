"""A run's state and life cycle: its turns, status and ending."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from onceward.core import budget, messages, sizes, wire
from onceward.core.budget import Turn
from onceward.core.entries import shortened
from onceward.core.journal import as_effect
from onceward.core.payloads import Policy
from onceward.core.state import receipt_for
from onceward.core.text import clip, code_span
from onceward.core.transcript import Transcript
from onceward.workflows import format1
from onceward.workflows.approvals import Approvals
from onceward.workflows.background import Background
from onceward.workflows.cancellation import check_cancelled, is_cancelled
from onceward.workflows.children import Children
from onceward.workflows.inputs import initial_state
from onceward.workflows.notes import record
from onceward.workflows.parent import Parent
from onceward.workflows.rewinds import Rewinds
from onceward.workflows.throttle import Throttle
from onceward.workflows.waits import Waits

# All activities that start together share one gRPC message of at most 4 MB.
MAX_PARALLEL = 100


class Conversation:
    def __init__(self, given: Sequence[Any]) -> None:
        # With bad input the run fails once it starts, and still answers queries.
        self.state, is_old, self.bad_input = initial_state(given)
        self.id = workflow.info().workflow_id
        self.transcript = Transcript(self.state.transcript)
        self.rewinds = Rewinds(self.state, is_old)
        self.format1 = self.rewinds.format1
        self.waits = Waits(self.state, self.format1)
        self.approvals = Approvals(self.state, self.waits, self.format1)
        self.throttle = Throttle(self.format1.confirms)
        self.parent = Parent(self.state)
        self.children = Children()
        self.claims: dict[str, list[str]] = defaultdict(list)  # Workers, by activity.
        self.slots = asyncio.Semaphore(MAX_PARALLEL)
        self.result: wire.Result | None = None
        self.retrying: str | None = None
        self._checks = 0  # An execution does some work before it continues as new.
        self.has_begun = self.has_replied = False
        self.closed = False
        self._background = Background()
        self._soon: Callable[..., Any] = asyncio.get_running_loop().call_soon
        workflow.register_random_seed_callback(self._on_new_seed)

    @property
    def turn(self) -> Turn:
        assert self.state.turn, "no turn has begun"
        return self.state.turn

    @property
    def policy(self) -> Policy:
        assert self.state.policy, "the model has not replied yet"
        return self.state.policy

    @property
    def branch(self) -> str:
        """Only a reset changes the seed, which is the one sign of it that replays the same."""
        return str(workflow.random_seed())

    def _on_new_seed(self, seed: int) -> None:
        # In the first task, the SDK may create this object before the seed changes or after, and
        # a patch marker makes a replay differ in that. A signal always comes before.
        if self.has_begun:
            self.rewinds.notice()
            self._soon(self._after_reset, seed)  # This callback runs outside the event loop.

    def _after_reset(self, seed: int) -> None:
        self.format1.rewound(f"reset-{seed}")
        if not self.format1.applies():
            self._background.start(self.rewinds.catch_up())
            self.children.after_reset(self.branch)

    async def next_turn(self) -> bool:
        """Take the next message, waiting for one in a chat. False when the run should close."""
        state, self.has_begun = self.state, True
        if state.gap:
            await self.rewinds.close_gap()
            self.transcript = Transcript(state.transcript)
            self.bad_input = None if state.transcript or state.inbox else "it has no prompt"
        if self.bad_input:
            message = f"Bad input: {self.bad_input}"
            raise ApplicationError(message, type="BadInput", non_retryable=True)
        await self.rewinds.catch_up()
        if state.turn is None:
            await self._idle()
            if not state.inbox:
                return False
            check_cancelled()
            if news := state.news_before_turn():
                self.transcript.append(messages.note(news))
            self.transcript.append(state.begin_turn())
            self.result = None
        request = state.transcript[messages.current_request(state.transcript)]
        self.waits.describe(f"Request: {code_span(request['content'], 1000)}")
        return True

    async def _idle(self) -> None:
        state = self.state
        if state.chat and state.policy and not (state.inbox or state.ended):
            check_cancelled()
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: bool(state.inbox) or state.ended,
                    timeout=state.policy.idle_timeout,
                    timeout_summary="Idle chat",
                )
            await self.rewinds.catch_up()

    def ask_for_correction(self, problem: str) -> bool:
        self.turn.corrections += 1
        if self.turn.corrections > budget.MAX_CORRECTIONS:
            return False
        self.transcript.append(messages.note(f"That did not work: {problem}"))
        return True

    def must_reconsider(self) -> bool:
        """An answer that was given without knowing of abandoned writes is taken back."""
        if news := self.state.news_of_unmatched():
            self.transcript.retract()
            self.transcript.append(messages.note(news))
        return bool(news)

    def partial(self, reason: str, text: str = "") -> tuple[wire.Ending, str]:
        answer = budget.partial(reason, text, self.state.transcript)
        if news := self.state.news_of_unmatched():
            self.transcript.append(messages.note(news))
        return "limit_reached", f"{answer}\n{news}" if news else answer

    def finish_turn(self, ending: wire.Ending, answer: str) -> None:
        state, message_id = self.state, self.turn.message_id
        if news := state.news_of_unmatched():
            self.transcript.append(messages.note(news))
        state.end_turn(ending)
        self.format1.turn_ended()
        self.result = state.result(answer)
        if state.chat or state.inbox or message_id:
            record({"kind": "answer", "message_id": message_id, **self.result}, keep=False)

    def close(self) -> Any:
        state, self.closed = self.state, True
        self.result = self.result or state.result(messages.last_answer(state.transcript))
        if state.depth:
            handed_back = {"untrusted": state.untrusted, "seen": state.seen}
            return {**self.result, "subagent": handed_back, **self.format1.handed_back()}
        return self.result

    def abort(self, error: asyncio.CancelledError | ApplicationError) -> Any:
        state, self.closed = self.state, True
        if state.depth:  # A sub-agent always returns, so that its parent knows what it spent.
            reason = error.message if isinstance(error, ApplicationError) else "It was cancelled."
            self.result = state.result(reason)
            return {**self.close(), "status": "failed"}
        if is_cancelled():
            self._drop_queue()
        elif state.inbox and isinstance(error, ApplicationError):
            kept = f"{len(state.inbox)} queued message(s) are kept for the next `onceward send`."
            raise ApplicationError(f"{error.message} {kept}", type=error.type)
        raise error

    def _drop_queue(self) -> None:
        state = self.state
        if state.inbox and format1.is_past():
            dropped = [(receipt_for(queued), clip(queued.text, 200)) for queued in state.inbox]
            record({"kind": "dropped", "messages": dropped}, keep=False)
        state.cancel()

    def is_nearly_full(self) -> bool:
        info = workflow.info()
        events, size = info.get_current_history_length(), info.get_current_history_size()
        return events > sizes.HISTORY_EVENTS or size > sizes.HISTORY

    def continue_if_due(self) -> None:
        info = workflow.info()
        is_due, self._checks = (
            info.is_continue_as_new_suggested() and self._checks,
            self._checks + 1,
        )
        # Continuing as new ends a cron schedule, so a firing puts it off while it can.
        is_due = is_due and (
            self.format1.applies() or not info.cron_schedule or self.is_nearly_full()
        )
        if is_due and self.format1.confirms(f"continue-{self._checks}"):
            workflow.continue_as_new({"resume": self.state.leaving(info.run_id)})

    def status(self) -> wire.Status:
        state, pending = self.state, self.waits.pending()
        status: wire.Status = {
            "state": "running" if state.turn or state.inbox or state.gap else "idle",
            "answer": self.result["answer"] if self.result else None,
            "pending": pending,
            "ignored": state.ignored,
            "unknown_effects": state.journal.unknown_effects(),
            "usage": state.totals(),
        }
        if self.closed or pending:
            status["state"] = "done" if self.closed else "waiting_approval"
        elif self.rewinds.is_behind:
            status["state"] = "running"
        if self.retrying:
            status["retrying"] = self.retrying
        if self.throttle.until:
            status["rate_limited_until"] = self.throttle.until
        if write := state.journal.in_flight():
            status["writing"] = {**as_effect(write), "arguments": shortened(write.arguments)}
        return status
