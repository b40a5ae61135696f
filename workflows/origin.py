"""Whose calls are being run: this run's own, or those of a sub-agent."""

from dataclasses import dataclass, field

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
    was_warned: bool = False  # Of abandoned writes, in one of its results.
    shares: int = 1  # Sub-agents that may run together, and so share the budget.
    written: dict[str, str] = field(default_factory=dict)  # The call for each fingerprint.
