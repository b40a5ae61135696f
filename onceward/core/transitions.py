"""The life of a call, as one pure function. Workflow code only carries its actions out.

    planned -> asked -> cleared -> started -> done
       |         |         |          |  \\--> failed (nothing happened)
       +---------+---------+          +-----> looking --> done | cleared | failed | unknown
                 |                    +-----> unknown
                 +--> not_run, or done with the result of an abandoned twin

A call is judged again after every wait, so what starts is covered by what was approved.
"""

from dataclasses import replace
from typing import Any

from onceward.core import effects
from onceward.core.entries import (
    Action,
    Approved,
    Ask,
    Attempted,
    Dispatch,
    Entry,
    Event,
    Failed,
    Judge,
    Judged,
    LookUp,
    Misplaced,
    NotFound,
    Pace,
    Paced,
    Recorded,
    Report,
    Stage,
    Stopped,
    Succeeded,
    Suspected,
    Unclear,
    Unreported,
    describing,
)
from onceward.core.messages import ToolMessage, observation
from onceward.core.records import changed
from onceward.core.risks import are_covered

MAX_RERUNS = 2
MAX_DISPATCHES = 8

NEVER_STARTED = "Error: the call could not be started."
NEVER_LANDED = "Error: the call failed each time, and a look-up shows no effect."
MAY_STILL_LAND = "no effect was found, but it may still land"


def advance(entry: Entry, event: Event) -> tuple[Entry, Action]:
    def go(stage: Stage, action: Action, **changes: Any) -> tuple[Entry, Action]:
        return changed(entry, stage=stage, **changes), action

    def end(stage: Stage, result: ToolMessage) -> tuple[Entry, Action]:
        return go(stage, Report(result), result=result)

    def again(**changes: Any) -> tuple[Entry, Action]:
        if entry.dispatches >= MAX_DISPATCHES:
            return end("failed", observation("error", NEVER_STARTED))
        return go("cleared", Judge(), **changes)

    def give_up(result: ToolMessage) -> tuple[Entry, Action]:
        if entry.suspicion == "open":  # This call has not run, and a person may yet let it.
            return go("cleared", Judge(), suspicion="unsettled", result=result)
        return end("unknown", result)

    match entry.stage, event:
        # Clearance.
        case "planned" | "cleared", Judged(risks) if not are_covered(risks, entry.shown):
            return go("asked", Ask(risks), shown=tuple(risk.name for risk in risks))
        case "planned" | "cleared", Judged() if not entry.paced:
            return go("cleared", Pace())
        case "cleared", Judged():
            dispatches = entry.dispatches + 1
            return go("started", Dispatch(), dispatches=dispatches, suspicion=None, settles_at=None)
        case "asked", Approved(edited):
            changes = describing(edited) if edited else {}
            return go("cleared", Judge(), paced=False, dispatches=0, **changes)
        case "cleared", Paced():
            return go("cleared", Judge(), paced=True)
        case "planned" | "asked" | "cleared", Recorded(key=key, result=result):
            return go("done", Report(result), result=result, key=key)
        case "planned" | "cleared", Suspected(settles_at, workers):
            return go("looking", LookUp(), suspicion="open", settles_at=settles_at, workers=workers)
        case "planned" | "asked" | "cleared", Stopped(result):
            return end("unknown" if result["outcome"] == "unknown" else "not_run", result)

        # An attempt.
        case "started" | "looking", Attempted(Succeeded(result)):
            return end("done", result)
        case "started", Attempted(Failed(result)):
            return end("failed", result)
        case "started", Attempted(Misplaced()):
            return again()
        case "started", Attempted(Unreported("timeout" | "cancelled", claimed=False)) if (
            entry.effect == "once"  # Its code runs only after a claim.
        ):
            return again()
        case "started", Attempted(Unreported(cause, text) as failure):
            clean = entry.effect == "read" or (cause == "clean" and not entry.doubt)
            result = observation("error", f"Error: {text}") if clean else effects.unknown(text)
            if failure.untrusted:  # An exception can quote a page.
                result["untrusted"] = True
            outcome = Failed(result) if clean else Unclear(result, code="unseen")
            return advance(entry, replace(event, outcome=outcome))
        case "started", Attempted(Unclear(result, remaining, code), ended=now, workers=workers):
            settles_at = None if code == "running" else now + remaining + effects.SETTLING_DELAY
            doubts = {"settles_at": settles_at, "workers": () if code == "ended" else workers}
            if entry.reconciles:
                return go("looking", LookUp(), **doubts)
            return go("unknown", Report(result), result=result, **doubts)

        # A look-up. What it finds is believed at once; what it misses, only when nothing can land.
        case "looking", Attempted(Unclear(result)):
            return give_up(result)
        case "looking", Attempted(NotFound(may_run), began=began, cancelled=cancelled):
            if entry.settles_at is None or cancelled:
                return give_up(effects.unknown(MAY_STILL_LAND))
            if began < entry.settles_at:
                return go("looking", LookUp(entry.settles_at))
            if may_run:
                return give_up(effects.unknown(MAY_STILL_LAND))
            if entry.suspicion == "open":
                return go("cleared", Judge(), suspicion="refuted")
            if entry.reruns >= MAX_RERUNS:
                return end("failed", observation("error", NEVER_LANDED))
            return again(reruns=entry.reruns + 1)
        case "started" | "looking", Stopped():
            return end("unknown", effects.unknown("the run was stopped"))
    raise AssertionError(f"{event} cannot happen to a call that is {entry.stage}")
