"""Seeded property tests of the rules about keys and approvals."""

import random
from dataclasses import asdict

import pytest

from onceward.core import effects
from onceward.core.effects import Ledger


def plan(tool, number, effect=None):
    fingerprint = f"{tool}{number}"
    return {
        "tool": tool,
        "arguments": {"n": number},
        "effect": effect or tool,
        "fingerprint": fingerprint,
    }


@pytest.mark.parametrize("seed", range(30))
def test_keys_and_unknown_effects_follow_the_rules(seed, monkeypatch):
    monkeypatch.setattr(effects, "MAX_COUNTERS", 4)
    chance, ledger = random.Random(seed), Ledger("scope")
    spent, unsettled, unknown_once = set(), {}, 0
    for _ in range(300):
        call = plan(chance.choice(["once", "idempotent"]), chance.randrange(6))
        key, name, once = ledger.key(call), call["fingerprint"], call["effect"] == "once"
        assert key not in spent
        assert key == unsettled.get(name, key)
        others_unknown = any(other.startswith("idempotent") for other in unsettled)
        risky = unknown_once > 0 if once else others_unknown and name not in unsettled
        assert ("unknown outcome" in effects.approval_reason(call, ledger, False)) == risky
        outcome = chance.choice(["ok"] * 8 + ["error", "invalid", "cancelled", "unknown"])
        ledger.begin(call)
        ledger.settle(outcome)
        if outcome == "unknown":
            unsettled[name], unknown_once = key, unknown_once + once
        elif outcome == "ok" or (outcome == "error" and (once or name not in unsettled)):
            spent.add(key)
            unsettled.pop(name, None)
        open_idempotent = sum(other.startswith("idempotent") for other in unsettled)
        assert len(ledger.unknown) == unknown_once + open_idempotent
        assert len(ledger.counts) <= 4
        ledger = Ledger(**asdict(ledger))  # As continue-as-new does.


@pytest.mark.parametrize("seed", range(30))
def test_batches_keep_the_order_and_isolate_writes(seed):
    chance = random.Random(seed)
    plans = [plan(chance.choice(["read", "read", "once", "idempotent"]), n) for n in range(20)]
    groups = effects.batches(plans)
    assert [position for group in groups for position in group] == list(range(20))
    reads = [all(plans[position]["effect"] == "read" for position in group) for group in groups]
    assert all(is_read or len(group) == 1 for is_read, group in zip(reads, groups, strict=True))
    assert not any(reads[n] and reads[n + 1] for n in range(len(reads) - 1))


@pytest.mark.parametrize(
    "effect, failure, claimed, doubt, outcome",
    [
        ("read", "timeout", False, False, "error"),
        ("once", "timeout", False, False, "unstarted"),
        ("once", "timeout", True, False, "unknown"),
        ("once", "other", False, False, "unknown"),
        ("once", "clean", False, False, "error"),
        ("idempotent", "timeout", False, False, "unknown"),
        ("idempotent", "clean", False, True, "unknown"),
        ("idempotent", "clean", False, False, "error"),
    ],
)
def test_outcome_after_a_failure(effect, failure, claimed, doubt, outcome):
    assert effects.after_failure(effect, failure, claimed, doubt) == outcome


def test_a_claim_is_believed_from_either_record():
    assert effects.was_claimed([{"claimed": 1}], signalled=False)
    assert effects.was_claimed([], signalled=True)
    assert not effects.was_claimed([{"clean": 1}], signalled=True)
    assert effects.earlier_attempt_in_doubt("once", 1, {"claimed": 1})
    assert not effects.earlier_attempt_in_doubt("once", 2, {})
    assert effects.earlier_attempt_in_doubt("idempotent", 3, {"clean": 1})


def test_unknown_effects_stay_bounded_without_being_forgotten():
    ledger, writes = Ledger("scope"), 0
    while not ledger.is_full():
        ledger.begin({**plan("once", writes), "arguments": {"body": "x" * 300_000}})
        ledger.settle("unknown")
        writes += 1
    assert len(ledger.unknown) == writes > 20 and len(str(asdict(ledger))) < 130_000
