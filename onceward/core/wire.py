"""The public JSON contract: a run's input, its signals, its status and its result."""

import json
from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

from onceward.core import sizes
from onceward.core.errors import UsageError
from onceward.core.text import Json, explain, parse_object, size_of


def _within(limit: int) -> AfterValidator:
    def check(value: Any) -> Any:
        if (size := size_of(value)) > limit:
            raise ValueError(f"it takes {size:,} bytes as JSON, and the limit is {limit:,}")
        return parse_object(json.dumps(value)) if isinstance(value, dict) else value

    return AfterValidator(check)


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text


Name = Annotated[str, Field(min_length=1, max_length=200)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_not_blank), _within(sizes.MESSAGE)]


class _Strict(BaseModel):
    """A bare string stands for the first field."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class Start(_Strict):
    prompt: Text
    agent: Name | None = None
    user: Name | None = None
    context: Annotated[Json, _within(sizes.CONTEXT)] | None = None
    chat: bool = False
    stream: bool = False


class Approve(_Strict):
    id: Name
    by: Name | None = None
    arguments: Annotated[Json, _within(sizes.MESSAGE)] | None = None


class Reject(_Strict):
    id: Name
    by: Name | None = None
    reason: Annotated[str, Field(max_length=2000)] | None = None


class Send(_Strict):
    text: Text
    id: Name | None = None


class Reopen(_Strict):
    """The input of an execution that goes on from a closed one."""

    after: str
    text: Text
    id: Name


Shape = TypeVar("Shape", bound=_Strict)


def parse(shape: type[Shape], *values: Any) -> Shape:
    if len(values) != 1:
        raise UsageError(f"expected one JSON value, got {len(values)}")
    value = values[0]
    if isinstance(value, str):
        value = {next(iter(shape.model_fields)): value}
    if not isinstance(value, dict):
        raise UsageError("expected a JSON string or object")
    try:
        return shape.model_validate(value)
    except (TypeError, ValueError) as error:
        raise UsageError(explain(error)) from None


def check(shape: type[Shape], **fields: Any) -> Shape:
    """For clients: refuse at once what the run would refuse."""
    try:
        return parse(shape, fields)
    except UsageError as error:
        raise UsageError(f"Bad input: {error}") from None


class UsageTotals(TypedDict):
    steps: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None


class UnknownEffect(TypedDict):
    tool: str
    arguments: Json
    idempotency_key: str


class Pending(TypedDict):
    id: str
    tool: str
    arguments: Json
    reason: str
    deadline: str


class Waiting(Pending):
    """A pending call, for someone who does not know its run."""

    run: str
    user: str | None


class Ignored(TypedDict):
    signal: str
    reason: str


class Decision(TypedDict):
    id: str
    verdict: Literal["approved", "rejected", "expired", "cancelled", "withdrawn"]
    by: NotRequired[str]
    reason: NotRequired[str]
    edit: NotRequired[str]  # A digest of the edited arguments.


Ending = Literal["answered", "limit_reached", "refused"]


class Result(TypedDict):
    status: Ending
    answer: str
    usage: UsageTotals
    unknown_effects: list[UnknownEffect]


class Status(TypedDict):
    state: Literal["running", "waiting_approval", "idle", "done"]
    answer: str | None
    pending: list[Pending]
    ignored: list[Ignored]
    unknown_effects: list[UnknownEffect]
    usage: UsageTotals
    retrying: NotRequired[str]
    rate_limited_until: NotRequired[str]
    writing: NotRequired[UnknownEffect]
    error: NotRequired[str]  # Added by the client, for a run that did not complete.


class Relay(_Strict):
    """From a sub-agent of format 1 to its parent: a call began to wait, or stopped waiting."""

    model_config = ConfigDict(strict=False)

    id: Name
    child: str
    pending: Pending | None = None
