"""How a transcript is made smaller.

It is cut to half of its limit at once: every change to old messages spoils the provider's
prompt cache, so changes should be rare.
"""

from typing import TypeVar

from onceward.core import names
from onceward.core.budget import describe
from onceward.core.messages import (
    AssistantMessage,
    Message,
    ToolMessage,
    current_request,
    note,
    with_calls,
)
from onceward.core.text import head, size_of

Stored = TypeVar("Stored", AssistantMessage, ToolMessage)

LOST = "[The rest is lost.]"
WORTH_A_STUB = 400
SUMMARY_REQUEST = (
    "Summarise the conversation so far, for your own later use: what the user wants, the facts "
    "and identifiers found, what has been done, and what is left. Do not call tools."
)


def _tail(transcript: list[Message], space: int) -> int:
    """The earliest index from which the messages take at most `space` bytes."""
    for index in reversed(range(len(transcript))):
        space -= size_of(transcript[index])
        if space < 0:
            return index + 1
    return 0


def results_to_stub(transcript: list[Message], limit: int) -> list[int]:
    return [
        index
        for index, message in enumerate(transcript[: _tail(transcript, limit * 2 // 5)])
        if message["role"] == "tool" and size_of(message["content"]) > WORTH_A_STUB
    ]


def _pointing(message: Stored, stored_id: str | None) -> Stored:
    pointer = f'[Stored: {names.READ_RESULT}(id="{stored_id}")]'
    message["content"] = f"{message['content']} {pointer if stored_id else LOST}".lstrip()
    if stored_id:
        message["stored"] = stored_id
    return message


def stub(result: ToolMessage, stored_id: str | None) -> ToolMessage:
    start = "" if result["outcome"] == "ok" and "write" not in result else result["content"]
    shorter: ToolMessage = {**result, "content": head(start, 200)}
    return _pointing(shorter, stored_id)


def cut_to_fit(transcript: list[Message], limit: int) -> list[Message]:
    """Where neither a store nor a model is at hand: the oldest results become stubs."""
    excess, fitted = size_of(transcript) - limit, list(transcript)
    for index, message in enumerate(transcript):
        if excess > 0 and message["role"] == "tool" and len(message["content"]) > WORTH_A_STUB:
            fitted[index] = stub(message, message.get("stored"))
            excess -= size_of(message) - size_of(fitted[index])
    return fitted


def cut_for_summary(transcript: list[Message], limit: int) -> int:
    """How many messages to summarise: none if stubs were enough. A result stays with its call."""
    if size_of(transcript) <= limit * 3 // 5:
        return 0
    request = current_request(transcript)
    cut = _tail(transcript, limit // 4)
    # What is kept starts at a user message, or at a reply that follows the current request.
    while cut < len(transcript) and (
        transcript[cut]["role"] == "tool"
        or (cut < request and transcript[cut]["role"] == "assistant")
    ):
        cut += 1
    return 0 if all(index == request for index in range(cut)) else cut


def second_half(messages: list[Message]) -> list[Message]:
    """Fewer messages to summarise, for a model that cannot take them all."""
    kept = messages[len(messages) // 2 + 1 :]
    while kept and kept[0]["role"] == "tool":
        kept = kept[1:]
    return [note("(Earlier messages are left out.)"), *kept]


def summarised(
    transcript: list[Message], cut: int, summary: str, archive_id: str | None, limit: int
) -> list[Message]:
    """Replace the first `cut` messages, but for the current request, with a summary."""
    writes: list[str] = []
    for message, call in with_calls(transcript[:cut]):
        if message["role"] == "assistant":
            writes += message.get("writes", [])
        if call and "write" in message:
            writes.append(describe(call["name"], call["arguments"], message))
    parts = [head(summary, limit // 8)]
    kept: list[str] = []
    space = max(limit // 10, 1500)
    for line in reversed(writes):
        if (space := space - size_of(line)) < 0:
            parts.append("Older writes are listed only in the stored messages.")
            break
        kept.append(line)
    kept.reverse()
    if kept:
        parts.append("\n".join(["Writes already made, which I must not repeat:", *kept]))
    # The summary is the assistant's: it derives from tool output, which is no user's word.
    content = "\n\n".join([*parts, "The messages behind this summary:"])
    request = current_request(transcript)
    return [
        note("Summarise our conversation, with any work already done on my next request."),
        _pointing(AssistantMessage(role="assistant", content=content, writes=kept), archive_id),
        *([transcript[request]] if request < cut else []),
        *transcript[cut:],
    ]
