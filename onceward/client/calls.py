"""What a history says of one tool call."""

from dataclasses import dataclass, field
from datetime import UTC

from temporalio.api.history.v1 import HistoryEvent

from onceward.client.entries import ToolEntry
from onceward.core.messages import ToolMessage
from onceward.core.payloads import ToolRequest
from onceward.core.plans import Invalid, Plan, effect_of


@dataclass(eq=False)
class CallRecord:
    entry: ToolEntry
    plan: Plan
    tainted: bool
    request: str | None = None  # The sub-agent's, if this run made the call for one.
    last: HistoryEvent | None = None  # That told something new. None while it is only planned.
    began: HistoryEvent | None = None  # Its last dispatch.
    dispatched: ToolRequest | None = None
    result: ToolMessage | None = None  # Whole, where the entry's may be cut.
    workers: list[str] = field(default_factory=list)  # Those that claimed it.


def planned(run: str, call: str, plan: Plan, event: HistoryEvent) -> ToolEntry:
    is_invalid = isinstance(plan, Invalid)
    return {
        "type": "tool",
        "run": run,
        "time": time_of(event),
        "call": call,
        "tool": plan.tool,
        "arguments": {} if isinstance(plan, Invalid) else plan.arguments,
        "effect": effect_of(plan),
        "outcome": "invalid" if is_invalid else "not run",
        "result": plan.problem if isinstance(plan, Invalid) else None,
        "latency_ms": None,
        "attempts": 0,
        "key": None,
        "decisions": [],
    }


def time_of(event: HistoryEvent) -> str:
    return event.event_time.ToDatetime(UTC).isoformat(timespec="milliseconds")


def seconds_of(event: HistoryEvent) -> float:
    return event.event_time.ToNanoseconds() / 1e9
