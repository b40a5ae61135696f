"""Heartbeats on a timer: they reveal a dead worker, bring cancellation, and carry streamed text."""

import asyncio
from typing import Self

from temporalio import activity

from onceward.core import sizes
from onceward.core.text import head, wellformed

INTERVAL = 1.5
STREAM_INTERVAL = 0.04


class Heartbeat:
    """An activity that ends within the interval sends none."""

    def __enter__(self) -> Self:
        self._pieces: list[str] = []
        self._due_soon = False
        self._timer = asyncio.get_running_loop().call_later(INTERVAL, self._beat)
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def stream(self, text: str) -> None:
        self._pieces.append(text)
        if not self._due_soon:
            self._due_soon = True
            self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(STREAM_INTERVAL, self._beat)

    def _beat(self) -> None:
        if self._pieces:
            self._pieces = ["".join(self._pieces)]
            text = wellformed(head(self._pieces[0], sizes.REPLY))
            activity.heartbeat({"attempt": activity.info().attempt, "text": text})
        else:
            activity.heartbeat()
        self._due_soon = False
        self._timer = asyncio.get_running_loop().call_later(INTERVAL, self._beat)
