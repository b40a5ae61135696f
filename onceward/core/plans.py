"""A plan is all that a workflow needs to know about a call, so that it runs no user code."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from onceward.core.records import Record
from onceward.core.risks import Risk
from onceward.core.text import Json

Effect = Literal["read", "idempotent", "once"]

DEFAULT_TIMEOUT = 30.0
DEFAULT_VERSION = "1"


class Retry(Record):
    initial: float = 0.5
    backoff: float = 2
    longest: float | None = 8
    attempts: int = 5
    never: tuple[str, ...] = ()


class Invalid(Record, kw_only=True):
    kind: Literal["invalid"] = "invalid"
    tool: str
    fingerprint: str
    problem: str


class _Valid(Record, kw_only=True):
    tool: str
    arguments: Json  # Validated, with defaults filled in and secrets masked.
    fingerprint: str  # Equal for calls that would do the same thing.
    approval: Risk | None = None  # Why the tool's own policy asks.
    raw: Json | None = None  # The model's own arguments, if `arguments` does not round-trip.
    version: str = DEFAULT_VERSION
    timeout: float = DEFAULT_TIMEOUT
    retry: Retry = Retry()
    untrusted: bool = False
    unseen_url: bool = False


class Read(_Valid, kw_only=True):
    kind: Literal["read"] = "read"
    local: bool = False


class Write(_Valid, kw_only=True):
    kind: Literal["write"] = "write"
    idempotent: bool = False
    reconciles: bool = False
    repeatable: bool = False
    has_namesake: bool = False  # Another agent has a different tool of this name.


class Delegation(_Valid, kw_only=True):
    kind: Literal["delegation"] = "delegation"
    agent: str
    writes: bool = False


Runnable = Read | Write | Delegation
Plan = Annotated[Invalid | Runnable, Field(discriminator="kind")]


def effect_of(plan: Plan) -> Effect:
    if plan.kind == "write":
        return "idempotent" if plan.idempotent else "once"
    return "once" if plan.kind == "delegation" and plan.writes else "read"


def own_risks(plan: Runnable, tainted: bool) -> list[Risk]:
    """The reasons to ask that do not depend on earlier writes."""
    risks = [plan.approval] if plan.approval else []
    if tainted and plan.kind == "write":  # A sub-agent's calls are judged one by one.
        risks.append(Risk("untrusted"))
    if tainted and plan.unseen_url:
        risks.append(Risk("made_up_url"))
    return risks


def batches(plans: Sequence[Plan]) -> list[list[int]]:
    """Positions that may run together: neighbouring reads. A write runs alone."""
    groups: list[list[int]] = []
    for position, plan in enumerate(plans):
        if position and effect_of(plan) == effect_of(plans[position - 1]) == "read":
            groups[-1].append(position)
        else:
            groups.append([position])
    return groups
