"""Handing each signal to the part that it is for. A bad one changes nothing, and is listed."""

from collections.abc import Sequence
from typing import Any

from onceward.core import names, parsing, wire
from onceward.core.errors import UsageError
from onceward.core.payloads import Sent, ToParent
from onceward.core.text import explain
from onceward.workflows.conversation import Conversation
from onceward.workflows.inputs import decoded


def receive(conversation: Conversation, signal: str, raw: Sequence[Any]) -> ToParent | None:
    """Gives back a sub-agent's request, which takes time to serve."""
    state, conversation.has_begun = conversation.state, True
    try:
        match signal, decoded(raw, is_signal=True):
            case "approve", values:
                conversation.approvals.receive(wire.parse(wire.Approve, *values))
            case "reject", values:
                conversation.approvals.receive(wire.parse(wire.Reject, *values))
            case "message", values:
                message = wire.parse(wire.Send, *values)
                state.enqueue(Sent(message.text, message.id))
            case "end", values if all(value in (None, "", {}) for value in values):
                state.ended = True
            case "end", _:
                raise UsageError("it takes no input")
            case names.CLAIM_SIGNAL, [value]:
                claim = parsing.claim(value)
                conversation.claims[claim.activity].append(claim.worker)
            case names.TO_PARENT_SIGNAL, [value]:
                return parsing.to_parent(value)
            case names.TO_CHILD_SIGNAL, [value]:
                conversation.parent.receive(parsing.to_child(value))
            case names.RELAY_SIGNAL, values:
                news = wire.parse(wire.Relay, *values)
                conversation.format1.relay(news, news.child in conversation.children.running)
            case _:
                raise UsageError("unknown signal; use approve, reject, message or end")
    except ValueError as error:
        state.ignore(signal, explain(error))
    return None
