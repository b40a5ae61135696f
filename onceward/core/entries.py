"""The words of a call's life: its entry, what can happen to it, and what is to be done next."""

from typing import Literal, final

from onceward.core import sizes
from onceward.core.messages import ToolMessage
from onceward.core.plans import Effect, Runnable, effect_of
from onceward.core.records import Record
from onceward.core.risks import Risk
from onceward.core.text import Json, clip, show, size_of

Stage = Literal[
    "planned", "asked", "cleared", "started", "looking", "done", "failed", "unknown", "not_run"
]
NOT_STARTED = ("planned", "asked", "cleared")
IN_FLIGHT = ("started", "looking")


class Entry(Record, kw_only=True):
    id: str
    agent: str
    tool: str
    arguments: Json
    fingerprint: str
    effect: Effect
    reconciles: bool = False
    stage: Stage = "planned"
    key: str = ""
    result: ToolMessage | None = None
    request: str | None = None  # The request in which a sub-agent asked for it.
    # Clearance.
    shown: tuple[str, ...] | None = None  # The risks that its approver was shown.
    paced: bool = False  # It has had its turn under the limits.
    # Attempts.
    doubt: bool = False  # An earlier call under its key may have taken effect.
    dispatches: int = 0
    reruns: int = 0
    settles_at: float | None = None  # When no attempt can land any more; None if one always can.
    workers: tuple[str, ...] = ()  # The processes in which its code may still run.
    suspicion: Literal["open", "refuted", "unsettled"] | None = None  # That it ran before a reset.
    # Rewinds.
    abandoned: bool = False  # It happened where the model no longer sees it.
    told: bool = False
    tainted: bool = False


def describing(plan: Runnable) -> Json:
    """The fields of an entry that come from its plan."""
    return {
        "tool": plan.tool,
        "arguments": plan.arguments,
        "fingerprint": plan.fingerprint,
        "effect": effect_of(plan),
        "reconciles": plan.kind == "write" and plan.reconciles,
    }


def shortened(arguments: Json, limit: int = sizes.UNKNOWN_EFFECTS // 4) -> Json:
    if size_of(arguments) <= limit:
        return arguments
    return {"(shortened; see the audit)": clip(show(arguments), min(2000, limit // 6))}


# Events before the start.


class Judged(Record):
    risks: tuple[Risk, ...]


class Recorded(Record):
    """An abandoned write is identical, and done."""

    twin: str
    key: str
    result: ToolMessage


class Suspected(Record):
    """An abandoned write is identical, and its outcome is unknown."""

    settles_at: float | None
    workers: tuple[str, ...]


class Approved(Record):
    edited: Runnable | None = None


class Paced(Record):
    pass


class Stopped(Record):
    """By a refusal, a limit, a cancel or the end of the run."""

    result: ToolMessage


# Events that an activity reports.


class Succeeded(Record):
    result: ToolMessage
    kind: Literal["succeeded"] = "succeeded"


class Failed(Record):
    """Nothing happened."""

    result: ToolMessage
    kind: Literal["failed"] = "failed"


class Unclear(Record):
    result: ToolMessage
    remaining: float = 0  # Seconds until the attempt's deadline.
    code: Literal["ended", "running", "unseen"] = "ended"
    kind: Literal["unclear"] = "unclear"


class Misplaced(Record):
    """It did not run: the run was reset since the call was cleared."""

    execution: str = ""  # The one that it found itself in.
    kind: Literal["misplaced"] = "misplaced"


class NotFound(Record):
    may_run: bool = False  # The tool's code may have been running while `reconcile` looked.
    kind: Literal["not_found"] = "not_found"


Reported = Succeeded | Failed | Unclear | Misplaced | NotFound


class Unreported(Record):
    """Its activity failed for good."""

    cause: Literal["timeout", "clean", "cancelled", "other"]
    text: str
    claimed: bool = False
    untrusted: bool = False


class Attempted(Record):
    """What came of a dispatch or a look-up, with what only the workflow knows of it."""

    outcome: Reported | Unreported
    began: float = 0  # A look-up began no earlier than this.
    ended: float = 0
    workers: tuple[str, ...] = ()  # The processes that claimed it.
    cancelled: bool = False


Event = Judged | Recorded | Suspected | Approved | Paced | Stopped | Attempted


class Judge(Record):
    pass


class Ask(Record):
    risks: tuple[Risk, ...]


class Pace(Record):
    pass


class Dispatch(Record):
    pass


class LookUp(Record):
    not_before: float | None = None


@final
class Report(Record):
    result: ToolMessage


Action = Judge | Ask | Pace | Dispatch | LookUp | Report
