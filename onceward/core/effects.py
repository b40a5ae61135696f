"""The rules that keep a side effect from happening twice or unasked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from typing_extensions import TypedDict

from onceward.core import sizes
from onceward.core.messages import Message, Outcome, observation
from onceward.core.payloads import DEFAULT_TIMEOUT, Effect, Plan
from onceward.core.text import Json, clip, digest, show, size_of

# Lets an attempt report its own timeout before the server gives up on it.
REPORTING_GRACE = 1.0
# How long after an attempt's deadline a request may still be committing at the other side.
SETTLING_DELAY = 2.0
MAX_RERUNS = 2
MAX_DISPATCHES = 8
MAX_COUNTERS = 2000

AFTER_UNKNOWN = "An earlier call of this tool has an unknown outcome: this may duplicate it."
AFTER_RESET = "The run was reset, or lost a sub-agent: this may duplicate an earlier call."

Failure = Literal["timeout", "clean", "cancelled", "other"]


class UnknownEffect(TypedDict):
    tool: str
    arguments: Json
    idempotency_key: str


class Write(TypedDict):
    effect: UnknownEffect
    fingerprint: str
    idempotent: bool
    delegated: bool


@dataclass
class Ledger:
    """What a conversation knows about its own writes."""

    scope: str
    generation: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    open_keys: dict[str, str] = field(default_factory=dict)
    unknown: list[UnknownEffect] = field(default_factory=list)
    in_flight: Write | None = None
    untrusted: bool = False
    reset_at: float | None = None
    replaying: bool = False  # Working on messages that were worked on before the reset.

    def lose_track(self, now: float) -> None:
        """Writes may have happened that this ledger has no record of."""
        self.reset_at, self.replaying = now, True

    def abandon(self, now: float) -> None:
        """The write in flight, if there is one, will never report."""
        if self.in_flight and self.in_flight["delegated"]:
            self.lose_track(now)
        self.settle("unknown")

    def key(self, plan: Plan) -> str:
        """The same until an identical call has ended with a known outcome."""
        fingerprint = plan["fingerprint"]
        return self.open_keys.get(fingerprint) or digest(
            self.scope, self.generation, fingerprint, self.counts.get(fingerprint, 0)
        )

    def in_doubt(self, plan: Plan) -> bool:
        """Whether an earlier attempt under this call's key may have taken effect."""
        return plan["effect"] == "idempotent" and (
            plan["fingerprint"] in self.open_keys or self.replaying
        )

    def may_duplicate(self, plan: Plan) -> bool:
        if plan["effect"] == "idempotent" and plan["fingerprint"] in self.open_keys:
            return False
        return any(effect["tool"] == plan["tool"] for effect in self.unknown)

    def needs_fresh_approval(self, plan: Plan) -> bool:
        return plan["effect"] == "once" and self.reset_at is not None and "reconcile" not in plan

    def is_full(self) -> bool:
        """An unknown effect is never forgotten, so past a limit writes are refused instead."""
        return bool(self.unknown) and size_of(self.unknown) > sizes.UNKNOWN_EFFECTS

    def begin(self, plan: Plan) -> None:
        """Record a write before it starts, so that it is unknown if the run is terminated."""
        arguments = plan["arguments"]
        if size_of(arguments) > sizes.UNKNOWN_EFFECTS // 4:
            arguments = {"(shortened; see the audit)": clip(show(arguments), 2000)}
        self.in_flight = {
            "effect": {
                "tool": plan["tool"],
                "arguments": arguments,
                "idempotency_key": self.key(plan),
            },
            "fingerprint": plan["fingerprint"],
            "idempotent": plan["effect"] == "idempotent",
            "delegated": "subagent" in plan,
        }

    def settle(self, outcome: Outcome) -> None:
        """Record how the write in flight ended."""
        write, self.in_flight = self.in_flight, None
        if write is None:
            return
        effect, fingerprint = write["effect"], write["fingerprint"]
        was_open = write["idempotent"] and fingerprint in self.open_keys
        if outcome == "unknown":
            if not was_open:
                self.unknown.append(effect)
            self.open_keys[fingerprint] = effect["idempotency_key"]
        elif outcome == "ok" or (outcome == "error" and not was_open):
            if was_open:  # The service deduplicated, so the one effect is now known.
                key = effect["idempotency_key"]
                self.unknown = [old for old in self.unknown if old["idempotency_key"] != key]
            self.open_keys.pop(fingerprint, None)
            self.counts[fingerprint] = self.counts.get(fingerprint, 0) + 1
            if len(self.counts) > MAX_COUNTERS:
                # Forgetting a counter would reuse a key. A new generation changes them all.
                self.generation += 1
                self.counts = {}


def approval_reason(plan: Plan, ledger: Ledger, tainted: bool) -> str:
    """Why a person must approve the call; empty if nobody must."""
    reasons = [plan["approval"]] if "approval" in plan else []
    if "subagent" in plan:  # Its own calls are judged one by one.
        return " ".join(reasons)
    is_write = plan["effect"] != "read"
    if is_write and ledger.may_duplicate(plan):
        reasons.append(AFTER_UNKNOWN)
    if ledger.needs_fresh_approval(plan):
        reasons.append(AFTER_RESET)
    if tainted and is_write:
        reasons.append("The model has read untrusted content.")
    if reasons and is_write and plan["fingerprint"] in ledger.counts:
        reasons.append("An identical call has already run: this may duplicate it.")
    if tainted and "unseen_url" in plan:
        reasons.append("The model has read untrusted content, and made this URL up.")
    return " ".join(reasons)


class Clearance(NamedTuple):
    """An approval: the run in which it was asked for, and what the approver was told."""

    run: str
    reason: str


def covers(clearance: Clearance | None, reason: str, run: str) -> bool:
    """An approval stands unless a new risk of a duplicate has arisen since it was asked for."""
    if clearance is None:
        return not reason
    if AFTER_RESET in reason and clearance.run != run:
        return False
    return AFTER_UNKNOWN not in reason or AFTER_UNKNOWN in clearance.reason


def batches(plans: list[Plan]) -> list[list[int]]:
    """Positions that may run together: neighbouring reads. A write runs alone."""
    groups: list[list[int]] = []
    for position, plan in enumerate(plans):
        if position and plan["effect"] == plans[position - 1]["effect"] == "read":
            groups[-1].append(position)
        else:
            groups.append([position])
    return groups


def attempt_timeout(plan: Plan) -> float:
    return plan.get("timeout", DEFAULT_TIMEOUT) + REPORTING_GRACE


def earlier_attempt_in_doubt(effect: Effect, attempt: int, mark: Json) -> bool:
    """Judge earlier attempts by the last mark that one left in its heartbeat.

    A `once` attempt marks itself `claimed` before user code runs. Any write marks itself
    `clean` when it knows that neither it nor an attempt before it did anything.
    """
    if effect == "once":
        return "claimed" in mark
    return effect == "idempotent" and attempt > 1 and mark.get("clean") != attempt - 1


def was_claimed(marks: Sequence[Json], signalled: bool) -> bool:
    """Whether a `once` attempt that timed out may have begun.

    An operator can erase heartbeats (`temporal activity unpause --reset-heartbeats`), so a claim
    is also sent as a signal, which stays in the history.
    """
    return "claimed" in marks[-1] if marks else signalled


def after_failure(effect: Effect, failure: Failure, claimed: bool, in_doubt: bool) -> Outcome:
    """The outcome of a call whose activity failed for good."""
    if effect == "read" or (failure == "clean" and not in_doubt):
        return "error"
    if effect == "once" and not claimed and failure in ("timeout", "cancelled"):
        return "unstarted"
    return "unknown"


def unknown(cause: str) -> Message:
    return observation(
        "unknown",
        f"Outcome unknown: {cause.rstrip('.')}. The call may or may not have taken effect. "
        "Do not assume either; check if you can, and tell the user.",
    )
