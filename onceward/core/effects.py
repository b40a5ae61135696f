"""One attempt at a write: how long it has, and what its marks say of those before it."""

from collections.abc import Sequence

from onceward.core.messages import ToolMessage, observation
from onceward.core.plans import Effect, Runnable
from onceward.core.text import Json

# Lets an attempt report its own timeout before the server gives up on it.
REPORTING_GRACE = 1.0
# How long after an attempt's deadline a request may still be committing at the other side.
SETTLING_DELAY = 2.0


def attempt_timeout(plan: Runnable) -> float:
    return plan.timeout + REPORTING_GRACE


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


def unknown(cause: str) -> ToolMessage:
    return observation(
        "unknown",
        f"Outcome unknown: {cause.rstrip('.')}. The call may or may not have taken effect. "
        "Do not assume either; check if you can, and tell the user.",
    )
