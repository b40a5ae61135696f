"""The transcript's messages, in our own terms. A result belongs to its call by position."""

from typing import Annotated, Literal, NotRequired, final

from pydantic import Field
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
]


class Call(TypedDict):
    id: str
    name: str
    arguments: str
    extra: NotRequired[Json]


@final
class UserMessage(TypedDict):
    role: Literal["user"]
    content: str
    note: NotRequired[bool]  # Written by Onceward, not by the user.
    untrusted: NotRequired[bool]  # Written by a model that may be misled.


@final
class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    calls: NotRequired[list[Call]]
    extra: NotRequired[Json]  # Reasoning and signatures, for the endpoint named by `origin`.
    origin: NotRequired[str]
    # On a summary: the writes of the messages that it replaces, and where those are stored.
    writes: NotRequired[list[str]]
    stored: NotRequired[str]


@final
class ToolMessage(TypedDict):
    role: Literal["tool"]
    content: str
    outcome: Outcome
    write: NotRequired[bool]
    untrusted: NotRequired[bool]
    stored: NotRequired[str]  # Where the whole result is, if this is a preview or a stub.


Message = Annotated[UserMessage | AssistantMessage | ToolMessage, Field(discriminator="role")]


def observation(outcome: Outcome, content: str) -> ToolMessage:
    return {"role": "tool", "content": content, "outcome": outcome}


def note(content: str) -> UserMessage:
    return {"role": "user", "content": content, "note": True}


def current_request(transcript: list[Message]) -> int:
    """The index of the last thing that the user said."""
    return next(
        index
        for index in reversed(range(len(transcript)))
        if transcript[index]["role"] == "user" and "note" not in transcript[index]
    )


def last_answer(transcript: list[Message]) -> str:
    return next((m["content"] for m in reversed(transcript) if m["role"] == "assistant"), "")


def with_calls(messages: list[Message]) -> list[tuple[Message, Call | None]]:
    """Each message, with the call that it answers if it is a result."""
    paired: list[tuple[Message, Call | None]] = []
    calls = iter(list[Call]())
    for message in messages:
        if "calls" in message:
            calls = iter(message["calls"])
        paired.append((message, next(calls) if message["role"] == "tool" else None))
    return paired
