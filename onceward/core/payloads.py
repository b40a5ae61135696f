"""What workflows and activities say to each other."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from onceward.core.entries import Entry, Reported
from onceward.core.messages import AssistantMessage, Message, ToolMessage
from onceward.core.plans import Delegation, Plan, Read, Runnable, Write
from onceward.core.records import Record
from onceward.core.text import Json, digest

DEFAULT_MODEL_TIMEOUT = 600.0


class Caller(TypedDict):
    scope: str  # Keys, stored results and the trace hang on it.
    agent: NotRequired[str]
    user: NotRequired[str]
    context: NotRequired[Json]
    trace: NotRequired[str]


class Policy(Record):
    """The agent's settings, recorded at the start of each turn."""

    agent: str
    max_steps: int
    approval_timeout: float
    idle_timeout: float
    model_timeout: float
    transcript_limit: int  # Bytes of transcript that the model can take.
    max_tokens: int | None = None
    max_cost_usd: float | None = None
    user_calls_per_minute: int | None = None
    guard_untrusted: bool = True
    notify: bool = False
    indexed: bool = True  # Whether the search attribute is registered.
    metered: bool = False


# The model.


class Excerpt(TypedDict):
    """Tells an activity what the transcript is, without repeating it."""

    epoch: int  # Within an execution and an epoch, the transcript only grows.
    start: int
    new: list[Message | str]  # A string refers to a message that an activity returned.
    size: int


class ModelRequest(Record):
    caller: Caller
    transcript: Excerpt
    step: int
    execution: str = ""  # Where the workflow believes itself to be, if it may be wrong.
    first: bool = False  # Of a turn: the reply must hold the policy.
    closing: bool = False
    stream: bool = False
    chat: bool = False
    stored: bool = False  # There is a stored result for `read_result` to read.
    model: int = 0  # The place in the chain of fallbacks.
    outage: bool = False
    shrink_to: int = 0


def model_key(request: ModelRequest, activity_id: str) -> str:
    """The idempotency key of a model call, for a gateway that can use one."""
    return digest(request.caller["scope"], request.step, request.transcript, activity_id)


class Spend(TypedDict):
    input_tokens: int
    output_tokens: int
    cost_usd: float | None


NOTHING_SPENT: Spend = {"input_tokens": 0, "output_tokens": 0, "cost_usd": 0.0}


class Calls(Record):
    message: AssistantMessage
    plans: tuple[Plan, ...]
    kind: Literal["calls"] = "calls"


class Final(Record):
    """The model has no more to say."""

    kind: Literal["answer", "cut", "refused"]
    message: AssistantMessage


class Mistake(Record):
    problem: str
    message: AssistantMessage | None = None
    kind: Literal["correct"] = "correct"


class Overflow(Record):
    problem: str
    kind: Literal["overflow"] = "overflow"


Said = Annotated[Calls | Final | Mistake | Overflow, Field(discriminator="kind")]


class ModelReply(Record):
    said: Said
    spend: Spend
    ref: str | None = None
    policy: Policy | None = None
    trace: str | None = None
    model: int = 0
    crowded: bool = False  # The prompt nearly filled the model's window.
    misplaced: bool = False  # The activity ran in another execution than the request names.


class Shrunk(TypedDict):
    transcript: list[Message]
    usage: Spend | None


# Tools.


class ToolRequest(Record):
    caller: Caller
    call: Annotated[Read | Write, Field(discriminator="kind")]
    key: str
    inline: int
    execution: str = ""  # For a write: where it was cleared. It runs nowhere else.
    doubt: bool = False  # An earlier call under this key may have taken effect.
    workers: tuple[str, ...] = ()  # For a look-up: where the tool's code may still run.


class ToolReply(Record):
    outcome: Annotated[Reported, Field(discriminator="kind")]
    ref: str | None = None
    # For the audit of a local activity, of which the history has only the result.
    key: str | None = None
    latency_ms: float | None = None


class Claim(Record):
    """From an attempt at a write, before its code runs."""

    activity: str
    worker: str


class ReplanRequest(TypedDict):
    caller: Caller
    tool: str
    arguments: Json


class Reservation(TypedDict):
    id: str
    user: str
    calls: int
    per_minute: int


# Sub-agents.


class Request(Record, kw_only=True):
    """Calls of a sub-agent that the top run must make, because they write or wait."""

    kind: Literal["request"] = "request"
    id: str
    sender: str
    branch: str  # The receiver's, as far as the sender knows.
    after: str | None  # The last request with a write whose results the sub-agent has had.
    run: str
    caller: Caller
    policy: Policy
    tainted: bool
    inline: int
    calls: tuple[str, ...]
    plans: tuple[Annotated[Runnable, Field(discriminator="kind")], ...]


class Reminder(Record):
    """A request is still open. A parent that no longer knows its sender says so."""

    id: str
    sender: str
    withdraws: bool
    kind: Literal["reminder"] = "reminder"


class Results(Record):
    id: str
    run: str
    results: dict[str, ToolMessage]
    seen: str | None  # The `after` of the next request.
    approved: tuple[tuple[str, Delegation], ...] = ()  # These the sub-agent starts itself.
    kind: Literal["results"] = "results"


class Rewound(Record):
    """The parent was reset. It takes only requests that name this branch."""

    branch: str
    kind: Literal["rewound"] = "rewound"


class Disowned(Record):
    kind: Literal["disowned"] = "disowned"


ToParent = Annotated[Request | Reminder, Field(discriminator="kind")]
ToChild = Annotated[Results | Rewound | Disowned, Field(discriminator="kind")]


# Other executions of the conversation.


class Sent(Record):
    text: str
    id: str | None = None


class Survey(Record):
    """What happened on the branches that resets have abandoned."""

    execution: str | None = None  # The one that it was made for.
    until: float = 0  # The time of the last event that was read.
    entries: tuple[Entry, ...] = ()
    messages: tuple[Sent, ...] = ()
    dropped: tuple[str, ...] = ()  # The receipts of messages that a cancel dropped.
    left_out: int = 0  # Messages for which there was no space.
    cancelled: bool = False
    complete: bool = False


class Predecessor(Record):
    execution: str
    state: Json
    certain: bool  # That no execution lies between it and the one that asked.
