"""All that the commands print. Text from models and tools cannot act on the terminal."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from onceward.core import wire
from onceward.core.text import Json, clip, one_line, printable, show

MARKS = {
    "abandoned": "made before a reset",
    "recorded": "not run again: this is the result from before a reset or a lost sub-agent",
}


def write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def out(text: str) -> None:
    write(text + "\n", sys.stdout)


def say(text: str) -> None:
    """Progress and errors go to standard error, so that a pipe gets only the result."""
    write(text + "\n", sys.stderr)


def out_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def call_line(call: Mapping[str, Any], limit: int = 300) -> str:
    return f"{one_line(call['tool'])} {clip(show(call['arguments']), limit)}"


def result_line(entry: Mapping[str, Any]) -> str:
    return f"{entry['outcome']}: {one_line(clip(entry['result'] or '', 200))}".removesuffix(": ")


def decision_line(decision: Json) -> str:
    by = f" by {one_line(decision['by'])}" if "by" in decision else ""
    edited = ", with edited arguments" if "edit" in decision else ""
    reason = f": {one_line(decision['reason'])}" if "reason" in decision else ""
    return f"{decision['id']} {decision['verdict']}{by}{edited}{reason}"


def pending_block(call: Mapping[str, Any]) -> str:
    """Never shortened: this is what the approver agrees to."""
    rows = {"arguments": show(call["arguments"]), "why": call["reason"]}
    rows |= {name: one_line(call[name]) for name in ("user", "run", "deadline") if call.get(name)}
    lines = [f"  {name:<10}{value}" for name, value in rows.items()]
    return "\n".join([f"{call['id']}  {one_line(call['tool'])}", *lines])


def unknown_lines(effects: Sequence[wire.UnknownEffect]) -> list[str]:
    return [
        f"Outcome unknown, check it: {call_line(effect, 2000)} (key {effect['idempotency_key']})"
        for effect in effects
    ]


def usage_line(usage: Mapping[str, Any]) -> str:
    cost = "" if usage["cost_usd"] is None else f", ${usage['cost_usd']:.4f}"
    tokens = f"{usage['input_tokens']:,} tokens in, {usage['output_tokens']:,} out"
    return f"{usage['steps']} step{'s' * (usage['steps'] != 1)}, {tokens}{cost}"


def ignored_line(item: wire.Ignored) -> str:
    return one_line(f"Ignored {item['signal']}: {item['reason']}")


def status_block(status: wire.Status) -> str:
    lines = [f"State: {status['state']}", f"Usage: {usage_line(status['usage'])}"]
    if "error" in status:
        lines.append(one_line(status["error"]))
    if "retrying" in status:
        lines.append(f"Retrying: {one_line(status['retrying'])}")
    if "rate_limited_until" in status:
        lines.append(f"Waiting for the rate limit until {status['rate_limited_until']}")
    if "writing" in status:
        lines.append(f"Running: {call_line(status['writing'])}")
    lines += [f"Waiting for approval: {pending_block(call)}" for call in status["pending"]]
    lines += map(ignored_line, status["ignored"])
    lines += unknown_lines(status["unknown_effects"])
    if status["answer"] is not None:
        lines.append(f"Answer: {status['answer']}")
    return "\n".join(lines)


def audit_block(entry: Mapping[str, Any]) -> str:
    if entry["type"] in ("message", "dropped", "gap"):
        return f"{entry.get('time', '')}  {entry['type']}  {one_line(clip(entry['text'], 300))}"
    facts = [text for mark, text in MARKS.items() if mark in entry]
    if entry["attempts"]:
        facts.append(f"{entry['attempts']} attempt{'s' * (entry['attempts'] != 1)}")
    if entry["latency_ms"] is not None:
        facts.append(f"{entry['latency_ms']:,.0f} ms")
    if "input_tokens" in entry:
        facts.append(f"{entry['input_tokens']:,} tokens in, {entry['output_tokens']:,} out")
    if entry["key"]:
        facts.append(f"key {entry['key']}")
    title = f"{entry['call']} {call_line(entry, 2000)}" if "call" in entry else entry["step"]
    lines = [f"{entry['time']}  {entry['type']} {title}"]
    lines += [f"{decision_line(item)} at {item['time']}" for item in entry.get("decisions", [])]
    return "\n    ".join(filter(None, [*lines, result_line(entry), ", ".join(facts)]))
