"""The rules under which release 0.1.0 ran, for replaying what it left in flight.

An execution follows them only through the part of its history that the release wrote. The one
exception is a sub-agent that it started, which keeps the journal that it was lent until it ends.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from temporalio import workflow

from onceward.core import approvals, effects, format1, names, wire
from onceward.core.entries import Entry, Event, Judged, Stopped, Suspected
from onceward.core.errors import UsageError
from onceward.core.journal import Journal
from onceward.core.messages import ToolMessage
from onceward.core.plans import Write
from onceward.core.records import Parser
from onceward.core.risks import Risk
from onceward.core.state import State
from onceward.core.text import Json
from onceward.workflows.background import Background

_journal = Parser[Journal](Journal)


def is_past() -> bool:
    """A patch's answer is remembered by its id, so each workflow task asks under a new one."""
    return workflow.patched(f"format-2-at-{workflow.info().get_current_history_length()}")


class Format1:
    def __init__(self, state: State, may_apply: bool, on_reset: Callable[[], None]) -> None:
        self._state, self._active, self._on_reset = state, may_apply, on_reset
        self._remnant = state.remnant or format1.Remnant()
        self.branch = state.execution
        self._looked_in = ""
        self.relayed: dict[str, tuple[str, wire.Pending]] = {}
        self._background = Background()
        if may_apply:
            state.remnant = self._remnant
            if state.must_survey:
                self._note_reset()
            state.must_survey |= self._remnant.reset_at is not None

    def applies(self) -> bool:
        if self._active and is_past():
            self._leave()
        return self._active

    def confirms(self, decision: str) -> bool:
        """For a branch that is taken because time has passed, or the history has grown.

        A query to a dead worker can make the next one run ahead with the last task's clock and
        sizes. A marker lets a replay go the way that the run went. Format 1 left none.
        """
        return self.applies() or workflow.patched(decision)

    def _leave(self) -> None:
        self._active = False
        self._state.leave_format_1()

    def observe(self, reply: Json, from_model: bool = False) -> None:
        """Its activities said which execution they ran in."""
        if self._active and "said" in reply:  # No worker of the release can read this one.
            self._leave()
        elif from_model and self.branch.startswith("reset-"):
            return
        elif reply.get("run", self.branch) != self.branch:
            self._on_reset()
            self.rewound(reply["run"])

    def rewound(self, branch: str) -> None:
        if self.applies():
            self.branch = branch
            self._note_reset()

    def _note_reset(self) -> None:
        self._remnant.reset_at, self._remnant.replaying = workflow.time(), True

    def turn_ended(self) -> None:
        if not (self._state.inbox or self._state.depth):
            self._remnant.replaying = False

    def judge(self, entry: Entry, plan: Write, own: list[Risk]) -> Event:
        """Repeats did not ask. After a reset, every `once` write was looked up, or else asked."""
        shown = [replace(risk, asks=False) for risk in self._state.journal.risks(plan, 0)]
        risks = [*own, *shown, *(Risk("unknown") for risk in shown if risk.kind == "unknown")]
        reset_at = None if plan.idempotent else self._remnant.reset_at
        if reset_at is not None and not plan.reconciles:
            risks.append(Risk("unreadable", self.branch))
        elif reset_at is not None and entry.paced:
            if entry.suspicion == "unsettled" and entry.result:
                return Stopped(entry.result)
            if not entry.suspicion or self._looked_in != self.branch:
                self._looked_in, timeout = self.branch, effects.attempt_timeout(plan)
                return Suspected(reset_at + timeout + effects.SETTLING_DELAY, ("unnamed",))
        return Judged(tuple(risks))

    def refusal(self, plan: Write, result: ToolMessage) -> ToolMessage:
        if self._remnant.replaying and not (plan.idempotent or plan.reconciles):
            cause = f"{result['content']} But it may have run before the run was reset"
            return {**effects.unknown(cause), "write": True}
        return result

    # Its sub-agents.

    def lend(self) -> None:
        self._remnant.lent = True

    def lose(self, entry: Entry) -> ToolMessage:
        """What that sub-agent wrote is in no journal."""
        result = effects.unknown("the sub-agent was stopped")
        self._state.journal.advance(replace(entry, stage="planned"), Stopped(result), 0)
        self._note_reset()
        self._took_back()
        return result

    def take_back(self, result: Json) -> None:
        state, mine, data = self._state, self._state.journal, result.get("journal")
        if ledger := result.get("ledger"):
            data = format1.journal(ledger, "", state.turns)
            vars(self._remnant).update(format1.remnant(ledger))
        state.journal = theirs = _journal(data) if data else mine
        theirs.done_in = dict.fromkeys(theirs.done_in, state.turns)
        theirs.never_matched, theirs.rewinds = mine.never_matched, mine.rewinds + theirs.rewinds
        if mine.rewind and data:
            theirs.take_over([e for e in mine.entries.values() if e.abandoned], mine.rewind)
        self._took_back()

    def _took_back(self) -> None:
        self._remnant.lent = False
        self._state.must_survey |= self._remnant.reset_at is not None
        if not self.applies():
            self._state.leave_format_1()

    def relay(self, news: wire.Relay, is_running: bool) -> None:
        """Such a sub-agent has waits of its own, which its parent shows."""
        if not is_running:
            raise UsageError("it is not from a running sub-agent")
        if news.pending:
            self.relayed[news.id] = (news.child, news.pending)
        elif not self.relayed.pop(news.id, None):
            return
        self.relay_upwards(news.id, news.pending)

    def relay_upwards(self, approval_id: str, pending: wire.Pending | None) -> None:
        info = workflow.info()
        if self._state.depth and info.parent:
            news = {"id": approval_id, "child": info.workflow_id, "pending": pending}
            self._background.signal(info.parent.workflow_id, names.RELAY_SIGNAL, news)

    def forward(self, answer: wire.Approve | wire.Reject) -> None:
        child = self.relayed[answer.id][0]
        self._background.signal(child, approvals.signal_name(answer), answer.model_dump())

    def forget(self, child: str) -> None:
        for approval_id in [key for key, (owner, _) in self.relayed.items() if owner == child]:
            self.relay(wire.Relay(id=approval_id, child=child), True)

    def handed_back(self) -> dict[str, Any]:
        return {"journal": self._state.dump()["journal"]} if self._state.has_journal else {}
