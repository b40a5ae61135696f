"""The real pure core, driven as `workflows/` drives it, with chance in place of Temporal.

`step` is the loop, the scheduler and the runner. `_survey` is `activities/branches.py`.
"""

import json
import pickle
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from onceward.core import approvals, effects, starts
from onceward.core.abandoned import listed
from onceward.core.entries import (
    IN_FLIGHT,
    Approved,
    Ask,
    Attempted,
    Dispatch,
    Entry,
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
    Stopped,
    Succeeded,
    Unclear,
    Unreported,
    describing,
)
from onceward.core.journal import CANCELLED
from onceward.core.messages import observation
from onceward.core.payloads import Sent, Survey
from onceward.core.plans import Write, own_risks
from onceward.core.risks import Risk, are_covered, as_text
from onceward.core.state import State, receipt_for
from onceward.workflows.children import Child
from tests.core.oracle import REFUSALS, Consent, Oracle
from tests.core.outside import Outside, write

TWIN = observation("skipped", "Not run: this reply has an identical call.")
ERROR = observation("error", "Error: declined.")
STAGES = {"ok": "done", "error": "failed", "unknown": "unknown"}


@dataclass
class Call:
    plan: Write
    entry: Entry
    request: str | None
    tainted: bool
    action: object = field(default_factory=Judge)
    asked: tuple | None = None  # When, and for what reason.
    consent: Consent | None = None
    altered: tuple = ()
    cleared_in: str = ""
    activity: float = 0
    receipt: str = ""
    workers: tuple = ()  # Of all its attempts on this line.
    has_begun: bool = False


class Noted(NamedTuple):
    """What a history says of a call."""

    time: float
    entry: Entry
    outcome: str
    result: dict | None = None
    workers: tuple = ()
    cleared_in: str = ""


@dataclass
class Run:
    """All that a reset restores."""

    state: State
    calls: list = field(default_factory=list)
    written: dict = field(default_factory=dict)
    withdrawn: bool = False
    cancelled: bool = False
    child: int | None = None
    notes: dict = field(default_factory=dict)  # This execution's history, by call.
    events: set = field(default_factory=set)  # The times of those on this line.
    ancestors: set = field(default_factory=set)
    own_keys: set = field(default_factory=set)


@dataclass
class SubAgent(Child):
    ending: None = None
    seen: str | None = None
    has_ended: bool = False


class Simulation:
    def __init__(self, tools, trouble, chance, reached):
        self.tools, self.trouble, self.chance, self.reached = tools, trouble, chance, reached
        self.outside = Outside()
        self.oracle = Oracle(self.outside, reached)
        self.execution, self.closed, self.signals, self.snapshots = "first", [], [], []
        self.planned, self.children, self.claims, self.story = [], [], {}, []
        self.run = Run(starts.empty(starts.Execution("run", "first", "scope", None, False)))
        self.send()

    @property
    def state(self):
        return self.run.state

    @property
    def journal(self):
        return self.run.state.journal

    def _maybe(self, probability):
        return self.chance.random() < probability

    def _pick(self, **weights):
        return self.chance.choices(list(weights), list(weights.values()))[0]

    def _event(self):
        self.run.events.add(time := self.outside.tick())
        return time

    def _signal(self, kind, value=None):
        self.signals.append((self._event(), kind, value))

    def _tell(self, *words):
        self.story.append(" ".join(map(str, words)))

    def work(self, steps):
        for _ in range(steps):
            self.step()
            self.check()
            if self._maybe(0.3):
                self.snapshot()

    def check(self):
        if not self.state.must_survey:
            self.oracle.check_nothing_is_lost(self.journal)

    def snapshot(self):
        self.snapshots.append((len(self.story), pickle.dumps((self.run, self.oracle.view))))

    # What befalls a run.

    def send(self):
        message = self._new_message()
        self.state.enqueue(message)
        self.oracle.message_came(message.id)

    def _new_message(self):
        message = Sent("Go on.", f"m{len(self.signals)}")
        self._signal("message", message)
        self._tell("message", message.id)
        return message

    def land_late(self):
        if pending := self.outside.pending():
            attempt = self.chance.choice(pending)
            self.reached["stuck code landed late"] += attempt.is_stuck
            self._tell("lands:", attempt.deed.receipt)
            attempt.end(lands=True)

    def cancel(self):
        if not self.run.cancelled:
            self._tell("cancel")
            self.run.cancelled = True
            self._signal("cancel")
            self.oracle.cancelled()

    def terminate(self, is_retry=False):
        """The execution closes wherever it is, and another goes on from its state."""
        self._tell("terminate", "and retry" * is_retry)
        run, had_turn = self.run, self.state.turn is not None
        for call in run.calls:
            if call.entry.stage in IN_FLIGHT:
                self.oracle.ended(call, effects.unknown("the run was stopped"))
                self.reached["terminated in mid-write"] += 1
        if run.child is not None:
            self.children[run.child].has_ended = True
            self.oracle.subagent_remembers((), self.children[run.child].links)
        earlier = self._through_json(self.state.closed())
        facts = self._next_execution(is_retry)
        given = []
        if not is_retry:
            message = self._new_message()
            given = [{"reopen": {"after": facts.previous, "text": message.text, "id": message.id}}]
            self.oracle.message_came(message.id)
            self.oracle.view.reopenings.add(message.id)
            if had_turn:
                self.oracle.turn_failed()
        self.run.state = starts.initial_state(given, facts).continuing(earlier)

    def continue_as_new(self):
        run, state = self.run, self.state
        if not (run.calls or run.cancelled) and run.child is None and state.turn:
            self._tell("continue as new")
            saved = json.loads(json.dumps(state.dump()))
            facts = self._next_execution()
            self.run.state = starts.initial_state([{"resume": saved}], facts)
            assert self.journal == state.journal
            self.reached["continued as new during a rewind"] += bool(self.journal.rewind)

    def _through_json(self, state):
        return State.load(json.loads(json.dumps(state.dump())), "run")

    def _close(self):
        self.closed.append((self.execution, self.run.notes, self.outside.tick()))
        self.execution = f"execution-{len(self.closed)}"

    def _next_execution(self, is_retry=False):
        run, previous = self.run, self.execution
        self._close()
        ancestors = {*run.ancestors, previous}
        self.run = Run(run.state, events=run.events, ancestors=ancestors, own_keys=run.own_keys)
        return starts.Execution("run", self.execution, "scope", previous, is_retry)

    def reset(self, back):
        """To any point of any branch."""
        if not self.snapshots:
            return
        line, snapshot = self.snapshots[-1 - back % len(self.snapshots)]
        self._tell("reset to before line", line)
        self._close()
        self.run, self.oracle.view = pickle.loads(snapshot)
        self.reached["reset again during a rewind"] += bool(self.journal.rewind)
        self.state.was_reset()
        self.oracle.was_reset()
        self.state.execution = self.execution
        self.run.withdrawn = self.run.child is not None

    def lose_subagent(self, is_reset):
        if self.run.child is None:
            return
        self._tell("sub-agent", "reset" if is_reset else "lost")
        child, self.run.withdrawn = self.children[self.run.child], True
        if is_reset:
            child.seen = self.chance.choice([None, *sorted(child.remembered(child.seen))])
        else:
            child.has_ended = True

    # The loop.

    def step(self):
        run, state = self.run, self.state
        if self._maybe(0.4):
            self._catch_up()
        if self._maybe(0.03):
            self.land_late()
        call = next((call for call in run.calls if not isinstance(call.action, Report)), None)
        if run.cancelled and not (call and call.entry.stage in IN_FLIGHT):
            self._wind_up()
        elif call:
            self._carry_out(call)
        elif run.calls:
            if run.child is not None and not run.withdrawn:
                self.children[run.child].seen = run.calls[0].request
            run.calls = []
        elif run.child is not None:
            self._subagent_step(self.children[run.child])
        elif not state.turn:
            self._catch_up()
            if not state.inbox:
                self.send()
            self.oracle.model_read(state.news_before_turn())
            state.begin_turn()
            self.oracle.turn_began()
            self._tell("turn", state.turns, state.turn.message_id)
        else:
            self._model_step()

    def _model_step(self):
        match self._pick(calls=6, delegate=1.5, answer=2):
            case "calls":
                self._reply(None, tainted=self._maybe(0.05))
            case "delegate":
                self._tell("delegate")
                self.run.child = len(self.children)
                self.children.append(SubAgent())
            case "answer":
                self._catch_up()
                self.oracle.model_read(news := self.state.news_of_unmatched())
                self._tell("answer", news[-200:])
                if not news or self._maybe(0.5):  # Else the model thinks again.
                    self.state.end_turn("answered")
                    self.oracle.turn_ended(still_rewinding=bool(self.journal.rewind))

    def _wind_up(self):
        for call in self.run.calls:
            if isinstance(call.action, Ask):
                self._note(call, "cancelled")
        dropped = list(self.state.inbox)
        self._signal("dropped", [receipt_for(queued) for queued in dropped])
        self.state.cancel()
        self.oracle.messages_dropped([queued.id for queued in dropped])
        self.terminate()

    def _subagent_step(self, child):
        self._catch_up()
        if not child.has_ended and self._maybe(0.75):
            request = f"r{self.outside.tick():.3f}"
            child.links[request] = child.seen
            self._align(child, child.seen)
            return self._reply(request, tainted=self._maybe(0.05))
        self._tell("sub-agent ends", "lost" * child.has_ended)
        forgotten = self._align(child, None if child.has_ended else child.seen)
        self.journal.release(child.links, self.state.turns)
        if child.has_ended:
            self.journal.tell(forgotten)
            self.oracle.model_read(listed(forgotten, len(forgotten)))
        child.has_ended, self.run.child = True, None
        return None

    def _align(self, child, seen):
        remembered = child.remembered(seen)
        forgotten = child.links.keys() - remembered
        self.oracle.subagent_remembers(remembered, forgotten)
        self.journal.adopt(remembered, self.state.turns)
        return self.journal.abandon(forgotten, self.state.turns)

    def _plan(self):
        chance = self.chance
        how = self._pick(new=3, repeat=5, reword=2) if self.planned else "new"
        if how == "new":
            plan = write(chance.choice(self.tools), chance.randrange(4))
        else:
            plan = chance.choice(self.planned[-4:])
        if how == "reword":
            plan = write(plan.tool, plan.arguments["order"], chance.randrange(3))
        self.planned.append(plan)
        return plan

    def _reply(self, request, tainted):
        run = self.run
        run.written, run.withdrawn = {}, False
        for _ in range(self.chance.choice([1, 1, 2, 3])):
            plan, name = self._plan(), f"w{len(self.planned)}"
            entry = Entry(id=name, agent="a", request=request, tainted=tainted, **describing(plan))
            call = Call(plan, entry, request, tainted)
            self._tell("plan", name, plan.fingerprint, request or "")
            if any(other.plan == plan for other in run.calls):
                self._apply(call, Stopped(TWIN))
            elif recorded := self.journal.recorded(call.entry, plan):
                self._apply(call, recorded)
            run.calls.append(call)
        for call in run.calls:
            event = isinstance(call.action, Judge) and self._judge(call)
            if isinstance(event, Judged) and not are_covered(event.risks, None):
                self._apply(call, event)

    # One call.

    def _carry_out(self, call):
        match call.action:
            case Judge():
                self._catch_up()
                event = self._judge(call)
            case Ask():
                event = self._decide(call)
            case Pace():
                event = Stopped(TWIN) if self._is_twin(call) else Paced()
            case Dispatch():
                event = self._dispatch(call)
            case LookUp(not_before):
                event = self._look_up(call, not_before)
        if event:
            self._apply(call, event)

    def _is_twin(self, call):
        return self.run.written.get(call.plan.fingerprint, call.entry.id) != call.entry.id

    def _judge(self, call):
        if self.run.withdrawn:
            return Stopped(approvals.WITHDRAWN)
        if self._is_twin(call):
            return Stopped(TWIN)
        own = [*own_risks(call.plan, call.tainted), *call.altered]
        return self.journal.judge(call.entry, call.plan, own, self.state.turn.since_turn)

    def _apply(self, call, event):
        before = call.entry
        call.entry, call.action = self.journal.advance(call.entry, event, self.state.turns)
        what = event.outcome if isinstance(event, Attempted) else event
        self._tell(" ", before.id, type(what).__name__, "->", call.entry.stage, call.entry.key[:4])
        if before.suspicion == "open" and call.entry.stage != "looking":
            ending = "found" if call.entry.stage == "done" else call.entry.suspicion
            self.reached[f"a suspicion was {ending}"] += 1
        match call.action:
            case Ask(risks):
                call.asked = self.outside.tick(), as_text(risks)
                self._tell("   asks:", *(risk.name for risk in risks))
                self.reached["asked again"] += bool(call.consent)
                self.oracle.asked(call, is_surveyed=not self.state.must_survey)
            case Dispatch():
                self.run.written[call.plan.fingerprint] = call.entry.id
                call.cleared_in, call.activity = self.execution, self.outside.tick()
                deed = self.outside.deed(call.plan, call.entry.key)
                call.receipt, call.has_begun = deed.receipt, False
                self.oracle.dispatched(call, deed)
                self.reached["ran again after a look-up"] += bool(call.entry.reruns)
                self._note(call, "running")
            case LookUp() if before.stage == "started":
                self._note(call, "unknown")
            case Report(result):
                self._report(call, result, event if isinstance(event, Recorded) else None)

    def _report(self, call, result, recorded):
        self._note(call, "recorded" if recorded else result["outcome"], result)
        self.oracle.ended(call, result, recorded)
        self.reached["got a recorded result" if recorded else f"ended {call.entry.stage}"] += 1
        if call.entry.shown and not recorded:
            self.oracle.model_read(self.state.with_unmatched(result)["content"])

    def _note(self, call, outcome, result=None):
        noted = Noted(self._event(), call.entry, outcome, result, call.workers, call.cleared_in)
        self.run.notes[call.entry.id] = noted
        if outcome in ("ok", "recorded"):
            self.run.own_keys.add(call.entry.key)

    def _decide(self, call):
        verdict = self._pick(approved=12, edited=1, rejected=2, expired=1)
        if self.run.withdrawn or self.journal.recorded(call.entry, call.plan):
            verdict = "withdrawn"
        if verdict not in ("approved", "edited"):
            self._catch_up()
            refusal = approvals.refusal({"id": "a", "verdict": verdict})
            return self.journal.recorded(call.entry, call.plan) or Stopped(refusal)
        asked, reason = call.asked
        if verdict == "edited":
            call.plan = write(call.plan.tool, self.chance.randrange(4), self.chance.randrange(2))
            call.altered = (Risk("altered_edit", str(asked)),) if self._maybe(0.3) else ()
            self._tell("   edited to", call.plan.fingerprint)
            self.reached["edited"] += 1
        call.consent = Consent(asked, reason, call.plan.fingerprint)
        return Approved(call.plan if verdict == "edited" else None)

    def _attempted(self, outcome, workers=(), began=None):
        now = self.outside.tick()
        return Attempted(outcome, began or now, now, workers, self.run.cancelled)

    def _timed_out(self, call, workers):
        self.outside.wait_until(self.outside.now + self.chance.choice([6, 31]), self.chance)
        self.outside.wait_until(call.activity + effects.attempt_timeout(call.plan), self.chance)
        return self._attempted(Unreported("timeout", "timed out", claimed=bool(workers)), workers)

    def _declined(self, call, workers=()):
        if call.entry.doubt:
            unclear = Unclear(effects.unknown("declined"), 31, "unseen")
            return self._attempted(unclear, workers)
        return self._attempted(Failed(ERROR), workers)

    def _dispatch(self, call):
        """First the claim and then the report, so that anything can come between them."""
        if call.cleared_in != self.execution:
            claims = self.claims.get(call.activity, ())  # A reset delivers them again.
            if self._maybe(0.1):
                return self._timed_out(call, claims)
            call.workers = tuple(worker for worker in call.workers if worker not in claims)
            self._note(call, "not run")
            self.reached["reset in mid-write"] += 1
            return self._attempted(Misplaced())
        if call.has_begun:
            return self._finish(call, call.workers[-1:])
        match self._pick(begins=1, crashes=self.trouble / 4, cannot=self.trouble / 8):
            case "crashes":
                self.reached["crashed before the claim"] += 1
                return self._timed_out(call, ())
            case "cannot":
                return self._attempted(Unreported("clean", "no connection"))
        worker = self.outside.begin(call.receipt)
        attempt = self.outside.attempts[worker]
        attempt.is_stuck = self._maybe(0.25)
        call.workers, call.has_begun = (*call.workers, worker), True
        self.claims[call.activity] = (worker,)
        self._tell("   begins", attempt.deed.receipt, "stuck" * attempt.is_stuck)
        self._note(call, "running")
        return None

    def _finish(self, call, workers):
        attempt, trouble = self.outside.attempts[workers[0]], self.trouble
        fate = self._pick(succeeds=1, declines=0.15, crashes=trouble, raises=trouble)
        if fate == "declines" and not attempt.has_landed:
            attempt.end(lands=False)
            return self._declined(call, workers)
        if fate in ("succeeds", "declines"):
            attempt.end(lands=True)
            self.reached["reported after a cancel"] += self.run.cancelled
            return self._attempted(Succeeded(attempt.deed.result()), workers)
        if self._maybe(0.3):
            attempt.end(lands=True)
        if fate == "crashes":
            self.reached[f"crashed {'after' if attempt.has_landed else 'before'} the effect"] += 1
            return self._timed_out(call, workers)
        remaining = attempt.began + effects.attempt_timeout(call.plan) - self.outside.now
        code = self.chance.choice(["unseen", "unseen", "running"]) if attempt.is_stuck else "ended"
        return self._attempted(Unclear(effects.unknown("raised"), max(remaining, 0), code), workers)

    def _look_up(self, call, not_before):
        if not_before is not None:
            if self.run.cancelled:
                return Stopped(CANCELLED)
            self.outside.wait_until(not_before + 0.01, self.chance)
        began, attempts = self.outside.tick(), self.outside.attempts
        if self._maybe(0.05):
            return self._attempted(Unclear(effects.unknown("the look-up failed")), began=began)
        may_run = any(attempts[worker].is_stuck for worker in call.entry.workers)
        found = self.outside.find(call.entry.key)
        if self._maybe(0.1):  # A slow report: much can land between the look and its arrival.
            self.outside.wait_until(began + 40, self.chance)
        outcome = Succeeded(found.result()) if found else NotFound(may_run)
        return self._attempted(outcome, began=began)

    # Reading the abandoned branches.

    def _catch_up(self):
        if not self.state.must_survey:
            return
        whole = self._survey()
        # The reader takes a write under a key that is done on this line for that same write.
        others = tuple(entry for entry in whole.entries if entry.key not in self.run.own_keys)
        survey = replace(whole, entries=others)
        match self._pick(whole=10, part=1, nothing=1):
            case "part":
                some = tuple(entry for entry in others if self._maybe(0.6))
                survey = replace(whole, entries=some, complete=False)
            case "nothing":
                survey = Survey()
        found = [f"{entry.id}:{entry.stage}:{entry.key[:4]}" for entry in survey.entries]
        self._tell("survey", "incomplete" * (not survey.complete), *found)
        self.state.take_over(survey, self.execution)
        self.state.must_survey = False
        for message in survey.messages:
            self.oracle.message_came(message.id)
        queued = self.oracle.view.unanswered[bool(self.state.turn) :]
        dropped = [name for name in queued if receipt_for(Sent("", name)) in survey.dropped]
        self.oracle.messages_dropped(dropped)
        self.oracle.surveyed(survey, [e for e in whole.entries if e not in survey.entries])

    def _survey(self):
        run, since = self.run, self.state.surveyed_until
        read, found, until = set(run.events), [], since
        for execution, notes, closed in self.closed:
            if execution in run.ancestors or closed <= since:
                continue
            until = max(until, closed)
            for noted in notes.values():
                time = closed if noted.outcome == "running" else noted.time
                is_news = time > since and time not in read
                if is_news and (result := self._result_of(noted, execution)):
                    found.append((time, self._entry_of(noted, result, execution, time)))
            read |= {noted.time for noted in notes.values()}
        news = [(kind, v) for time, kind, v in self.signals if time > since and time not in read]
        return Survey(
            self.execution,
            until,
            tuple(entry for _, entry in sorted(found, key=lambda pair: pair[0])),
            messages=tuple(value for kind, value in news if kind == "message"),
            dropped=tuple(name for kind, value in news if kind == "dropped" for name in value),
            cancelled=any(kind == "cancel" for kind, _ in news),
            complete=True,
        )

    def _result_of(self, noted, execution):
        if noted.outcome in REFUSALS:
            return observation(noted.outcome, "Not run.")
        if noted.outcome in ("ok", "error"):
            return noted.result
        may_have_begun = noted.cleared_in == execution and (
            noted.workers or noted.entry.effect == "idempotent"
        )
        if noted.outcome == "unknown" or (noted.outcome == "running" and may_have_begun):
            return effects.unknown("it was under way when the run was reset")
        return None

    def _entry_of(self, noted, result, execution, time):
        entry = noted.entry
        plan = write(entry.tool, **entry.arguments)
        return Entry(
            id=f"{entry.id}@{execution}",
            agent=entry.agent,
            stage=STAGES.get(result["outcome"], "not_run"),
            key=entry.key if noted.cleared_in or result["outcome"] == "ok" else "",
            result=result,
            request=entry.request,
            settles_at=time + effects.attempt_timeout(plan) + effects.SETTLING_DELAY,
            workers=noted.workers,
            **describing(plan),
        )
