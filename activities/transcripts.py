"""A worker's memory of transcripts, so that a history holds each message once.

Nothing depends on it: whatever is missing is fetched from the workflow by query.
"""

import os
from dataclasses import dataclass

from cachetools import LRUCache
from temporalio import activity
from temporalio.exceptions import ApplicationError

from onceward.core import names
from onceward.core.messages import Message
from onceward.core.payloads import Excerpt
from onceward.core.text import size_of

TRANSCRIPT_BYTES = 128_000_000
RECENT_BYTES = 32_000_000
ENTRY_OVERHEAD = 1000


@dataclass(frozen=True)
class _Known:
    version: tuple[str | None, int]
    messages: list[Message]
    size: int


class Transcripts:
    def __init__(self) -> None:
        self._known: LRUCache[str | None, _Known] = LRUCache(
            TRANSCRIPT_BYTES, lambda known: known.size + ENTRY_OVERHEAD
        )
        self._recent: LRUCache[str, Message] = LRUCache(
            RECENT_BYTES, lambda message: size_of(message) + ENTRY_OVERHEAD
        )

    def keep(self, message: Message) -> str:
        """A reference by which the workflow can hand this very message back."""
        ref = os.urandom(6).hex()
        self._recent[ref] = message
        return ref

    def forget(self) -> None:
        self._known.pop(activity.info().workflow_id, None)

    async def resolve(self, excerpt: Excerpt) -> list[Message]:
        info = activity.info()
        version = (info.workflow_run_id, excerpt["epoch"])
        start, end = excerpt["start"], excerpt["start"] + len(excerpt["new"])
        known = self._known.get(info.workflow_id)
        messages = known.messages[:end] if known and known.version == version else []
        if len(messages) >= start:
            for item in excerpt["new"][len(messages) - start :]:
                message = self._recent.pop(item, None) if isinstance(item, str) else item
                if message is None:
                    break
                messages.append(message)
        while len(messages) < end:
            run = activity.client().get_workflow_handle(info.workflow_id or "", run_id=version[0])
            page = await run.query(names.TRANSCRIPT_QUERY, args=[version[1], len(messages), end])
            if not page:
                raise ApplicationError(
                    "The run has moved on since this attempt began.", type="MovedOn"
                )
            messages += page
        self._known[info.workflow_id] = _Known(version, messages, excerpt["size"])
        return messages
