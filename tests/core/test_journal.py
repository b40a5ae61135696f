"""One example of each rule and bound of a write's life."""

import itertools
import json
import random
from dataclasses import replace

import pytest

from onceward.core import approvals, effects, journal, sizes, transitions
from onceward.core.abandoned import fitted, listed
from onceward.core.entries import (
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
    Report,
    Stopped,
    Succeeded,
    Suspected,
    Unclear,
    Unreported,
    describing,
)
from onceward.core.format1 import Remnant
from onceward.core.journal import CANCELLED, Journal, Rewind
from onceward.core.messages import observation
from onceward.core.payloads import Sent, Survey, ToolReply
from onceward.core.plans import Delegation, Invalid, Read, Retry, batches
from onceward.core.records import Parser, dump
from onceward.core.risks import Risk, are_covered, as_text
from onceward.core.state import REMEMBERED_MESSAGE_IDS, Gap, State, receipt_for
from onceward.core.text import digest, size_of
from onceward.core.transitions import advance
from onceward.core.waits import Approval
from tests.core.outside import write

OK, ERROR, UNKNOWN = observation("ok", "Done."), observation("error", "No."), effects.unknown("?")
REJECTED = observation("rejected", "Not run.")
ENDINGS = {"done": Succeeded(OK), "failed": Failed(ERROR), "unknown": Unclear(UNKNOWN)}
RESULTS = {"done": OK, "failed": ERROR, "unknown": UNKNOWN, "not_run": REJECTED}
ONCE, IDEMPOTENT, RECONCILED = write("once"), write("idempotent"), write("once_reconciled")
OTHER = write("repeatable", order=9)
READ = Read(tool="look", arguments={}, fingerprint="look")
serial = itertools.count()
ANY_ENTRY = Entry(id="new", agent="a", **describing(ONCE))


def entry_for(plan=ONCE, **fields):
    return replace(Entry(id=f"w{next(serial)}", agent="a", **describing(plan)), **fields)


def key_of(plan, count=0, generation=0):
    return digest("scope", generation, plan.fingerprint, count)


def abandoned(plan, stage, count=0, **fields):
    """As a survey gives it."""
    fields = {"result": RESULTS[stage], "settles_at": 10, **fields}
    return entry_for(plan, stage=stage, key=key_of(plan, count), **fields)


def rewound(*entries, **rewind):
    book = Journal("scope")
    book.take_over(entries, Rewind(1, **rewind))
    return book


def start(book, plan, **fields):
    return book.advance(entry_for(plan, stage="cleared", paced=True, **fields), Judged(()), 1)[0]


def run(book, plan, ending="done", turn=1, **fields):
    return book.advance(start(book, plan, **fields), Attempted(ENDINGS[ending]), turn)[0]


def asks(book, plan, since_turn=1):
    return [risk.kind for risk in book.risks(plan, since_turn) if risk.asks]


def suspect(book, plan=RECONCILED):
    entry = entry_for(plan)
    return book.advance(entry, book.judge(entry, plan, [], 1), 1)[0]


def conversation(*messages):
    """In the turn of the first message."""
    state = State({"scope": "scope"}, Journal("scope"), "run", "execution")
    for message in messages:
        state.enqueue(Sent(message, message))
    state.begin_turn()
    return state


# Approvals and risks.


@pytest.mark.parametrize("kind", ["always", "rule", "broken_rule", "untrusted", "made_up_url"])
def test_any_approval_meets_a_risk_that_only_calls_for_an_approver(kind):
    assert not are_covered([Risk(kind)], None)
    assert are_covered([Risk(kind)], ("repeat:key",))


@pytest.mark.parametrize(
    "kind", ["unknown", "repeat", "unmatched", "refused", "cancelled", "unreadable", "altered_edit"]
)
def test_other_risks_are_covered_only_if_they_were_shown(kind):
    risk = Risk(kind, "1")
    assert are_covered([risk, Risk("always")], (risk.name,))
    assert not are_covered([risk, Risk("always")], (Risk("always", "1").name,))
    assert not are_covered([Risk(kind, "2")], (risk.name,))
    assert ("may duplicate" in as_text([risk])) == (kind != "altered_edit")


def test_a_risk_that_only_informs_needs_no_approval():
    assert are_covered([Risk("repeat", asks=False)], None)


def test_a_reason_says_each_thing_once_with_its_detail():
    text = as_text([Risk("unmatched", "1", "refund 5"), Risk("always"), Risk("always")])
    assert "refund 5" in text and text.count("always needs") == 1


def test_a_new_risk_asks_again_and_an_old_one_does_not():
    old, new = Risk("unknown", "w1"), Risk("unknown", "w2")
    entry, action = advance(entry_for(), Judged((old,)))
    assert action == Ask((old,))
    entry, _ = advance(entry, Approved())
    assert advance(entry, Judged((old,)))[1] == Pace()
    assert advance(entry, Judged((new,)))[1] == Ask((new,))


def test_a_call_is_paced_and_judged_again_after_each_approval():
    edited = write(order=2)
    entry, action = advance(entry_for(stage="asked", paced=True, dispatches=8), Approved(edited))
    assert (action, entry.arguments, entry.dispatches) == (Judge(), edited.arguments, 0)
    entry, action = advance(entry, Judged(()))
    assert action == Pace()
    entry, action = advance(entry, Paced())
    assert action == Judge()
    assert advance(entry, Judged(()))[1] == Dispatch()


@pytest.mark.parametrize(
    "typed, shown, altered",
    [
        ({"amount": 5}, {"amount": "5.00", "default": 1}, False),
        ({"token": "secret"}, {"token": approvals.MASKED}, False),
        ({"to": ["a", {"b": None}]}, {"to": ["a", {"b": None}]}, False),
        ({"amount": 5.555}, {"amount": "5.56"}, True),
        ({"typo": 1}, {"amount": 1}, True),
        ({"to": ["a", "a"]}, {"to": ["a"]}, True),
        ({"to": [{"name": " a"}]}, {"to": [{"name": "a"}]}, True),
    ],
)
def test_an_edit_is_altered_if_validation_changed_what_was_typed(typed, shown, altered):
    assert approvals.is_altered(typed, shown) == altered


# Attempts.


@pytest.mark.parametrize(
    "effect, cause, claimed, doubt, stage",
    [
        ("read", "timeout", False, False, "failed"),
        ("once", "timeout", False, False, "cleared"),
        ("once", "cancelled", False, False, "cleared"),
        ("once", "timeout", True, False, "unknown"),
        ("once", "other", False, False, "unknown"),
        ("once", "clean", False, False, "failed"),
        ("idempotent", "timeout", False, False, "unknown"),
        ("idempotent", "clean", False, True, "unknown"),
        ("idempotent", "clean", False, False, "failed"),
    ],
)
def test_outcome_after_a_failure(effect, cause, claimed, doubt, stage):
    entry = entry_for(stage="started", effect=effect, doubt=doubt)
    assert advance(entry, Attempted(Unreported(cause, "?", claimed)))[0].stage == stage


def test_a_failure_that_may_quote_a_page_is_untrusted():
    failure = Attempted(Unreported("other", "?", untrusted=True))
    assert advance(entry_for(stage="started"), failure)[1].result["untrusted"]


def test_a_claim_is_believed_from_either_record():
    assert effects.was_claimed([{"claimed": 1}], signalled=False)
    assert effects.was_claimed([], signalled=True)
    assert not effects.was_claimed([], signalled=False)
    assert not effects.was_claimed([{"claimed": 1}, {"clean": 1}], signalled=True)


@pytest.mark.parametrize(
    "effect, attempt, mark, doubt",
    [
        ("once", 1, {"claimed": 1}, True),
        ("once", 2, {}, False),
        ("idempotent", 1, {}, False),
        ("idempotent", 2, {}, True),
        ("idempotent", 2, {"clean": 1}, False),
        ("idempotent", 3, {"clean": 1}, True),
        ("read", 2, {}, False),
    ],
)
def test_earlier_attempts_are_judged_by_their_last_mark(effect, attempt, mark, doubt):
    assert effects.earlier_attempt_in_doubt(effect, attempt, mark) == doubt


def test_a_call_that_never_starts_fails_in_the_end():
    entry = entry_for(stage="cleared", paced=True)
    for _ in range(transitions.MAX_DISPATCHES):
        entry, _ = advance(advance(entry, Judged(()))[0], Attempted(Misplaced()))
    assert entry.stage == "failed" and entry.result["content"] == transitions.NEVER_STARTED


def test_a_call_that_never_lands_fails_after_its_reruns():
    entry = entry_for(RECONCILED, stage="cleared", paced=True)
    while entry.stage == "cleared":
        for event in Judged(()), Attempted(Unclear(UNKNOWN)), Attempted(NotFound(), began=99):
            entry, _ = advance(entry, event)
    assert (entry.stage, entry.dispatches) == ("failed", 1 + transitions.MAX_RERUNS)


@pytest.mark.parametrize(
    "code, settles_at, workers",
    [("ended", 32, ()), ("unseen", 32, ("w",)), ("running", None, ("w",))],
)
def test_an_unclear_attempt_is_looked_up_at_once(code, settles_at, workers):
    unclear = Attempted(Unclear(UNKNOWN, 20, code), ended=10, workers=("w",))
    entry, action = advance(entry_for(RECONCILED, stage="started"), unclear)
    assert (action, entry.settles_at, entry.workers) == (LookUp(), settles_at, workers)


def test_a_miss_counts_only_if_the_look_began_when_nothing_could_land():
    entry = entry_for(RECONCILED, stage="looking", settles_at=10)
    assert advance(entry, Attempted(NotFound(), began=9, ended=99))[1] == LookUp(10)
    assert advance(entry, Attempted(NotFound(), began=10))[1] == Judge()


@pytest.mark.parametrize(
    "settles_at, event",
    [
        (None, Attempted(NotFound(), began=99)),
        (10, Attempted(NotFound(may_run=True), began=99)),
        (10, Attempted(NotFound(), cancelled=True)),
        (10, Attempted(Unclear(UNKNOWN), began=99)),
    ],
)
def test_a_look_up_that_proves_nothing_leaves_the_doubt(settles_at, event):
    entry = entry_for(RECONCILED, stage="looking", settles_at=settles_at)
    assert advance(entry, event)[0].stage == "unknown"
    suspected, action = advance(replace(entry, suspicion="open"), event)
    assert (suspected.suspicion, action) == ("unsettled", Judge())


def test_an_attempt_inherits_neither_a_deadline_nor_a_suspicion():
    entry = start(Journal("scope"), RECONCILED, settles_at=10, suspicion="refuted")
    assert (entry.settles_at, entry.suspicion) == (None, None)


def test_an_unknown_effect_keeps_its_result():
    assert run(Journal("scope"), ONCE, "unknown").result == UNKNOWN


@pytest.mark.parametrize(
    "stage, result, ending",
    [
        ("planned", CANCELLED, "not_run"),
        ("asked", REJECTED, "not_run"),
        ("asked", UNKNOWN, "unknown"),
        ("started", CANCELLED, "unknown"),
        ("looking", CANCELLED, "unknown"),
    ],
)
def test_a_stopped_call_is_not_run_only_if_it_never_started(stage, result, ending):
    assert advance(entry_for(stage=stage), Stopped(result))[0].stage == ending


@pytest.mark.parametrize("stage", ["asked", "started", "done", "failed", "unknown", "not_run"])
def test_a_call_that_waits_runs_or_has_ended_cannot_be_started(stage):
    with pytest.raises(AssertionError, match="cannot happen"):
        advance(entry_for(stage=stage, paced=True), Judged(()))


# Keys and bounds.


@pytest.mark.parametrize("seed", range(30))
def test_keys_and_unknown_effects_follow_the_rules(seed, monkeypatch):
    monkeypatch.setattr(journal, "MAX_COUNTERS", 4)
    chance, book, parse = random.Random(seed), Journal("scope"), Parser(Journal)
    spent, unsettled, unknown_once = set(), {}, 0
    for _ in range(100):
        plan = write(chance.choice(["once", "idempotent"]), chance.randrange(6))
        key, name, once = book.key(plan.fingerprint), plan.fingerprint, not plan.idempotent
        assert key not in spent
        assert key == unsettled.get(name, key)
        others_unknown = any(other.startswith("idempotent") for other in unsettled)
        risky = unknown_once > 0 if once else others_unknown and name not in unsettled
        assert ("unknown" in asks(book, plan)) == risky
        outcome = chance.choice(["ok"] * 8 + ["error", "invalid", "cancelled", "unknown"])
        report = {"ok": Succeeded, "unknown": Unclear}.get(outcome, Failed)
        book.advance(start(book, plan), Attempted(report(observation(outcome, ""))), 1)
        if outcome == "unknown":
            unsettled[name], unknown_once = key, unknown_once + once
        elif outcome == "ok" or (outcome == "error" and (once or name not in unsettled)):
            spent.add(key)
            unsettled.pop(name, None)
        open_idempotent = sum(other.startswith("idempotent") for other in unsettled)
        assert len(book.unknown_effects()) == len(book.entries) == unknown_once + open_idempotent
        assert len(book.counts) <= 4
        book = parse(parse.adapter.dump_python(book))  # As continue-as-new does.


def test_keys_differ_between_conversations():
    assert Journal("one").key("call") != Journal("two").key("call")


def test_too_many_counters_change_every_key_but_the_open_ones(monkeypatch):
    monkeypatch.setattr(journal, "MAX_COUNTERS", 2)
    book = Journal("scope")
    open_key = run(book, IDEMPOTENT, "unknown").key
    for order in range(3):
        assert run(book, write(order=order)).key == key_of(write(order=order))
    assert book.key(ONCE.fingerprint) == key_of(ONCE, generation=1)
    assert book.key(IDEMPOTENT.fingerprint) == open_key


def test_the_marks_that_were_set_longest_ago_are_forgotten(monkeypatch):
    monkeypatch.setattr(journal, "MAX_MARKS", 2)
    book = Journal("scope")
    for order in 0, 1, 0, 2:
        run(book, write(order=order))
    assert [asks(book, write(order=order)) for order in range(3)] == [["repeat"], [], ["repeat"]]


def test_unknown_effects_stay_bounded_without_being_forgotten():
    book, writes = Journal("scope"), 0
    while not book.is_full() and writes < 100:
        run(book, replace(write(order=writes), arguments={"body": "x" * 300_000}), "unknown")
        writes += 1
    assert 100 > len(book.unknown_effects()) == writes > 20
    assert size_of(Parser(Journal).adapter.dump_python(book)) < 2 * sizes.UNKNOWN_EFFECTS


def test_long_results_are_cut_before_any_entry_is_left_out():
    short = [abandoned(ONCE, "done", result=observation("ok", "x" * 90_000))]
    assert fitted(short) == short
    kept = fitted(short * 3)
    assert len(kept) == 3 and all(e.result["content"].endswith("[cut off]") for e in kept)
    assert size_of(dump(tuple(kept))) <= sizes.ABANDONED


def test_long_arguments_are_shortened_to_fit():
    [kept] = fitted([abandoned(ONCE, "done", arguments={"body": "x" * 5000})])
    assert size_of(kept.arguments) <= 4000
    many = [abandoned(ONCE, "done", arguments={"body": "x" * 3000})] * 100
    assert len(fitted(many)) == 100


def test_the_journal_keeps_abandoned_writes_as_they_were_fitted():
    long = observation("ok", "x" * sizes.ABANDONED)
    book = rewound(abandoned(ONCE, "done", result=long), abandoned(OTHER, "done"))
    assert book.recorded(ANY_ENTRY, ONCE).result["content"].endswith("[cut off]")
    assert book.recorded(ANY_ENTRY, OTHER).result == OK and not book.rewind.unreadable


def test_when_abandoned_writes_do_not_fit_every_write_asks(monkeypatch):
    monkeypatch.setattr(sizes, "ABANDONED", 1000)
    plans = [write(order=order) for order in range(10)]
    book = rewound(*(abandoned(plan, "done") for plan in plans), abandoned(IDEMPOTENT, "unknown"))
    assert size_of(dump(tuple(book.unmatched()))) <= 1000
    assert book.unmatched()[-1].stage == "unknown"
    assert "unreadable" in asks(book, OTHER) and "repeat" in asks(book, plans[-1])


def test_a_list_of_calls_is_bounded_and_holds_no_result():
    text = listed([abandoned(ONCE, "done", arguments={"body": "x" * 5000})] * 7)
    assert text.count("(done)") == 5 and "and 2 more" in text
    assert OK["content"] not in text and len(text) < 2000


# Repeats and retries.


def test_a_repeat_asks_only_within_overlapping_messages():
    book = Journal("scope")
    run(book, ONCE, turn=2)
    run(book, OTHER, turn=2)
    assert asks(book, ONCE, since_turn=2) == ["repeat"]
    assert [(risk.kind, risk.asks) for risk in book.risks(ONCE, 3)] == [("repeat", False)]
    assert asks(book, OTHER, since_turn=2) == asks(book, write(words=1), since_turn=2) == []


def test_each_repeat_and_each_unknown_effect_is_a_new_risk():
    book, names = Journal("scope"), set()
    for ending in "done", "done", "unknown", "unknown":
        run(book, ONCE, ending)
        assert not are_covered(book.risks(ONCE, 1), tuple(names))
        names |= {risk.name for risk in book.risks(ONCE, 1)}


def test_an_idempotent_retry_asks_nobody_and_knows_of_the_doubt():
    book = Journal("scope")
    assert not run(book, IDEMPOTENT).doubt
    run(book, IDEMPOTENT, "unknown")
    assert asks(book, IDEMPOTENT) == []
    assert run(book, IDEMPOTENT).doubt and book.unknown_effects() == []


def test_a_rewind_casts_a_doubt_only_if_unreadable_and_on_an_idempotent_call():
    assert not run(rewound(), IDEMPOTENT).doubt
    book = rewound(unreadable=True)
    assert run(book, IDEMPOTENT).doubt and not run(book, ONCE).doubt


@pytest.mark.parametrize("code, settles_at", [("unseen", 52), ("running", None)])
def test_an_unknown_retry_adds_its_attempt_to_the_first_call(code, settles_at):
    book = Journal("scope")
    for ended, worker, how in (0, "first", "unseen"), (50, "second", code):
        unclear = Attempted(Unclear(UNKNOWN, code=how), ended=ended, workers=(worker,))
        book.advance(start(book, IDEMPOTENT, request=worker), unclear, 1)
    [lost] = book.abandon({"second"}, 1)
    assert (lost.settles_at, lost.workers) == (settles_at, ("first", "second"))


def test_closing_leaves_what_is_in_flight_unknown_and_drops_what_waits():
    state = conversation("first")
    state.journal.advance(entry_for(OTHER), Judged((Risk("always"),)), 1)
    writing = start(state.journal, ONCE)
    closed = state.closed().journal
    assert [(entry.id, entry.stage) for entry in closed.entries.values()] == [
        (writing.id, "unknown")
    ]
    assert closed.rewind is None and state.journal.in_flight() == writing


# Rewinds.


def test_nothing_extra_asks_if_the_abandoned_branches_hold_nothing():
    book = rewound(abandoned(ONCE, "failed"))
    assert asks(book, ONCE) == [] and book.entries == {}
    assert book.key(ONCE.fingerprint) == key_of(ONCE, 1)


def test_done_writes_give_their_results_one_for_one():
    results = [{**observation("ok", text), "untrusted": True} for text in ("first", "second")]
    book = rewound(*(abandoned(ONCE, "done", n, result=results[n]) for n in range(2)))
    for count, result in enumerate(results):
        assert asks(book, OTHER) == ["unmatched"]
        entry = entry_for()
        entry, action = book.advance(entry, book.judge(entry, ONCE, [Risk("always")], 1), 1)
        assert (action, entry.key) == (Report(result), key_of(ONCE, count))
    assert asks(book, OTHER) == [] and asks(book, ONCE) == ["repeat"]
    assert book.key(ONCE.fingerprint) == key_of(ONCE, 2)


def test_an_effect_that_two_branches_found_counts_once():
    assert len(rewound(abandoned(ONCE, "done"), abandoned(ONCE, "done")).unmatched()) == 1


def test_the_approver_is_shown_abandoned_calls_of_the_same_tool_first():
    others = [abandoned(write("repeatable", order), "done") for order in range(5)]
    [risk] = rewound(*others, abandoned(ONCE, "done")).risks(write(words=1), 1)
    assert risk.detail.startswith('once {"order": 0, "words": 0} (done)')


@pytest.mark.parametrize("outcome", ["rejected", "expired", "cancelled"])
def test_a_refusal_makes_its_tool_ask_however_the_call_is_worded(outcome):
    book = rewound(abandoned(ONCE, "not_run", result=observation(outcome, "")))
    assert asks(book, write(words=1)) == ["refused"] and asks(book, OTHER) == []


def test_an_idempotent_retry_waives_only_what_the_service_deduplicates():
    unknown = abandoned(IDEMPOTENT, "unknown")
    assert asks(rewound(unknown), IDEMPOTENT) == []
    others = abandoned(write("idempotent", words=1), "done"), abandoned(IDEMPOTENT, "not_run")
    book = rewound(unknown, *others, unreadable=True, cancelled=True)
    assert asks(book, IDEMPOTENT) == ["unmatched", "refused", "cancelled", "unreadable"]


def test_a_repeat_asks_although_an_abandoned_branch_began_it():
    book = Journal("scope")
    run(book, IDEMPOTENT)
    book.take_over([abandoned(IDEMPOTENT, "unknown", 1)], Rewind(1))
    assert asks(book, IDEMPOTENT) == ["repeat"]


@pytest.mark.parametrize(
    "plan, later, unknown", [(IDEMPOTENT, "done", 0), (IDEMPOTENT, "failed", 1), (ONCE, "done", 1)]
)
def test_only_an_idempotent_success_settles_an_abandoned_doubt(plan, later, unknown):
    for entries in itertools.permutations([abandoned(plan, "unknown"), abandoned(plan, later)]):
        book = rewound(*entries)
        assert len(book.unknown_effects()) == unknown
        assert book.key(plan.fingerprint) == key_of(plan, 1)


def test_an_open_key_is_closed_if_an_abandoned_branch_spent_it():
    book = Journal("scope")
    run(book, IDEMPOTENT, "unknown")
    book.take_over([abandoned(IDEMPOTENT, "done")], Rewind(1))
    assert book.key(IDEMPOTENT.fingerprint) == key_of(IDEMPOTENT, 1)


def test_only_an_abandoned_doubt_keeps_its_key_whatever_the_counter_says():
    assert rewound(abandoned(ONCE, "not_run", 3)).key(ONCE.fingerprint) == key_of(ONCE)
    assert rewound(abandoned(ONCE, "unknown", 3)).key(ONCE.fingerprint) == key_of(ONCE, 3)


@pytest.mark.parametrize("ending, unmatched", [("done", 0), ("unknown", 1)])
def test_a_call_that_ends_after_its_key_was_spent_leaves_the_counter(ending, unmatched):
    book = Journal("scope")
    entry = start(book, ONCE)
    book.take_over([abandoned(ONCE, "done")], Rewind(1))
    book.advance(entry, Attempted(ENDINGS[ending]), 1)
    assert book.key(ONCE.fingerprint) == key_of(ONCE, 1) and len(book.unmatched()) == unmatched


@pytest.mark.parametrize("outcome, stage", [(Succeeded(OK), "done"), (NotFound(), "cleared")])
def test_a_look_up_settles_an_unknown_twin_without_asking(outcome, stage):
    book = rewound(abandoned(RECONCILED, "unknown", workers=("w",)))
    assert book.judge(entry_for(RECONCILED), RECONCILED, [], 1) == Suspected(10, ("w",))
    entry, _ = book.advance(suspect(book), Attempted(outcome, began=10), 1)
    assert entry.stage == stage and book.unknown_effects() == [] and asks(book, OTHER) == []


def test_a_twin_that_a_look_up_cannot_settle_asks():
    book = rewound(abandoned(RECONCILED, "unknown"))
    entry, _ = book.advance(suspect(book), Attempted(NotFound(may_run=True), began=10), 1)
    assert [r.kind for r in book.judge(entry, RECONCILED, [], 1).risks] == ["unknown", "unmatched"]


@pytest.mark.parametrize("plan", [RECONCILED, write("idempotent_reconciled")])
def test_a_look_up_that_is_stopped_changes_nothing(plan):
    book = rewound(abandoned(plan, "unknown", request="r"))
    before = dict(book.entries)
    book.advance(suspect(book, plan), Stopped(CANCELLED), 1)
    assert book.entries == before


def test_a_twin_whose_key_is_spent_is_not_looked_up_under_the_next():
    book = rewound(abandoned(RECONCILED, "unknown"), abandoned(RECONCILED, "failed"))
    assert suspect(book).stage == "asked"


def test_a_twin_that_cannot_be_looked_up_asks():
    assert suspect(rewound(abandoned(ONCE, "unknown")), ONCE).stage == "asked"


def test_a_miss_never_refutes_a_done_twin():
    book = Journal("scope")
    entry, _ = book.advance(start(book, RECONCILED), Attempted(Unclear(UNKNOWN)), 1)
    book.take_over([abandoned(RECONCILED, "done")], Rewind(1))
    entry, _ = book.advance(replace(entry, suspicion="open"), Attempted(NotFound(), began=99), 1)
    assert book.recorded(ANY_ENTRY, RECONCILED)


def test_a_call_that_reports_for_itself_says_nothing_of_its_twin():
    book = Journal("scope")
    entry = start(book, ONCE)
    book.take_over([abandoned(ONCE, "unknown")], Rewind(1))
    book.advance(entry, Attempted(Succeeded(OK)), 1)
    assert len(book.unknown_effects()) == 1


def test_one_finding_does_not_settle_two_abandoned_writes():
    book = Journal("scope")
    entry, _ = book.advance(start(book, RECONCILED), Attempted(Unclear(UNKNOWN)), 1)
    book.take_over([abandoned(RECONCILED, "unknown"), abandoned(RECONCILED, "done")], Rewind(1))
    book.advance(entry, Attempted(Succeeded(OK)), 1)
    assert [twin.stage for twin in book.unmatched()] == ["unknown"]


@pytest.mark.parametrize("ending, unmatched", [("done", 0), ("unknown", 0), ("failed", 1)])
def test_only_a_call_that_may_have_worked_matches_an_unknown_twin(ending, unmatched):
    book = rewound(twin := abandoned(ONCE, "unknown", request="r"))
    assert run(book, ONCE, ending).key == twin.key
    assert len(book.unmatched()) == unmatched and book.entries[twin.id].stage == "unknown"
    assert book.abandon({"r"}, 1) == []


def test_what_a_look_up_finds_after_a_second_call_does_not_settle_the_first():
    book = rewound(abandoned(RECONCILED, "unknown"))
    book.advance(run(book, RECONCILED, "unknown"), Attempted(Succeeded(OK)), 1)
    assert len(book.unknown_effects()) == 1


def test_a_second_rewind_asks_again_and_keeps_what_the_first_knew():
    book = Journal("scope")
    book.take_over([], Rewind(5, unreadable=True, cancelled=True))
    shown = tuple(risk.name for risk in book.risks(ONCE, 1))
    book.take_over([], Rewind(2))
    assert book.rewind == Rewind(5, unreadable=True, cancelled=True)
    assert not are_covered(book.risks(ONCE, 1), shown)


def test_after_a_rewind_only_what_stayed_unmatched_asks():
    stages = {"done": OTHER, "unknown": IDEMPOTENT, "not_run": ONCE}
    book = rewound(*(abandoned(plan, stage, request="r") for stage, plan in stages.items()))
    book.end_rewind()
    assert book.recorded(ANY_ENTRY, OTHER) is None
    assert asks(book, OTHER, since_turn=9) == ["repeat"] and asks(book, ONCE) == []
    assert len(book.unknown_effects()) == len(book.entries) == 1
    assert book.abandon({"r"}, 2) == [] and book.rewind is None
    book.take_over([], Rewind(2))
    assert asks(book, ONCE) == []


def test_a_sub_agents_write_is_kept_until_the_sub_agent_ends():
    book = Journal("scope")
    run(book, ONCE, request="kept")
    run(book, OTHER, request="lost")
    run(book, IDEMPOTENT, "failed", request="lost")
    assert [entry.tool for entry in book.abandon({"lost"}, 1)] == [OTHER.tool]
    book.release({"kept", "lost"}, 1)
    assert [(entry.tool, entry.request) for entry in book.entries.values()] == [(OTHER.tool, None)]
    assert book.recorded(ANY_ENTRY, OTHER)


def test_what_a_sub_agent_remembers_is_not_abandoned():
    book = rewound(abandoned(ONCE, "done", request="r"))
    book.adopt({"r"}, 1)
    assert asks(book, OTHER) == [] and asks(book, ONCE) == ["repeat"]


def test_closing_loses_the_sub_agent_and_all_waits():
    state = conversation("first")
    state.waits["a"] = Approval(id="a", call="1", deadline=0, tool="t", arguments={}, reason="")
    run(state.journal, ONCE, request="r")
    closed = state.closed()
    assert [entry.request for entry in closed.journal.unmatched()] == [None] and not closed.waits


@pytest.mark.parametrize("old", [{"lent": True}, {"reset_at": 1, "replaying": True}])
def test_what_the_first_format_did_not_record_makes_every_write_ask(old):
    state = conversation("first")
    state.remnant = Remnant(**old)
    closed = state.closed()
    assert asks(closed.journal, ONCE) == ["unreadable"]
    assert closed.remnant is None and state.remnant == Remnant(**old)


# Turns.


def test_a_message_is_taken_once_by_its_id_and_the_ids_are_bounded():
    state = conversation("first")
    for message in Sent("again", "first"), Sent("yes"), Sent("yes"):
        state.enqueue(message)
    assert [queued.text for queued in state.inbox] == ["yes", "yes"]
    state.receipts *= REMEMBERED_MESSAGE_IDS
    state.enqueue(Sent("last", "last"))
    assert len(state.receipts) == REMEMBERED_MESSAGE_IDS and state.receipt("last") is not None


@pytest.mark.parametrize("depth, untrusted", [(0, True), (1, False), (1, True)])
def test_only_a_request_from_a_misled_model_is_untrusted(depth, untrusted):
    state = replace(conversation("first", "second"), depth=depth, untrusted=untrusted)
    assert ("untrusted" in state.begin_turn()) == (depth == 1 and untrusted)


def test_a_message_overlaps_those_that_were_unanswered_when_it_came():
    state = conversation("first", "second")
    state.end_turn("answered")
    state.enqueue(Sent("third"))
    state.begin_turn()
    state.enqueue(Sent("fourth"))
    assert [turn.since_turn for turn in (state.turn, *state.inbox)] == [1, 2, 2]


def test_a_rewind_lasts_until_its_messages_are_answered():
    state = conversation("first")
    messages = Sent("first", "first"), Sent("second", "second")
    state.take_over(Survey(entries=(abandoned(ONCE, "done"),), messages=messages, complete=True))
    state.enqueue(Sent("after the reset"))
    assert state.news_of_unmatched() == ""
    state.end_turn("answered")
    assert state.begin_turn()["content"] == "second" and state.journal.recorded(ANY_ENTRY, ONCE)
    assert '{"order": 0, "words": 0} (done)' in state.news_of_unmatched()
    assert state.news_of_unmatched() == ""
    state.end_turn("answered")
    assert state.journal.rewind is None


def test_a_rewind_ends_early_if_its_messages_were_dropped():
    state = conversation("first", "second")
    state.take_over(Survey())
    state.cancel()
    state.end_turn("answered")
    assert state.journal.rewind is None


def test_a_survey_brings_back_a_cancel_and_names_the_messages_that_are_gone():
    state = conversation("first", "second")
    state.surveyed_until = 7
    dropped = (receipt_for(Sent("second", "second")),)
    state.take_over(Survey(dropped=dropped, left_out=3, cancelled=True, complete=True))
    assert state.inbox == [] and len(state.ignored) == 2 and state.surveyed_until == 7
    assert asks(state.journal, ONCE) == ["cancelled"]


@pytest.mark.parametrize("tainted", [False, True])
def test_news_of_what_a_misled_model_did_is_untrusted(tainted):
    state = conversation("first")
    entries = (abandoned(write(order=order), "done", tainted=tainted) for order in range(6))
    state.take_over(Survey(entries=tuple(entries), complete=True))
    result = state.with_unmatched(REJECTED)
    assert result["content"].count("(done)") == 5 and ("untrusted" in result) == tainted
    assert state.news_of_unmatched().count("(done)") == 1 and state.untrusted == tainted


def test_a_result_is_left_alone_if_nothing_is_unmatched():
    assert conversation("first").with_unmatched(OK) == OK


def reopened(earlier, **gap):
    state = State({"scope": "new"}, Journal("new"), "run", "next", gap=Gap("next", "last", **gap))
    state.enqueue(Sent("try again"))
    return state.continuing(earlier.closed())


def test_a_reopening_overlaps_the_message_that_failed_and_a_retry_goes_on_with_it():
    earlier = conversation("first")
    assert reopened(earlier, is_retry=True).turn == earlier.turn
    state = reopened(conversation("first"))
    assert (state.turn, state.execution, state.inbox[0].since_turn) == (None, "next", 1)


def test_a_reopening_overlaps_all_that_the_failed_message_did():
    earlier = conversation("first", "second")
    earlier.end_turn("answered")
    earlier.begin_turn()
    assert reopened(earlier).inbox[0].since_turn == 1


def test_a_cancel_before_the_state_was_fetched_drops_its_queue():
    state = reopened(conversation("first", "second"), cancelled=True)
    assert [queued.text for queued in state.inbox] == ["try again"]


def test_a_gap_behind_a_gap_learns_what_came_since():
    earlier = conversation("first")
    earlier.gap = Gap("last", "before", is_retry=True)
    later = State({"scope": "new"}, Journal("new"), "run", "next", must_survey=True, ended=True)
    later.gap = Gap("next", "last", cancelled=True)
    later.ignore("approve", "too late")
    state = later.continuing(earlier)
    assert state.ignored == later.ignored
    assert state.gap == Gap("last", "before", cancelled=True) and state.must_survey and state.ended


# Plans and records.


@pytest.mark.parametrize("seed", range(30))
def test_batches_keep_the_order_and_isolate_writes(seed):
    helper = Delegation(tool="helper", arguments={}, fingerprint="helper", agent="helper")
    reading = [READ, READ, helper, Invalid(tool="?", fingerprint="?", problem="?")]
    writing = [ONCE, IDEMPOTENT, replace(helper, writes=True)]
    plans = random.Random(seed).choices(reading + writing, k=20)
    groups = batches(plans)
    assert [position for group in groups for position in group] == list(range(20))
    reads = [all(plans[position] in reading for position in group) for group in groups]
    assert all(is_read or len(group) == 1 for is_read, group in zip(reads, groups, strict=True))
    assert not any(reads[n] and reads[n + 1] for n in range(len(reads) - 1))


@pytest.mark.parametrize(
    "record",
    [
        replace(write("gated_idempotent"), retry=Retry(longest=None, never=("KeyError",))),
        Survey(entries=(abandoned(ONCE, "unknown", shown=(), workers=("w",)),), complete=True),
        ToolReply(Misplaced()),
        ToolReply(NotFound()),
        ToolReply(Unclear(UNKNOWN, 1.5, "unseen")),
    ],
)
def test_a_record_survives_json(record):
    assert Parser(type(record))(json.loads(json.dumps(dump(record)))) == record


def test_a_dump_leaves_out_defaults_but_never_the_kind():
    assert dump(ToolReply(NotFound())) == {"outcome": {"kind": "not_found"}}


def test_a_field_from_a_newer_release_is_refused():
    with pytest.raises(ValueError, match="undone"):
        Parser(Entry)({**dump(entry_for()), "undone": True})


def test_after_an_unreadable_rewind_no_key_is_one_that_a_branch_may_have_spent():
    def keys_after(branch):
        book = Journal("scope", branch=branch)
        book.take_over([], Rewind(1, unreadable=True))
        during = book.key(ONCE.fingerprint)
        book.end_rewind()
        return during, book.key(ONCE.fingerprint)

    (during, after), (_, elsewhere) = keys_after("b"), keys_after("c")
    assert during == Journal("scope").key(ONCE.fingerprint) and len({during, after, elsewhere}) == 3


def test_a_key_that_an_incomplete_survey_left_open_is_not_reached_again():
    ahead = Journal("scope", counts={IDEMPOTENT.fingerprint: 1}).key(IDEMPOTENT.fingerprint)
    book = Journal("scope", branch="b")
    book.take_over([replace(abandoned(IDEMPOTENT, "unknown"), key=ahead)], Rewind(1, True))
    entry = Entry(id="retry", agent="a", stage="started", key=ahead, **describing(IDEMPOTENT))
    book.advance(entry, Attempted(Succeeded(OK)), 1)
    assert book.key(IDEMPOTENT.fingerprint) != ahead


def test_a_state_that_closed_in_mid_step_fits_a_payload():
    results = [observation("ok", f"{n}" + "x" * 19_000) for n in range(95)]
    state = State({"scope": "s"}, Journal("s"), "run", "first", transcript=results)
    for _ in range(2):
        state.enqueue(Sent("y" * 199_000))
    closed = state.closed()
    assert size_of(closed.dump()) <= sizes.SAVED_STATE < size_of(state.dump())
    assert closed.transcript[20:] == results[20:] and closed.inbox == state.inbox
