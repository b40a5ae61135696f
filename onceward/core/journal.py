"""The journal: the one record of a conversation's writes, its sub-agents' included.

It keeps an entry whole while that is under way, unknown or abandoned, or while a sub-agent that
may yet be lost has asked for it. Any other shrinks to a counter, which keys need, and a mark.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from onceward.core import sizes
from onceward.core.abandoned import fitted, listed
from onceward.core.entries import (
    IN_FLIGHT,
    NOT_STARTED,
    Action,
    Entry,
    Event,
    Judged,
    Recorded,
    Report,
    Stopped,
    Suspected,
    shortened,
)
from onceward.core.messages import ToolMessage, observation
from onceward.core.plans import Write
from onceward.core.risks import Risk
from onceward.core.text import digest, size_of
from onceward.core.transitions import advance
from onceward.core.wire import UnknownEffect

T = TypeVar("T")

MAX_COUNTERS = 2000
MAX_MARKS = 2000
CANCELLED = observation("cancelled", "Not run: the run was cancelled.")


@dataclass
class Rewind:
    """The time from a reset, or the loss of a sub-agent, until its messages are answered."""

    until_turn: int
    unreadable: bool = False
    cancelled: bool = False


@dataclass
class Journal:
    scope: str  # Makes its keys differ from those of every other conversation.
    entries: dict[str, Entry] = field(default_factory=dict)
    # By fingerprint.
    counts: dict[str, int] = field(default_factory=dict)  # Calls whose outcome is known.
    open_keys: dict[str, str] = field(default_factory=dict)
    done_in: dict[str, int] = field(default_factory=dict)  # The turn of the last that was done.
    never_matched: dict[str, int] = field(default_factory=dict)  # The rewind that left it.
    generation: int = 0
    rewinds: int = 0
    rewind: Rewind | None = None
    branch: str = ""  # After a reset, this keeps its generations apart from other branches'.
    matches: bool = True  # Not for a message that came after the abandoned writes were made.

    def key(self, fingerprint: str) -> str:
        """The same until an identical call has ended with a known outcome."""
        return self.open_keys.get(fingerprint) or self._fresh_key(fingerprint)

    def _fresh_key(self, fingerprint: str) -> str:
        return digest(self.scope, self.generation, fingerprint, self.counts.get(fingerprint, 0))

    def unknown_effects(self) -> list[UnknownEffect]:
        return [as_effect(entry) for entry in self._where("unknown")]

    def in_flight(self) -> Entry | None:
        return next((e for e in self.entries.values() if e.stage in IN_FLIGHT), None)

    def is_full(self) -> bool:
        """An unknown effect is never forgotten, so past a limit writes are refused instead."""
        return size_of(self.unknown_effects()) > sizes.UNKNOWN_EFFECTS

    def _is_blind(self) -> bool:
        return self.rewind is not None and self.rewind.unreadable

    def _where(self, *stages: str, abandoned: bool = False) -> list[Entry]:
        entries = self.entries.values()
        return [e for e in entries if e.stage in stages and (e.abandoned or not abandoned)]

    def unmatched(self) -> list[Entry]:
        """What happened, or may have, where the model no longer sees it."""
        return self._where("done", "unknown", abandoned=True) if self.rewind else []

    # Judging a write.

    def recorded(self, entry: Entry, plan: Write) -> Recorded | None:
        for twin in self.unmatched() if self.matches else ():
            is_same_tool = not plan.has_namesake or twin.agent == entry.agent
            is_identical = twin.fingerprint == plan.fingerprint and is_same_tool
            if is_identical and twin.stage == "done" and twin.result:
                return Recorded(twin.id, twin.key, twin.result)
        return None

    def judge(self, entry: Entry, plan: Write, own: list[Risk], since_turn: int) -> Event:
        if recorded := self.recorded(entry, plan):
            return recorded
        twins = self._unknown_twins(self.key(plan.fingerprint))
        if plan.reconciles and not entry.suspicion and twins:
            return Suspected(twins[0].settles_at, twins[0].workers)
        return Judged((*own, *self.risks(plan, since_turn)))

    def risks(self, plan: Write, since_turn: int) -> list[Risk]:
        """How the write may duplicate another. Turns from `since_turn` on are one request."""
        key = self.key(plan.fingerprint)
        # The service will deduplicate it with these, and with nothing else.
        retried = [e for e in self._where("unknown") if plan.idempotent and e.key == key]
        risks = []
        if not retried and (unknown := [e for e in self._where("unknown") if e.tool == plan.tool]):
            risks.append(Risk("unknown", unknown[-1].id))
        if all(entry.abandoned for entry in retried):  # Those were meant for another branch.
            risks += self._risks_of_repeating(plan, since_turn)
        if self.rewind:
            about = str(self.rewinds)
            if unmatched := [entry for entry in self.unmatched() if entry not in retried]:
                unmatched.sort(key=lambda entry: entry.tool != plan.tool)
                risks.append(Risk("unmatched", about, listed(unmatched)))
            refusals = self._where("not_run", abandoned=True)
            if refused := [entry for entry in refusals if entry.tool == plan.tool]:
                risks.append(Risk("refused", about, listed(refused)))
            if self.rewind.cancelled:
                risks.append(Risk("cancelled", about))
            if self.rewind.unreadable:
                risks.append(Risk("unreadable", about))
        return risks

    def _risks_of_repeating(self, plan: Write, since_turn: int) -> list[Risk]:
        fingerprint, risks = plan.fingerprint, []
        if fingerprint in self.never_matched:
            risks.append(Risk("repeat", self.key(fingerprint)))
        elif fingerprint in self.done_in and not plan.repeatable:
            recent = self.done_in[fingerprint] >= since_turn
            risks.append(Risk("repeat", self.key(fingerprint), asks=recent))
        return risks

    def _unknown_twins(self, key: str) -> list[Entry]:
        """A look-up under one key says nothing of an identical write under another."""
        return [twin for twin in self.unmatched() if twin.stage == "unknown" and twin.key == key]

    # Recording what happens to it.

    def advance(self, entry: Entry, event: Event, turn: int) -> tuple[Entry, Action]:
        fingerprint, stage_before = entry.fingerprint, entry.stage
        if stage_before in NOT_STARTED:
            is_open = fingerprint in self.open_keys or self._is_blind()
            doubt = entry.effect == "idempotent" and is_open
            entry = replace(entry, key=self.key(fingerprint), doubt=doubt)
        entry, action = advance(entry, event)
        self.entries[entry.id] = entry
        if isinstance(event, Recorded):
            del self.entries[event.twin]
        else:
            self._match_unknown_twin(entry, has_looked=stage_before == "looking")
            if isinstance(action, Report):
                self._settle(entry, action.result)
        if isinstance(action, Report):
            self._retire(entry, turn)
        return entry, action

    def _match_unknown_twin(self, entry: Entry, has_looked: bool) -> None:
        if not (twins := self._unknown_twins(entry.key)):
            return
        twin = twins[0]
        is_explained = any(e.key == twin.key for e in self._where("done", abandoned=True))
        is_found = entry.stage == "done" and not (twin.suspicion or is_explained)
        if has_looked and (is_found or entry.suspicion == "refuted"):
            del self.entries[twin.id]
        elif entry.stage == "started":  # What a look-up finds from now on may be this call's.
            self.entries.update({t.id: replace(t, suspicion="unsettled") for t in twins})
        elif entry.stage in ("done", "unknown") and twin.suspicion:  # It takes the twin's place.
            self.entries[twin.id] = replace(twin, abandoned=False, request=None)

    def _settle(self, entry: Entry, result: ToolMessage) -> None:
        fingerprint, outcome = entry.fingerprint, result["outcome"]
        others = [e for e in self.entries.values() if e.key == entry.key and e.id != entry.id]
        # Calls of an idempotent tool under one key are one effect.
        earlier = [e for e in others if e.stage == "unknown" and entry.effect == "idempotent"]
        is_current = entry.key == self.key(fingerprint)  # If not, an abandoned branch has spent it.
        if entry.stage == "unknown":
            if is_current:
                self.open_keys[fingerprint] = entry.key
            if earlier and entry.suspicion != "open":
                self.entries[earlier[0].id] = _with_retry(earlier[0], entry)
            if earlier or (entry.suspicion == "open" and others):
                del self.entries[entry.id]
        elif outcome == "ok" or (outcome == "error" and not earlier):
            found_again = [e for e in others if e.stage == "done" and e.abandoned]
            for same in earlier + found_again:
                del self.entries[same.id]
            if is_current:
                self.open_keys.pop(fingerprint, None)
                if self._is_blind() and entry.key != self._fresh_key(fingerprint):
                    self._renew_keys()  # It came from a branch whose counter may be ahead.
                self._count(fingerprint)

    def _count(self, fingerprint: str) -> None:
        self.counts[fingerprint] = self.counts.get(fingerprint, 0) + 1
        if len(self.counts) > MAX_COUNTERS:
            self._renew_keys()  # Forgetting a counter would reuse a key.

    def _renew_keys(self) -> None:
        own = int(digest(self.generation, self.branch, length=12), 16)
        self.generation, self.counts = own if self.branch else self.generation + 1, {}

    def _retire(self, entry: Entry, turn: int) -> None:
        if entry.stage == "done":
            _remember(self.done_in, entry.fingerprint, turn)
        if entry.stage == "unknown" and entry.id in self.entries:
            self.entries[entry.id] = replace(entry, arguments=shortened(entry.arguments))
        elif not (entry.request and _matters(entry)):
            self.entries.pop(entry.id, None)

    def stop_all(self, turn: int) -> None:
        """The execution has closed, so nothing that is under way in it will report."""
        for entry in self._where(*NOT_STARTED):
            del self.entries[entry.id]
        for entry in self._where(*IN_FLIGHT):
            self.advance(entry, Stopped(CANCELLED), turn)

    # Rewinds.

    def take_over(self, entries: Iterable[Entry], rewind: Rewind) -> None:
        """Learn what happened on the branches that a reset abandoned."""
        entries = list(entries)
        done = {entry.key for entry in entries if entry.stage == "done"}
        spent = done | {entry.key for entry in entries if entry.stage == "failed"}
        found = {_effect(entry): entry.id for entry in self._where("done", abandoned=True)}
        for entry in entries:
            while self._fresh_key(entry.fingerprint) in spent:
                self._count(entry.fingerprint)
            is_known = entry.effect == "idempotent" and entry.key in done
            if entry.stage == "unknown" and is_known:
                continue
            if entry.stage == "unknown" and entry.key not in spent:
                self.open_keys[entry.fingerprint] = entry.key
            elif self.open_keys.get(entry.fingerprint) in spent:
                del self.open_keys[entry.fingerprint]
            if entry.stage == "done":  # The last to find it is the one that may be remembered.
                self.entries.pop(found.get(_effect(entry), ""), None)
                found[_effect(entry)] = entry.id
            if _matters(entry):
                self.entries[entry.id] = replace(entry, abandoned=True)
        self._begin(rewind)

    def abandon(self, requests: Collection[str], until_turn: int) -> list[Entry]:
        """No sub-agent remembers what came of these requests."""
        lost = [e for e in self.entries.values() if e.request in requests and not e.abandoned]
        for entry in lost:
            self.entries[entry.id] = replace(entry, abandoned=True)
        if lost:
            self.matches = True
            self._begin(Rewind(until_turn))
        return lost

    def adopt(self, requests: Collection[str], turn: int) -> None:
        """A sub-agent that outlived a reset has had the results of these requests."""
        for entry in [e for e in self.entries.values() if e.request in requests and e.abandoned]:
            self.entries[entry.id] = entry = replace(entry, abandoned=False)
            self._retire(entry, turn)

    def release(self, requests: Collection[str], turn: int) -> None:
        """The sub-agent that made these requests has ended, and can no longer be lost."""
        for entry in [e for e in self.entries.values() if e.request in requests]:
            self.entries[entry.id] = entry = replace(entry, request=None)
            if not entry.abandoned:
                self._retire(entry, turn)

    def _begin(self, rewind: Rewind) -> None:
        if earlier := self.rewind:
            rewind.until_turn = max(rewind.until_turn, earlier.until_turn)
            rewind.unreadable |= earlier.unreadable
            rewind.cancelled |= earlier.cancelled
        self.rewind, self.rewinds = rewind, self.rewinds + 1
        abandoned = [entry for entry in self.entries.values() if entry.abandoned]
        kept = {entry.id: entry for entry in fitted(abandoned)}
        for entry in abandoned:
            if entry.id in kept:
                self.entries[entry.id] = kept[entry.id]
            else:
                rewind.unreadable = True
                self._leave_unmatched(entry)

    def tell(self, entries: Iterable[Entry]) -> None:
        """The model is being told of these."""
        for entry in entries:
            if entry.id in self.entries:
                self.entries[entry.id] = replace(self.entries[entry.id], told=True)

    def end_rewind(self) -> None:
        for entry in [entry for entry in self.entries.values() if entry.abandoned]:
            self._leave_unmatched(entry)
        if self._is_blind():  # Any key may have been spent there.
            self._renew_keys()
        self.rewind = None

    def _leave_unmatched(self, entry: Entry) -> None:
        if entry.stage == "done":
            _remember(self.never_matched, entry.fingerprint, self.rewinds)
        if entry.stage == "unknown":
            self.entries[entry.id] = replace(entry, abandoned=False, request=None)
        else:
            del self.entries[entry.id]


def _with_retry(first: Entry, retry: Entry) -> Entry:
    """One unknown effect, which the attempts of either call may yet bring about."""
    ends = [end for end in (first.settles_at, retry.settles_at) if end is not None]
    workers = tuple(dict.fromkeys(first.workers + retry.workers))
    settles_at = max(ends) if len(ends) == 2 else None
    return replace(first, settles_at=settles_at, workers=workers, request=retry.request)


def _effect(entry: Entry) -> str:
    """A look-up that is under way at a reset finds the same effect on each branch."""
    return digest(entry.key, entry.result)


def _matters(entry: Entry) -> bool:
    """Whether the entry would have to be taken into account if it were abandoned."""
    outcome = entry.result["outcome"] if entry.result else None
    return outcome in ("ok", "unknown", "rejected", "expired", "cancelled")


def _remember(marks: dict[str, T], fingerprint: str, value: T) -> None:
    marks.pop(fingerprint, None)
    marks[fingerprint] = value
    if len(marks) > MAX_MARKS:
        del marks[next(iter(marks))]


def as_effect(entry: Entry) -> UnknownEffect:
    return {"tool": entry.tool, "arguments": entry.arguments, "idempotency_key": entry.key}
