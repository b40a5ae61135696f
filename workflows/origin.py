"""Whose calls are being run: this run's own, or those of a sub-agent."""

from dataclasses import dataclass, field

from onceward.core.entries import Entry
from onceward.core.payloads import Caller, Policy


@dataclass(eq=False)
class Origin:
    """What the calls of one reply have in common."""

    run: str
    caller: Caller
    policy: Policy
    tainted: bool  # Its model had read untrusted content when it chose them.
    inline: int
    request: str | None = None  # A sub-agent's.
    writes: bool = False
    withdrawn: bool = False
    shares: int = 1  # Sub-agents that may run together, and so share the budget.
    written: dict[str, str] = field(default_factory=dict)  # The call for each fingerprint.


@dataclass
class Child:
    """A running sub-agent, as its parent sees it."""

    links: dict[str, str | None] = field(default_factory=dict)  # Each request's `after`.
    active: dict[str, Origin] = field(default_factory=dict)
    writes: list[tuple[str, str]] = field(default_factory=list)  # Each call, and its outcome.
    tainted: bool = False
    forgotten: list[Entry] = field(default_factory=list)

    def remembered(self, last: str | None) -> set[str]:
        """The requests whose results it has had, if `last` is the last of them."""
        chain: set[str] = set()
        while last and last not in chain:
            chain.add(last)
            last = self.links.get(last)
        return chain
