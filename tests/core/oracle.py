"""The promise, judged by what really happened and by what people and the model were shown.

It uses none of the journal's rules, and reads its entries only to see that no effect is lost.
"""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from onceward.core.plans import Write

WARNING = "may duplicate"
REFUSALS = ("rejected", "expired", "cancelled")


class Told(NamedTuple):
    """A call's result, as a model got it."""

    time: float
    plan: Write
    key: str
    outcome: str
    receipt: str | None
    request: str | None
    message: str
    is_recorded: bool


class Consent(NamedTuple):
    asked: float
    reason: str
    fingerprint: str


@dataclass
class Window:
    """From a rewind until its messages are answered."""

    messages: set = field(default_factory=set)
    has_dropped: bool = False  # A cancel dropped some of them.
    blind_since: float = -1
    # What the run has had the chance to learn: only this entitles it to ask.
    receipts: set = field(default_factory=set)
    refused_tools: set = field(default_factory=set)
    is_murky: bool = False


@dataclass
class View:
    """What is true of one line of the conversation. A reset restores it with the run."""

    results: dict = field(default_factory=dict)  # By time.
    past: set = field(default_factory=set)  # Refusals and cancels that bind no more.
    unanswered: list = field(default_factory=list)
    overlaps: dict = field(default_factory=dict)
    doubts: set = field(default_factory=set)  # Tools and keys.
    news: str = ""
    left: dict = field(default_factory=dict)  # What stayed unmatched: whether it was told as done.
    left_fingerprints: set = field(default_factory=set)
    hidden: set = field(default_factory=set)  # Fingerprints that an incomplete survey missed.
    recorded: set = field(default_factory=set)  # Keys whose result another call has been given.
    window: Window | None = None
    reopenings: set = field(default_factory=set)  # Messages that no abandoned branch has seen.
    is_new_request: bool = False

    def seen(self):
        return {told.receipt: told for told in self.results.values() if told.receipt}

    def done_under(self, key):
        """A look-up cannot tell apart two effects that share a key."""
        return next(
            (t for t in reversed(self.results.values()) if t.receipt and t.key == key), None
        )


class Oracle:
    def __init__(self, outside, reached):
        self.outside, self.reached, self.view = outside, reached, View()
        self.results, self.cancels, self.spent = [], [], set()
        # A line that missed a write may use its key again. Effects under it cannot be counted.
        self.blind_keys = set()

    # Messages.

    def message_came(self, message):
        view = self.view
        if message not in view.overlaps:
            view.unanswered.append(message)
            view.overlaps[message] = set(view.unanswered)

    def messages_dropped(self, messages):
        view = self.view
        view.unanswered = [message for message in view.unanswered if message not in messages]
        if view.window and view.window.messages & set(messages):
            view.window.has_dropped = True

    def turn_began(self):
        self.view.is_new_request |= self.view.unanswered[0] in self.view.reopenings

    def was_reset(self):
        self.view.reopenings, self.view.is_new_request = set(), False

    def turn_failed(self):
        view = self.view
        failed = view.unanswered.pop(0)
        for message in view.unanswered:
            view.overlaps[message] |= view.overlaps[failed]

    def turn_ended(self, still_rewinding):
        view, window = self.view, self.view.window
        view.unanswered.pop(0)
        if not window or window.messages & set(view.unanswered):
            return
        if window.has_dropped and view.unanswered and still_rewinding:
            return  # Later messages may take the places of the dropped ones.
        for deed in self._unmatched():
            call = f"{deed.plan.tool} {json.dumps(deed.plan.arguments)}"
            endings = ("done", "outcome unknown")
            assert any(f"{call} ({end})" in view.news for end in endings), f"never told of {call}"
            view.left[deed.receipt] = False
            self.reached["told of an unmatched write"] += 1
        for deed in self.outside.deeds:
            if deed.receipt in window.receipts - view.seen().keys():
                view.left[deed.receipt] = True
                view.left_fingerprints.add(deed.plan.fingerprint)
        view.past |= {*self.cancels, *(told.time for told in self.results)}
        view.window, view.news = None, ""

    def cancelled(self):
        self.cancels.append(self.outside.tick())
        self.view.past.add(self.cancels[-1])

    def model_read(self, text):
        self.view.news += text

    # Rewinds.

    def surveyed(self, survey, hidden):
        view = self.view
        window = view.window = view.window or Window()
        window.messages |= set(view.unanswered)
        view.hidden |= {entry.fingerprint for entry in hidden}
        window.is_murky |= any(entry.key in self.blind_keys for entry in survey.entries)
        if not survey.complete:
            window.blind_since = self.outside.tick()
        window.is_murky |= survey.cancelled or not survey.complete
        for entry in survey.entries:
            self._abandoned(entry.tool, entry.key, entry.result["outcome"], entry.result["content"])

    def _abandoned(self, tool, key, outcome, receipt):
        window = self.view.window
        if outcome == "ok":
            window.receipts.add(receipt)
        elif outcome == "unknown":
            window.is_murky = True
            self.view.doubts.add((tool, key))
        elif outcome in REFUSALS:
            window.refused_tools.add(tool)

    def subagent_remembers(self, remembered, forgotten):
        view = self.view
        for told in self.results:
            was_found = view.window and told.receipt in view.window.receipts
            is_traceable = not told.receipt or (was_found and told.key not in view.recorded)
            if told.request in remembered and is_traceable and not told.is_recorded:
                self.reached["a sub-agent outlived a reset"] += told.time not in view.results
                view.results.setdefault(told.time, told)
        for told in [told for told in view.results.values() if told.request in forgotten]:
            del view.results[told.time]
            if told.outcome in ("ok", "unknown", *REFUSALS):
                view.window, view.is_new_request = view.window or Window(), False
                view.window.messages |= set(view.unanswered[:1])
                self._abandoned(told.plan.tool, told.key, told.outcome, told.receipt)
                self.reached["a sub-agent's write was lost"] += 1

    def _unmatched(self):
        """What happened, or still may, and no call on this line stands for."""
        view = self.view
        keys = {told.key for told in view.results.values() if told.outcome in ("ok", "unknown")}
        return [
            deed
            for deed in self.outside.deeds
            if deed.is_live
            and deed.key not in keys
            and deed.receipt not in view.left
            and deed.plan.fingerprint not in view.hidden
        ]

    def _has_done_twin(self, plan):
        view = self.view
        receipts = view.window.receipts - view.seen().keys() if view.window else ()
        twins = (d for d in self.outside.deeds if d.receipt in receipts and d.plan == plan)
        return not view.is_new_request and any(twin.key not in self.blind_keys for twin in twins)

    def _repeats(self, told, plan):
        overlaps = self.view.overlaps[self.view.unanswered[0]]
        return told.plan == plan and not plan.repeatable and told.message in overlaps

    # Calls.

    def asked(self, call, is_surveyed):
        """Nobody is troubled without a ground."""
        view, window, plan = self.view, self.view.window, call.plan
        assert not (is_surveyed and self._has_done_twin(plan)), "asked for a write that is done"
        assert (
            ((plan.approval or call.tainted) and not call.consent)
            or call.altered
            or any(tool == plan.tool for tool, _ in view.doubts)
            or any(told.receipt and self._repeats(told, plan) for told in view.results.values())
            or plan.fingerprint in view.left_fingerprints
            or (window and (window.is_murky or plan.tool in window.refused_tools))
            or (window and window.receipts - view.seen().keys())
        ), "asked without a ground"

    def dispatched(self, call, deed):
        """Nothing can hold the write back any more."""
        view, plan, consent = self.view, call.plan, call.consent
        if plan.approval or call.tainted:
            assert consent, "ran unasked"
        if consent:
            assert consent.fingerprint == plan.fingerprint, "ran with other arguments than approved"
        warned = consent.asked if consent and WARNING in consent.reason else -1
        deed.warned = max(deed.warned, warned)
        if plan.fingerprint in view.hidden:
            self.blind_keys.add(deed.key)
        assert deed.key not in self.spent or deed.key in self.blind_keys, "used a spent key"
        assert not self._has_done_twin(plan), "ran a write that is done"
        for other in self.outside.deeds:
            if other is not deed and other.business == deed.business and other.is_live:
                self._check_duplicate(deed, other)
        if view.window:
            self._check_rewound(deed, warned)

    def _check_duplicate(self, deed, other):
        view, plan = self.view, deed.plan
        if deed.warned > other.began or other.warned > deed.began:
            self.reached["a duplicate was approved"] += 1
        elif other.plan.fingerprint in view.hidden:
            pass  # Nothing could know of it. Until the rewind ends, every write asks.
        elif deed.receipt in view.left:
            pass  # The model was told that it may have happened, and settles that under its key.
        elif told := view.done_under(other.key):
            # A model that sees a write done, and words another or is asked anew, means a second.
            assert not self._repeats(told, plan), "repeated a write unasked"
            self.reached["a second effect was meant"] += 1
        else:
            assert view.left.get(other.receipt) and other.plan != plan, "duplicated an effect"

    def _check_rewound(self, deed, warned):
        view = self.view
        refusals = [
            told.time
            for told in self.results
            if told.outcome in REFUSALS and told.plan == deed.plan and told.time not in view.results
        ]
        grounds = {
            "an unmatched write": [d.began for d in self._unmatched() if d is not deed],
            "a refusal": set(refusals) - view.past,
            "a cancel": set(self.cancels) - view.past,
            "an unreadable branch": {view.window.blind_since} - {-1},
        }
        for ground, times in grounds.items():
            if times:
                assert warned > max(times), f"ran without a warning of {ground}"
                self.reached[f"approved in spite of {ground}"] += 1
        self.reached["ran unasked after a rewind"] += warned < 0

    def ended(self, call, result, recorded=None):
        view, plan, outcome = self.view, call.plan, result["outcome"]
        key, receipt = recorded.key if recorded else call.entry.key, None
        if outcome == "ok":
            receipt = result["content"]
            [deed] = [deed for deed in self.outside.deeds if deed.receipt == receipt]
            assert deed.has_landed and (deed.plan, deed.key) == (plan, key), "another's result"
            if recorded:
                assert view.window and receipt in view.window.receipts, "recorded out of nowhere"
                assert not view.is_new_request, "a new request got an old result"
                assert receipt not in view.seen(), "one effect answered two calls"
                view.recorded.add(key)
            elif plan.idempotent:
                view.doubts.discard((plan.tool, key))
            self.spent.add(key)
        elif outcome == "unknown":
            view.doubts.add((plan.tool, key))
        else:
            attempts = [self.outside.attempts[worker] for worker in call.workers]
            assert not any(a.is_live for a in attempts), f"what happened was called {outcome}"
            if outcome in ("rejected", "expired"):
                assert not self._has_done_twin(plan), f"what is done was called {outcome}"
            is_blind = view.window and view.window.blind_since > 0
            can_doubt = is_blind or plan.fingerprint not in view.hidden
            if outcome == "error" and plan.idempotent and can_doubt:
                assert not self.outside.find(key), "what happened under its key was called an error"
        time, message = self.outside.tick(), view.unanswered[0]
        told = Told(time, plan, key, outcome, receipt, call.request, message, bool(recorded))
        view.results[time] = told
        self.results.append(told)

    def check_nothing_is_lost(self, journal):
        """Each effect that has landed, or still may, is known as done or stands as unknown."""
        view, entries = self.view, journal.entries.values()
        done = {e.result["content"] for e in entries if e.stage == "done"} | view.seen().keys()
        doubted = Counter(e.key for e in entries if e.stage in ("started", "looking", "unknown"))
        for deed in self.outside.deeds:
            is_known = deed.receipt in done or view.left.get(deed.receipt)
            is_excused = deed.plan.fingerprint in view.hidden or deed.key in self.blind_keys
            if not (is_known or is_excused) and deed.is_live:
                doubted[deed.key] -= 1
                assert doubted[deed.key] >= 0, f"lost track of {deed.receipt}"
