"""The conversation, in our own terms. A result belongs to its call by position."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from onceward.core.text import Json

Outcome = Literal[
    "ok",
    "error",  # It ran and changed nothing.
    "unknown",
    "rejected",
    "expired",
    "cancelled",
    "invalid",  # It did not run: an unknown tool, bad arguments or a changed definition.
    "skipped",  # It did not run: a duplicate, or a limit.
    # These three pass between activities and the workflow, and never reach the model.
    "unstarted",
    "reset",
    "absent",
]


class Call(TypedDict):
    id: str
    name: str
    arguments: str
    extra: NotRequired[Json]


class Message(TypedDict):
    role: Literal["user", "assistant", "tool"]
    content: str
    # Assistant messages.
    calls: NotRequired[list[Call]]
    extra: NotRequired[Json]  # Reasoning and signatures, for the endpoint named by `origin`.
    origin: NotRequired[str]
    writes: NotRequired[list[str]]  # On a summary: the writes of the turns that it replaces.
    # Tool messages.
    outcome: NotRequired[Outcome]
    write: NotRequired[bool]
    untrusted: NotRequired[bool]
    stored: NotRequired[str]  # Where the whole result is, if this is a preview or a stub.
    # User messages.
    note: NotRequired[bool]  # Written by Onceward, not by the user.


def observation(outcome: Outcome, content: str) -> Message:
    return {"role": "tool", "content": content, "outcome": outcome}


def note(content: str) -> Message:
    return {"role": "user", "content": content, "note": True}


def current_request(transcript: list[Message]) -> int:
    """The index of the last thing that the user said."""
    return next(
        index
        for index in reversed(range(len(transcript)))
        if transcript[index]["role"] == "user" and "note" not in transcript[index]
    )


def with_calls(messages: list[Message]) -> list[tuple[Message, Call | None]]:
    """Each message, with the call that it answers if it is a result."""
    paired: list[tuple[Message, Call | None]] = []
    calls = iter(list[Call]())
    for message in messages:
        if "calls" in message:
            calls = iter(message["calls"])
        paired.append((message, next(calls) if message["role"] == "tool" else None))
    return paired
