"""A run's line to its running sub-agents."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import Any

from temporalio import workflow

from onceward.core import names
from onceward.core.entries import Entry
from onceward.core.payloads import Rewound, ToChild
from onceward.core.records import dump
from onceward.workflows.background import Background, deliver
from onceward.workflows.origin import Origin

FIRST_CHECK, LONGEST_CHECK = 2.0, 3600.0


@dataclass
class Child:
    ending: asyncio.Future[Any]
    links: dict[str, str | None] = field(default_factory=dict)  # Each request's `after`.
    active: dict[str, Origin] = field(default_factory=dict)
    writes: list[tuple[str, str]] = field(default_factory=list)  # Each call, and its outcome.
    tainted: bool = False
    was_warned: bool = False
    forgotten: list[Entry] = field(default_factory=list)
    _awaited: asyncio.Future[Any] | None = None

    def shield(self, ending: asyncio.Future[Any]) -> asyncio.Future[Any]:
        self._awaited = asyncio.shield(ending)
        return self._awaited

    def give_up(self) -> None:
        """Cancelling `ending` itself would wait for the child to confirm."""
        if self._awaited:
            self._awaited.cancel()

    def remembered(self, last: str | None) -> set[str]:
        """The requests whose results it has had, if `last` is the last of them."""
        chain: set[str] = set()
        while last and last not in chain:
            chain.add(last)
            last = self.links.get(last)
        return chain

    def withdraw(self) -> None:
        for origin in self.active.values():
            origin.withdrawn = True


class Children:
    def __init__(self) -> None:
        self.running: dict[str, Child] = {}
        self._background = Background()
        self._telling: set[tuple[str, ToChild]] = set()

    def tell(self, child_id: str, message: ToChild) -> None:
        """Once, however many of its old requests a reset has delivered together."""

        async def tell() -> None:
            await deliver(child_id, names.TO_CHILD_SIGNAL, dump(message))
            self._telling.discard((child_id, message))

        if (child_id, message) not in self._telling:
            self._telling.add((child_id, message))
            self._background.start(tell())

    def after_reset(self, branch: str) -> None:
        for child_id, child in self.running.items():
            child.withdraw()
            self._background.start(self._watch(child_id, child, branch))

    async def _watch(self, child_id: str, child: Child, branch: str) -> None:
        """It may report its end to another branch, or have done so, so this one keeps asking."""
        delay = FIRST_CHECK
        while not child.ending.done() and branch == str(workflow.random_seed()):
            is_there = await deliver(child_id, names.TO_CHILD_SIGNAL, dump(Rewound(branch)))
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(
                    child.ending.done,
                    timeout=delay if is_there else FIRST_CHECK,
                    timeout_summary="Check on a sub-agent",
                )
            if child_id not in self.running:
                return
            if not is_there and not child.ending.done():
                child.give_up()
            delay = min(delay * 2, LONGEST_CHECK)
