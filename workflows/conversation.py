"""A run's state and life cycle: its input, signals, turns, status and ending."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from onceward.core import budget, messages, names, wire
from onceward.core.budget import Turn
from onceward.core.effects import Ledger
from onceward.core.errors import UsageError
from onceward.core.payloads import Policy
from onceward.core.state import State
from onceward.core.text import Json, code_span
from onceward.core.transcript import Transcript
from onceward.workflows.approvals import Approvals, record
from onceward.workflows.cancellation import check_cancelled
from onceward.workflows.inputs import decoded, initial_state
from onceward.workflows.throttle import Throttle

RESET_PREFIX = "reset-"


class Conversation:
    def __init__(self, given: Sequence[Any]) -> None:
        self.bad_input: str | None = None
        try:
            self.state = initial_state(given)
        except UsageError as error:  # The run fails once it starts, and still answers queries.
            if workflow.info().continued_run_id:
                raise  # Our own state is not bad input: it waits for a worker that can read it.
            scope = workflow.info().first_execution_run_id
            self.state, self.bad_input = State({"scope": scope}, Ledger(scope), scope), str(error)
        # The callback itself runs outside the workflow's event loop.
        soon: Callable[..., Any] = asyncio.get_running_loop().call_soon
        workflow.register_random_seed_callback(partial(soon, self._rewound))
        self.claims: set[str] = set()
        self.transcript = Transcript(self.state.transcript)
        self.approvals = Approvals(self.state)
        self.throttle = Throttle(self.state)
        self.result: wire.Result | None = None
        self.retrying: str | None = None
        self.has_asked = False  # An execution does some work before it continues as new.
        self.closed = False

    @property
    def turn(self) -> Turn:
        assert self.state.turn, "no turn has begun"
        return self.state.turn

    @property
    def policy(self) -> Policy:
        assert self.state.policy, "the model has not replied yet"
        return self.state.policy

    def _rewound(self, seed: int) -> None:
        """Only a reset changes the seed, which is the one sign of it that replays the same."""
        self.state.seen_in(f"{RESET_PREFIX}{seed}", workflow.time())

    def noticed_reset(self) -> bool:
        return self.state.run.startswith(RESET_PREFIX)

    def current_run(self) -> str:
        """The run in which a write is being cleared. In any other, its activity refuses to run."""
        return workflow.info().run_id if self.noticed_reset() else self.state.run

    async def next_turn(self) -> bool:
        """Take the next message, waiting for one in a chat. False when the run should close."""
        state = self.state
        if self.bad_input:
            raise ApplicationError(f"Bad input: {self.bad_input}", type="BadInput")
        if state.turn is None:
            if state.chat and not (state.inbox or state.ended):
                check_cancelled()
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(
                        lambda: bool(state.inbox) or state.ended,
                        timeout=self.policy["idle_timeout"],
                        timeout_summary="Idle chat",
                    )
            if not state.inbox:
                return False
            queued = state.inbox.pop(0)
            state.turn, self.result = Turn(queued.id), None
            message: messages.Message = {"role": "user", "content": queued.text}
            if state.depth and state.ledger.untrusted:
                message["untrusted"] = True  # A model that may be misled wrote it.
            self.transcript.append(message)
        request = state.transcript[messages.current_request(state.transcript)]
        self.approvals.describe(f"Request: {code_span(request['content'], 1000)}")
        return True

    def ask_for_correction(self, problem: str) -> bool:
        self.turn.corrections += 1
        if self.turn.corrections > budget.MAX_CORRECTIONS:
            return False
        self.transcript.append(messages.note(f"That did not work: {problem}"))
        return True

    def partial(self, reason: str, text: str = "") -> tuple[wire.Ending, str]:
        return "limit_reached", budget.partial(reason, text, self.state.transcript)

    def finish_turn(self, ending: wire.Ending, answer: str) -> None:
        state, message_id = self.state, self.turn.message_id
        self.result, state.turn = state.result(ending, answer), None
        if not (state.inbox or state.depth):  # A reset delivers all old messages again at once.
            state.ledger.replaying = False
        if state.chat or state.inbox or message_id:
            record({"kind": "answer", "message_id": message_id, **self.result}, keep=False)

    def close(self) -> Any:
        self.closed = True
        assert self.result, "a run answers its prompt before it closes"
        if self.state.depth:
            return {**self.result, "ledger": vars(self.state.ledger)}
        return self.result

    def abort(self, error: asyncio.CancelledError | ApplicationError) -> Any:
        self.closed = True
        if self.state.inbox and not self.state.depth and isinstance(error, ApplicationError):
            kept = (
                f"{len(self.state.inbox)} queued message(s) are kept for the next `onceward send`."
            )
            raise ApplicationError(f"{error.message} {kept}", type=error.type)
        if not self.state.depth:
            raise error
        # A sub-agent always returns, because its parent needs the ledger.
        reason = error.message if isinstance(error, ApplicationError) else "It was cancelled."
        self.result = self.state.result("limit_reached", reason)
        return {**self.close(), "status": "failed"}

    def saved(self) -> Json:
        return {**self.state.dump(), "run": self.current_run()}

    def continue_as_new(self) -> NoReturn:
        workflow.continue_as_new({"resume": self.saved()})

    def receive(self, signal: str, raw: Sequence[Any]) -> None:
        try:
            values = decoded(raw)
            match signal:
                case "approve":
                    self.approvals.receive(wire.parse(wire.Approve, *values))
                case "reject":
                    self.approvals.receive(wire.parse(wire.Reject, *values))
                case "message":
                    self.state.enqueue(wire.parse(wire.Send, *values), self.current_run())
                case "end" if all(value in (None, "", {}) for value in values):
                    self.state.ended = True
                case "end":
                    raise UsageError("it takes no input")
                case names.CLAIM_SIGNAL:
                    self.claims.update(map(str, values))
                case names.SUBAGENT_SIGNAL:
                    self.approvals.relay(wire.parse(wire.Relay, *values))
                case _:
                    raise UsageError("unknown signal; use approve, reject, message or end")
        except UsageError as error:
            self.state.ignore(signal, str(error))

    def status(self) -> wire.Status:
        state, pending = self.state, self.approvals.pending()
        status: wire.Status = {
            "state": "running" if state.turn or state.inbox else "idle",
            "answer": self.result["answer"] if self.result else None,
            "pending": pending,
            "ignored": state.ignored,
            "unknown_effects": state.ledger.unknown,
            "usage": state.totals(),
        }
        if self.closed or pending:
            status["state"] = "done" if self.closed else "waiting_approval"
        if self.retrying:
            status["retrying"] = self.retrying
        if self.throttle.until:
            status["rate_limited_until"] = self.throttle.until
        if state.ledger.in_flight:
            status["writing"] = state.ledger.in_flight["effect"]
        return status
