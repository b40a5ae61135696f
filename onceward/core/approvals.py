"""How a request for approval is named, shown and answered."""

import contextlib
import json
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from onceward.core.messages import ToolMessage, observation
from onceward.core.plans import Runnable
from onceward.core.text import Json, clip, code_span, digest, shell_word, show, size_of
from onceward.core.wire import Approve, Decision, Pending, Reject

MAX_DETAILS = 16_000
WITHDRAWN = observation("skipped", "Not run: the request for it was withdrawn.")
MASKED = "**********"  # How pydantic shows a secret.


def approval_id(branch: str, serial: int, fingerprint: str) -> str:
    """Bound to one call on one branch. The letter keeps it from being read as a JSON number."""
    return "a" + digest(branch, serial, fingerprint, length=11)


def signal_name(answer: Approve | Reject) -> str:
    return "approve" if isinstance(answer, Approve) else "reject"


def decision_of(signal: Approve | Reject) -> Decision:
    approved = isinstance(signal, Approve)
    decision: Decision = {"id": signal.id, "verdict": "approved" if approved else "rejected"}
    if signal.by:
        decision["by"] = signal.by
    if isinstance(signal, Reject) and signal.reason:
        decision["reason"] = signal.reason
    if isinstance(signal, Approve) and signal.arguments is not None:
        decision["edit"] = digest(signal.arguments, length=12)
    return decision


def too_late(decision: Decision) -> str:
    by = f" by {decision['by']}" if "by" in decision else ""
    return f"{decision['id']} was already {decision['verdict']}{by}"


def refusal(decision: Decision) -> ToolMessage:
    """What the model is told about a call that was not approved."""
    if decision["verdict"] == "expired":
        return observation(
            "expired", "Not run: rejected, because the request for approval expired."
        )
    if decision["verdict"] == "withdrawn":
        return WITHDRAWN
    reason = f" Reason: {decision['reason']}" if "reason" in decision else ""
    return observation("rejected", f"Not run: the approver rejected this call.{reason}")


def is_altered(typed: Any, shown: Any) -> bool:
    """Whether validation made something else of an edit than its approver typed."""
    if isinstance(typed, dict) and isinstance(shown, dict):
        return any(name not in shown or is_altered(typed[name], shown[name]) for name in typed)
    if isinstance(typed, list) and isinstance(shown, list):
        return len(typed) != len(shown) or any(map(is_altered, typed, shown))
    with contextlib.suppress(ArithmeticError):
        return Decimal(str(typed)) != Decimal(str(shown))
    return shown not in (typed, MASKED)


def unmasked(typed: Json, written: Json) -> Json:
    """An edit keeps each secret whose mask it leaves under the same name."""
    kept = {}
    for name, value in typed.items():
        if isinstance(value, dict) and isinstance(written.get(name), dict):
            kept[name] = unmasked(value, written[name])
        elif value != MASKED:
            kept[name] = value
        elif name in written:  # Otherwise it is a default.
            kept[name] = written[name]
    return kept


def after_edit(plan: Runnable, result: ToolMessage) -> ToolMessage:
    arguments = clip(show(plan.arguments), 2000)
    content = f"The approver edited the arguments to {arguments}. Result: {result['content']}"
    return {**result, "content": content}


def markdown(call: Pending, workflow_id: str) -> str:
    """For the Temporal UI. Arguments are shown whole or not at all."""
    if size_of(call["arguments"]) > MAX_DETAILS // 2:
        return "**Waiting for approval:** a call too long to show: `onceward approvals`"
    signal = (
        f"temporal workflow signal -w {shell_word(workflow_id)} --name approve "
        f"--input {shell_word(json.dumps(call['id']))}"
    )
    return (
        f"**Waiting for approval:** {code_span(call['tool'] + ' ' + show(call['arguments']))}"
        f"\n\n{code_span(call['reason'])} Expires {call['deadline']}."
        f"\n\n`onceward approve {call['id']}` or {code_span(signal)}"
    )


def details(heading: str, calls: Iterable[str]) -> str:
    parts, space = [heading], MAX_DETAILS
    for call in calls:
        if (space := space - len(call)) < 0:
            parts.append("More are waiting: `onceward approvals`")
            break
        parts.append(call)
    return "\n\n".join(parts)
