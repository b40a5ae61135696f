"""Abandoned writes, cut to fit a saved state, and put in words for approvers and models."""

from dataclasses import replace

from onceward.core import sizes
from onceward.core.entries import Entry, shortened
from onceward.core.records import dump
from onceward.core.text import clip, head, show, size_of

MAX_SHOWN = 5


def fitted(entries: list[Entry]) -> list[Entry]:
    """As many as a saved state has space for. Before any is left out, long results are cut."""
    entries = [replace(entry, arguments=shortened(entry.arguments, 4000)) for entry in entries]
    if size_of(dump(tuple(entries))) <= sizes.ABANDONED:
        return entries
    kept, space = [], sizes.ABANDONED
    longest = max(100, sizes.ABANDONED // 4 // len(entries))
    for entry in sorted(entries, key=lambda entry: entry.stage != "unknown"):
        if (result := entry.result) and size_of(result["content"]) > longest:
            result = {**result, "content": f"{head(result['content'], longest)} [cut off]"}
        entry = replace(entry, result=result, arguments=shortened(entry.arguments, longest))
        if (space := space - size_of(dump(entry))) < 0:
            break
        kept.append(entry)
    return kept


def listed(entries: list[Entry], limit: int = MAX_SHOWN) -> str:
    """The calls and how they ended, without their results, which may be untrusted."""
    calls = []
    for entry in entries[:limit]:
        outcome = entry.result["outcome"] if entry.result else entry.stage
        ending = {"ok": "done", "unknown": "outcome unknown"}.get(outcome, outcome)
        calls.append(f"{entry.tool} {clip(show(entry.arguments), 300)} ({ending})")
    if len(entries) > limit:
        calls.append(f"and {len(entries) - limit} more, which the audit lists")
    return "; ".join(calls)
