"""What the workflow and its activities say to each other. All of it is plain JSON."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from onceward.core.messages import Message
from onceward.core.text import Json, digest

Effect = Literal["read", "idempotent", "once"]

DEFAULT_TIMEOUT = 30.0
DEFAULT_MODEL_TIMEOUT = 600.0
DEFAULT_VERSION = "1"


class Caller(TypedDict):
    scope: str  # Names the conversation: keys, stored results and the trace hang on it.
    agent: NotRequired[str]
    user: NotRequired[str]
    context: NotRequired[Json]
    trace: NotRequired[str]


class Retry(TypedDict):
    initial: float
    backoff: float
    longest: float | None
    attempts: int
    never: list[str]


class Plan(TypedDict):
    """All that the workflow needs to know about a call. A missing key has its default."""

    tool: str
    arguments: Json  # Validated, with defaults filled in and secrets masked.
    effect: Effect
    fingerprint: str  # Equal for calls that would do the same thing.
    problem: NotRequired[str]  # Why it cannot run.
    raw: NotRequired[Json]  # The model's own arguments, if `arguments` does not round-trip.
    version: NotRequired[str]
    timeout: NotRequired[float]
    retry: NotRequired[Retry]
    approval: NotRequired[str]  # Why the tool's policy asks.
    reconcile: NotRequired[bool]
    local: NotRequired[bool]
    untrusted: NotRequired[bool]
    unseen_url: NotRequired[bool]
    subagent: NotRequired[str]


class Policy(TypedDict):
    """The agent's settings, recorded at the start of each turn."""

    agent: str
    max_steps: int
    max_tokens: int | None
    max_cost_usd: float | None
    approval_timeout: float
    user_calls_per_minute: int | None
    idle_timeout: float
    model_timeout: float
    room: int  # Bytes of transcript that the model can take.
    guard_untrusted: bool
    notify: bool
    indexed: bool  # Whether the search attribute is registered.
    metered: bool


class Excerpt(TypedDict):
    """Tells an activity what the transcript is, without repeating it."""

    epoch: int  # Within a run and an epoch, the transcript only grows.
    start: int
    new: list[Message | str]  # A string refers to a message that an activity returned.
    size: int


class ModelRequest(TypedDict):
    caller: Caller
    transcript: Excerpt
    step: int
    first: NotRequired[bool]  # Of a turn: the reply must hold the policy.
    closing: NotRequired[bool]
    stream: NotRequired[bool]
    chat: NotRequired[bool]
    stored: NotRequired[bool]  # There is a stored result for `read_result` to read.
    model: NotRequired[int]  # The place in the chain of fallbacks.
    outage: NotRequired[bool]
    room: NotRequired[int]  # For shrinking.


def model_key(request: ModelRequest, activity_id: str) -> str:
    """The idempotency key of a model call, for a gateway that can use one."""
    return digest(request["caller"]["scope"], request["step"], request["transcript"], activity_id)


class Spend(TypedDict):
    input_tokens: int
    output_tokens: int
    cost_usd: float | None


NOTHING_SPENT: Spend = {"input_tokens": 0, "output_tokens": 0, "cost_usd": 0.0}

ReplyKind = Literal["calls", "answer", "cut", "refused", "correct", "overflow"]


class ModelReply(TypedDict):
    kind: ReplyKind
    usage: Spend
    message: NotRequired[Message]
    ref: NotRequired[str]
    plans: NotRequired[list[Plan]]
    problem: NotRequired[str]  # For "correct" and "overflow".
    crowded: NotRequired[bool]  # The prompt nearly filled the model's window.
    policy: NotRequired[Policy]
    model: NotRequired[int]
    run: NotRequired[str]  # With `policy`: the run id that the activity saw.
    trace: NotRequired[str]


class Shrunk(TypedDict):
    transcript: list[Message]
    usage: Spend | None


class ToolRequest(TypedDict):
    caller: Caller
    plan: Plan
    key: str
    inline: int
    run: NotRequired[str]  # For writes: the run in which the call was cleared.
    doubt: NotRequired[bool]  # An earlier call under this key may have taken effect.


class ToolReply(TypedDict):
    message: Message
    ref: NotRequired[str]
    run: NotRequired[str]  # With "reset": the new run id.
    remaining: NotRequired[float]  # With "unknown": seconds until the attempt's deadline.
    running: NotRequired[bool]  # The tool's code outlasted its timeout and could not be stopped.
    # For the audit of a local activity, of which the history has only the result.
    key: NotRequired[str]
    latency_ms: NotRequired[float]


class ReplanRequest(TypedDict):
    caller: Caller
    tool: str
    arguments: Json


class Reservation(TypedDict):
    id: str
    user: str
    calls: int
    per_minute: int
