"""Everything that a conversation carries from one execution to the next."""

from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal, cast

from onceward.core import budget, format1, shrinking, sizes, wire
from onceward.core.abandoned import MAX_SHOWN, listed
from onceward.core.budget import Allowance, Turn, Usage
from onceward.core.errors import UsageError
from onceward.core.journal import Journal, Rewind
from onceward.core.messages import Message, ToolMessage, UserMessage
from onceward.core.payloads import Caller, Policy, Sent, Spend, Survey
from onceward.core.records import Parser
from onceward.core.text import Json, clip, digest, explain, size_of, wellformed
from onceward.core.waits import Wait

FORMAT: Final = 2
REMEMBERED_MESSAGE_IDS = 1000
REMEMBERED_IGNORED = 20
MAX_SUBAGENT_DEPTH = 4
MAX_TOLD = 50
UNMATCHED = (
    "This run was reset, or lost a sub-agent. These calls were made before that, although they "
    "are not shown above. Do not make them again, and take them into account in your answer: "
)


@dataclass
class Queued:
    text: str
    id: str | None = None
    since_turn: int = 1  # The first turn that was unanswered when it came.
    reopens: bool = False  # It came after all that earlier executions did.


@dataclass
class Gap:
    """This execution has yet to fetch the state of the one before it."""

    before: str  # The execution whose predecessor is wanted.
    known: str  # The last that was known to precede it.
    is_certain: bool = False  # That nothing lies between the two.
    is_retry: bool = False  # It goes on with the turn that was under way.
    cancelled: bool = False


@dataclass
class State:
    caller: Caller
    journal: Journal
    conversation: str  # The top run's id, which `Client.get` takes.
    execution: str  # Temporal's run id. After a reset it is the old one, until that is noticed.
    format: Literal[2] = FORMAT
    chat: bool = False
    stream: bool = False
    ended: bool = False
    untrusted: bool = False
    transcript: list[Message] = field(default_factory=list)
    transcript_limit: int = sizes.TRANSCRIPT
    has_stored: bool = False
    inbox: list[Queued] = field(default_factory=list)
    receipts: list[tuple[str, str]] = field(default_factory=list)  # With the taking execution.
    ignored: list[wire.Ignored] = field(default_factory=list)
    waits: dict[str, Wait] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)
    turns: int = 0
    turn: Turn | None = None
    ending: wire.Ending = "answered"  # Of the last turn.
    policy: Policy | None = None
    # Other executions.
    gap: Gap | None = None
    must_survey: bool = False  # It was reset, and has yet to read the abandoned branches.
    surveyed_until: float = 0
    remnant: format1.Remnant | None = None
    # Sub-agents only.
    depth: int = 0
    read_only: bool = False
    allowance: Allowance = field(default_factory=Allowance)
    parent_branch: str = ""
    seen: str | None = None  # The last request with a write whose results it has had.

    @classmethod
    def load(cls, data: Any, conversation: str) -> "State":
        try:
            is_old = isinstance(data, dict) and data.get("format") == 1
            return _parse(format1.state(data, conversation) if is_old else data)
        except (ValueError, LookupError, TypeError) as error:
            raise UsageError(f"not a saved conversation: {explain(error)}") from None

    def dump(self) -> Json:
        return cast(Json, _parse.adapter.dump_python(self))

    @property
    def has_journal(self) -> bool:
        """Any other run asks its parent to make the calls that write or wait."""
        return not self.depth or bool(self.remnant and self.remnant.has_own_journal)

    def receipt(self, message_id: str) -> str | None:
        """The execution that took the message: empty if it is the current one."""
        return dict(self.receipts).get(receipt_for(Sent("", message_id)))

    def leaving(self, execution: str) -> Json:
        """As the next execution gets it."""
        receipts = [(name, taken_in or execution) for name, taken_in in self.receipts]
        return replace(self, receipts=receipts).dump()

    def enqueue(self, message: Sent, limit: int = sizes.INBOX) -> None:
        if message.id and self.receipt(message.id) is not None:
            return
        queued = sum(size_of(waiting.text) + sizes.PER_QUEUED for waiting in self.inbox)
        if queued + size_of(message.text) > limit:
            raise UsageError(f"over {sizes.INBOX:,} bytes of messages are waiting; send it later")
        self.inbox.append(Queued(message.text, message.id, self.turns + (self.turn is None)))
        if message.id:
            self.receipts.append((receipt_for(message), ""))
            del self.receipts[:-REMEMBERED_MESSAGE_IDS]

    def enqueue_or_ignore(self, message: Sent, limit: int = sizes.INBOX) -> None:
        try:
            self.enqueue(message, limit)
        except UsageError as error:
            self.ignore("message", str(error))

    def ignore(self, signal: str, reason: str) -> None:
        self.ignored.append({"signal": clip(signal, 80), "reason": clip(wellformed(reason), 700)})
        del self.ignored[:-REMEMBERED_IGNORED]

    def cancel(self) -> None:
        self._drop(self.inbox)
        if self.gap:
            self.gap.cancelled = True

    def _drop(self, messages: list[Queued]) -> None:
        for message in messages:
            self.ignore("message", f"dropped, because the run was cancelled: {message.text}")
        dropped = set(map(id, messages))
        self.inbox = [message for message in self.inbox if id(message) not in dropped]

    def was_reset(self) -> None:
        self.must_survey = self.journal.matches = True
        for queued in self.inbox:
            queued.reopens = False

    def news_before_turn(self) -> str:
        """No call for a message that reopens the run can match an abandoned write."""
        return self._news() if self.inbox[0].reopens else ""

    def begin_turn(self) -> UserMessage:
        queued = self.inbox.pop(0)
        self.journal.matches &= not queued.reopens
        self.turns += 1
        self.turn = Turn(queued.id, queued.since_turn)
        message: UserMessage = {"role": "user", "content": queued.text}
        if self.depth and self.untrusted:
            message["untrusted"] = True
        return message

    def end_turn(self, ending: wire.Ending) -> None:
        if self._ends_a_rewind():
            self.journal.end_rewind()
        self.turn, self.ending = None, ending

    def _ends_a_rewind(self) -> bool:
        rewind = self.journal.rewind
        return rewind is not None and (self.turns >= rewind.until_turn or not self.inbox)

    def news_of_unmatched(self) -> str:
        """For the model, once: the abandoned writes that no later message can match."""
        return self._news() if self._ends_a_rewind() else ""

    def _news(self) -> str:
        if not (untold := [entry for entry in self.journal.unmatched() if not entry.told]):
            return ""
        self.journal.tell(untold)
        self.untrusted |= any(entry.tainted for entry in untold)
        return UNMATCHED + listed(untold, MAX_TOLD)

    def with_unmatched(self, result: ToolMessage, for_own_model: bool = True) -> ToolMessage:
        """A write that asked because of abandoned ones tells the model of them, however it ends."""
        if not (unmatched := self.journal.unmatched()):
            return result
        self.journal.tell(unmatched[:MAX_SHOWN] if for_own_model else ())
        result = {**result, "content": f"{result['content']}\n{UNMATCHED}{listed(unmatched)}"}
        if any(entry.tainted for entry in unmatched):
            result["untrusted"] = True
        return result

    def charge(self, spend: Spend, steps: int) -> None:
        self.usage.add(spend, steps)
        if self.turn:
            self.turn.usage.add(spend, steps)

    def left(self, shares: int = 1) -> Allowance:
        turn = self.turn or Turn()
        return budget.left(turn, self.policy, self.allowance, shares)

    def totals(self) -> wire.UsageTotals:
        return cast(wire.UsageTotals, dict(vars(self.usage)))

    def result(self, answer: str) -> wire.Result:
        return {
            "status": self.ending,
            "answer": answer,
            "usage": self.totals(),
            "unknown_effects": self.journal.unknown_effects(),
        }

    def take_over(self, survey: Survey, branch: str = "") -> None:
        """Learn what happened on the branches that resets have abandoned."""
        missing: list[Queued] = []
        for message in survey.messages:
            queued = len(self.inbox)
            self.enqueue_or_ignore(message)
            missing += self.inbox[queued:]
            if len(self.inbox) == queued and message.id:  # It may have been sent again since.
                self._move_before(missing, message.id)
        if survey.left_out:
            self.ignore("message", f"{survey.left_out} from before the reset did not fit the queue")
        self._drop([queued for queued in self.inbox if receipt_for(queued) in survey.dropped])
        self.journal.branch, self.execution = branch, survey.execution or self.execution
        self.surveyed_until = max(self.surveyed_until, survey.until)
        rewind = Rewind(self.turns + len(self.inbox), not survey.complete, survey.cancelled)
        self.journal.take_over(survey.entries, rewind)

    def _move_before(self, last: list[Queued], message_id: str) -> None:
        """Keep messages in the order in which they first came."""
        places = [place for place, queued in enumerate(self.inbox) if queued.id == message_id]
        if places and last and places[0] < len(self.inbox) - len(last):
            self.inbox[places[0] :] = last + self.inbox[places[0] : -len(last)]
            last.clear()

    def closed(self) -> "State":
        """A copy as the next execution must see it: what is under way here will never report."""
        journal = deepcopy(self.journal)
        state = replace(self, journal=journal, waits={}, remnant=copy(self.remnant))
        journal.stop_all(self.turns)
        requests = {entry.request for entry in journal.entries.values() if entry.request}
        journal.abandon(requests, self.turns)
        journal.release(requests, self.turns)
        if self.remnant:
            state.leave_format_1()
            if self.remnant.lent:
                journal.take_over([], Rewind(self.turns, unreadable=True))
            state.remnant = None
        # It may have closed in mid-step, before its transcript was shrunk.
        space = sizes.SAVED_STATE - size_of(replace(state, transcript=[]).dump())
        state.transcript = shrinking.cut_to_fit(state.transcript, space)
        return state

    def leave_format_1(self) -> None:
        """It knew only that there had been a reset, or that a sub-agent was lost."""
        if self.remnant and self.remnant.reset_at is not None:
            self.must_survey = True
            self.remnant.reset_at = None
            if self.remnant.replaying:
                self.journal.take_over([], Rewind(self.turns + len(self.inbox), unreadable=True))

    def continuing(self, earlier: "State") -> "State":
        """Close the gap: the earlier state, with all that has come since."""
        assert self.gap
        earlier.execution = self.execution
        earlier.ended = self.ended or (self.gap.is_retry and earlier.ended)
        earlier.must_survey |= self.must_survey
        earlier.ignored = (earlier.ignored + self.ignored)[-REMEMBERED_IGNORED:]
        if self.gap.cancelled:
            earlier.cancel()
        unanswered = earlier.turn.since_turn if earlier.turn else earlier.turns + 1
        kept = len(earlier.inbox)
        for queued in self.inbox:  # A full queue must not keep a failed run from being reopened.
            earlier.enqueue_or_ignore(Sent(queued.text, queued.id), sizes.INBOX + sizes.MESSAGE)
        if earlier.gap:
            earlier.gap.is_retry &= self.gap.is_retry
        elif not self.gap.is_retry:
            earlier.turn = None
            for queued in earlier.inbox[kept:]:  # After a reset, it may have been here before.
                queued.reopens = not self.must_survey
            for queued in earlier.inbox:  # "Try again" overlaps the message that failed.
                queued.since_turn = min(queued.since_turn, unanswered)
        return earlier


def receipt_for(message: Sent | Queued) -> str:
    """Names a message: by its id, or else by its text."""
    return digest(message.id, length=16) if message.id else digest("", message.text, length=16)


_parse = Parser[State](State)
