"""Migrations of what release 0.1.0 stored: JSON of format 1 in, JSON of format 2 out.

`workflows/format1.py` has the rules under which its histories replay.
"""

from dataclasses import dataclass

from onceward.core import effects
from onceward.core.text import Json, digest

_ALWAYS, _RULE = "This tool always needs approval.", "The tool's approval rule matched."
_BROKEN_RULE = "The tool's approval rule failed ("


@dataclass
class Remnant:
    """What a conversation of format 1 knew that format 2 has no place for."""

    reset_at: float | None = None
    replaying: bool = False
    has_own_journal: bool = False  # A sub-agent, which hands the journal back when it ends.
    lent: bool = False  # Such a sub-agent is writing.


def _renamed(data: Json, **names: str) -> Json:
    return {names.get(name, name): value for name, value in data.items()}


def _without(data: Json, *names: str) -> Json:
    return {name: value for name, value in data.items() if name not in names}


def plan(old: Json) -> Json:
    if "problem" in old:
        return {"kind": "invalid", **_without(old, "arguments", "effect")}
    new = _renamed(_without(old, "effect"), reconcile="reconciles", subagent="agent")
    if text := old.get("approval"):
        kind = {_ALWAYS: "always", _RULE: "rule"}.get(text, "broken_rule")
        new["approval"] = {"kind": kind, "detail": text.partition(_BROKEN_RULE)[2][:-2]}
    if "subagent" in old:
        return {"kind": "delegation", "writes": old["effect"] != "read", **new}
    if old["effect"] == "read":
        return {"kind": "read", **new}
    return {"kind": "write", "idempotent": old["effect"] == "idempotent", **new}


def _policy(old: Json | None) -> Json | None:
    return old and _renamed(old, room="transcript_limit")


def model_request(old: Json) -> Json:
    return _renamed(old, room="shrink_to")


def model_reply(old: Json) -> Json:
    said: Json = {name: old[name] for name in ("kind", "message", "problem") if name in old}
    if "plans" in old:
        said["plans"] = [plan(item) for item in old["plans"]]
    rest = _renamed(_without(old, *said, "run"), usage="spend")
    return {**rest, "said": said, "policy": _policy(old.get("policy"))}


def claim(activity: str) -> Json:
    return {"activity": activity, "worker": "unnamed"}


def tool_request(old: Json) -> Json:
    # It does not say where an attempt ran, so a look-up cannot see that its code has ended.
    rest = _renamed(_without(old, "plan"), run="execution")
    return {**rest, "call": plan(old["plan"]), "workers": ["unnamed"]}


def tool_reply(old: Json) -> Json:
    result = old["message"]
    outcome: Json = {"kind": "failed", "result": result}
    match result["outcome"]:
        case "ok":
            outcome["kind"] = "succeeded"
        case "unknown":
            code = "running" if "running" in old else "ended"
            outcome.update(kind="unclear", remaining=old.get("remaining", 0), code=code)
        case "reset":
            outcome = {"kind": "misplaced", "execution": old["run"]}
        case "absent":
            outcome = {"kind": "not_found"}
    return {"outcome": outcome, **_without(old, "message", "run", "remaining", "running")}


def journal(ledger: Json, agent: str, turn: int) -> Json:
    """The ledger did not say when a write was done, so all count as done in `turn`."""
    fingerprints = {key: fingerprint for fingerprint, key in ledger["open_keys"].items()}
    writes = [({"effect": effect}, "unknown") for effect in ledger["unknown"]]
    writes += [(ledger["in_flight"], "started")] if ledger["in_flight"] else []
    entries = {}
    for number, (write, stage) in enumerate(writes):
        effect = _renamed(write["effect"], idempotency_key="key")
        entry_id = "w" + digest(effect["key"], number, length=11)
        entries[entry_id] = {
            "id": entry_id,
            "agent": agent,
            "fingerprint": write.get("fingerprint") or fingerprints.get(effect["key"], ""),
            "effect": "idempotent" if write.get("idempotent") else "once",
            "stage": stage,
            "result": effects.unknown("it did not report"),
            **effect,
        }
    kept = {name: ledger[name] for name in ("scope", "generation", "counts", "open_keys")}
    return {**kept, "entries": entries, "done_in": dict.fromkeys(ledger["counts"], turn)}


def remnant(ledger: Json) -> Json:
    return {"reset_at": ledger["reset_at"], "replaying": ledger["replaying"]}


def state(old: Json, conversation: str) -> Json:
    ledger, turn, is_subagent = old["ledger"], old["turn"], old["depth"] > 0
    rest = _renamed(_without(old, "ledger"), run="execution", room="transcript_limit")
    lent = bool(ledger["in_flight"] and ledger["in_flight"]["delegated"])
    # What a sub-agent's parent has done belongs to the turn that the sub-agent is about to take.
    current = 1 if turn or is_subagent else 0
    return {
        **rest,
        "format": 2,
        "conversation": conversation,
        "journal": journal(ledger, old["caller"].get("agent", ""), current),
        "untrusted": ledger["untrusted"],
        "policy": _policy(old["policy"]),
        "turns": 1 if turn else 0,
        "remnant": {**remnant(ledger), "has_own_journal": is_subagent, "lent": lent},
    }
