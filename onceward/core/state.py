"""Everything that a conversation carries from one execution to the next."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, cast

from pydantic import TypeAdapter

from onceward.core import budget, sizes, wire
from onceward.core.budget import Allowance, Turn, Usage
from onceward.core.effects import Ledger
from onceward.core.errors import UsageError
from onceward.core.messages import Message
from onceward.core.payloads import Caller, Policy, Spend
from onceward.core.text import Json, clip, digest, explain, size_of, wellformed

REMEMBERED_MESSAGE_IDS = 1000
REMEMBERED_IGNORED = 20
MAX_SUBAGENT_DEPTH = 4


@dataclass
class Queued:
    text: str
    id: str | None = None


@dataclass
class State:
    caller: Caller
    ledger: Ledger
    run: str  # The run that this state was last seen in. After a reset it is the old one.
    format: Literal[1] = 1
    chat: bool = False
    stream: bool = False
    ended: bool = False
    transcript: list[Message] = field(default_factory=list)
    has_stored: bool = False
    room: int = sizes.TRANSCRIPT
    inbox: list[Queued] = field(default_factory=list)
    receipts: list[tuple[str, str]] = field(
        default_factory=list
    )  # A message id's digest, and its run.
    ignored: list[wire.Ignored] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    turn: Turn | None = None
    policy: Policy | None = None
    # Sub-agents only.
    depth: int = 0
    read_only: bool = False
    allowance: Allowance = field(default_factory=Allowance)

    @classmethod
    def begin(cls, start: wire.Start, scope: str, run: str) -> "State":
        given = start.model_dump(include={"agent", "user", "context"}, exclude_none=True)
        caller = cast(Caller, {"scope": scope, **given})
        inbox = [Queued(start.prompt)]
        return cls(caller, Ledger(scope), run, chat=start.chat, stream=start.stream, inbox=inbox)

    @classmethod
    def load(cls, data: Any) -> "State":
        try:
            return _adapter().validate_python(data)
        except ValueError as error:
            raise UsageError(f"not a saved conversation: {explain(error)}") from None

    def dump(self) -> Json:
        return cast(Json, _adapter().dump_python(self))

    def receipt(self, message_id: str) -> str | None:
        """The run that took the message."""
        return dict(self.receipts).get(digest(message_id, length=16))

    def enqueue(self, message: wire.Send, run: str) -> None:
        if message.id and self.receipt(message.id) is not None:
            return
        queued = sum(size_of(waiting.text) + 250 for waiting in self.inbox)
        if queued + size_of(message.text) > sizes.INBOX:
            raise UsageError(f"over {sizes.INBOX:,} bytes of messages are waiting; send it later")
        self.inbox.append(Queued(message.text, message.id))
        if message.id:
            self.receipts.append((digest(message.id, length=16), run))
            del self.receipts[:-REMEMBERED_MESSAGE_IDS]

    def ignore(self, signal: str, reason: str) -> None:
        self.ignored.append({"signal": clip(signal, 80), "reason": clip(wellformed(reason), 700)})
        del self.ignored[:-REMEMBERED_IGNORED]

    def charge(self, spend: Spend, steps: int) -> None:
        self.usage.add(spend, steps)
        if self.turn:
            self.turn.usage.add(spend, steps)

    def left(self, shares: int = 1) -> Allowance:
        turn = self.turn or Turn()
        return budget.left(turn, self.policy, self.allowance, shares)

    def seen_in(self, run: str, now: float) -> None:
        """A run id that the state did not start in means that history was rewound."""
        if run != self.run:
            self.run = run
            self.ledger.lose_track(now)

    def totals(self) -> wire.UsageTotals:
        return cast(wire.UsageTotals, dict(vars(self.usage)))

    def result(self, status: wire.Ending, answer: str) -> wire.Result:
        unknown = list(self.ledger.unknown)
        return {
            "status": status,
            "answer": answer,
            "usage": self.totals(),
            "unknown_effects": unknown,
        }

    def reopen(self, closed_run: str, now: float) -> None:
        """Make the state of a closed run fit to go on from, however that run ended."""
        self.seen_in(closed_run, now)
        self.ledger.abandon(now)
        self.turn, self.ended = None, False


@cache
def _adapter() -> TypeAdapter[State]:
    return TypeAdapter(State)
