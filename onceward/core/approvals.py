"""How a request for approval is named, shown and answered."""

import json
from collections.abc import Iterable

from onceward.core.messages import Message, observation
from onceward.core.payloads import Plan
from onceward.core.text import clip, code_span, digest, shell_word, show, size_of
from onceward.core.wire import Approve, Decision, Pending, Reject

MAX_DETAILS = 16_000


def approval_id(run: str, serial: int, plan: Plan) -> str:
    """Bound to one call in one run. The letter keeps it from being read as a JSON number."""
    return "a" + digest(run, serial, plan["fingerprint"], length=11)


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


def refusal(decision: Decision) -> Message:
    """What the model is told about a call that was not approved."""
    if decision["verdict"] == "expired":
        return observation(
            "expired", "Not run: rejected, because the request for approval expired."
        )
    reason = f" Reason: {decision['reason']}" if "reason" in decision else ""
    return observation("rejected", f"Not run: the approver rejected this call.{reason}")


def after_edit(plan: Plan, result: Message) -> Message:
    arguments = clip(show(plan["arguments"]), 2000)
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
