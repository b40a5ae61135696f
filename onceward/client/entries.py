"""What the audit and the events are made of. Each is plain JSON."""

from dataclasses import dataclass
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from onceward.core import wire
from onceward.core.plans import Effect
from onceward.core.text import Json

Kind = Literal[
    "text",  # {"text"}: more of the reply that is being streamed.
    "discard",  # Drop the text streamed since the last "model" event: the call is being retried.
    "retrying",  # {"reason"}
    "model",  # An audit entry: the model has replied.
    "call",  # An audit entry: a tool call has started.
    "result",  # The same entry, with its outcome.
    "approval",  # A waiting call.
    "decision",
    "answer",  # A result, with the `message_id` that it answers.
]


@dataclass(frozen=True)
class Event:
    kind: Kind
    run: str  # A sub-agent's events have its id.
    data: Json


class TextEntry(TypedDict):
    """A message, one that a cancel dropped, or a history that is no longer kept."""

    type: Literal["message", "dropped", "gap"]
    run: str
    time: NotRequired[str]
    text: str


class ModelEntry(TypedDict):
    type: Literal["model", "shrink"]
    run: str
    time: str
    step: int
    outcome: str
    result: str
    latency_ms: float
    attempts: int
    key: str
    input_tokens: NotRequired[int]
    output_tokens: NotRequired[int]
    cost_usd: NotRequired[float | None]


class DecisionEntry(wire.Decision):
    time: str


class ToolEntry(TypedDict):
    type: Literal["tool"]
    run: str
    time: str
    call: str
    tool: str
    arguments: Json
    effect: Effect
    outcome: str
    result: str | None
    latency_ms: float | None
    attempts: int
    key: str | None
    decisions: list[DecisionEntry]
    lookups: NotRequired[int]
    subagent: NotRequired[str]
    abandoned: NotRequired[bool]  # It was made before a reset, and not asked for again.
    recorded: NotRequired[bool]  # It got the result of an abandoned write, and did not run.


AuditEntry = TextEntry | ModelEntry | ToolEntry
