"""The workflow's copy of the messages, and how little of it an activity needs to be sent."""

from onceward.core import sizes
from onceward.core.messages import Message
from onceward.core.payloads import Excerpt
from onceward.core.text import size_of


class Transcript:
    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages
        self.epoch = 0
        self.size = size_of(messages)
        # Carried messages are in the history already, so an activity queries for them.
        self._sent = len(messages)
        self._refs: dict[int, str] = {}

    def append(self, message: Message, ref: str | None = None) -> None:
        self.messages.append(message)
        self.size += size_of(message) + 1
        if ref:
            self._refs[len(self.messages) - 1] = ref

    def put(self, index: int, message: Message, ref: str | None = None) -> None:
        """Replace a message that no activity has seen yet."""
        self.size += size_of(message) - size_of(self.messages[index])
        self.messages[index] = message
        if ref:
            self._refs[index] = ref

    def retract(self) -> None:
        """Take the last message back, before any activity has seen it."""
        self.size -= size_of(self.messages.pop()) + 1
        self._refs.pop(len(self.messages), None)

    def rewrite(self, messages: list[Message]) -> None:
        self.messages[:] = messages
        self.epoch += 1
        self.size, self._sent, self._refs = size_of(messages), len(messages), {}

    def excerpt(self) -> Excerpt:
        """The messages added since the last excerpt, by reference where there is one."""
        start, self._sent = self._sent, len(self.messages)
        new = [self._refs.pop(index, self.messages[index]) for index in range(start, self._sent)]
        return {"epoch": self.epoch, "start": start, "new": new, "size": self.size}

    def page(self, epoch: int, start: int, end: int) -> list[Message]:
        """Messages from `start` on, as many as fit a payload. None for a stale epoch."""
        page: list[Message] = []
        space = sizes.TRANSCRIPT
        for message in self.messages[start:end] if epoch == self.epoch else []:
            page.append(message)
            if (space := space - size_of(message)) < 0:
                break
        return page
