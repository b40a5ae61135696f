"""Every call of a conversation, from its histories alone."""

import bisect

from temporalio.client import Client

from onceward.client import lineage, rpc
from onceward.client.branches import Branches
from onceward.client.entries import AuditEntry, ToolEntry
from onceward.client.history import Reader
from onceward.core import starts

LISTING_PATIENCE = 3.0


async def audit(client: Client, workflow_id: str) -> list[AuditEntry]:
    trail = _Trail(client)
    entries, first = await trail.of(workflow_id)
    saved = starts.saved_in(first.given) if first else None
    if saved and saved["depth"] and (top := saved.get("conversation")):
        await trail.of(top, with_subagents=False)
    calls = [entry for entry in entries if entry["type"] == "tool"]
    runs = {workflow_id, *(entry["run"] for entry in entries)}
    unplaced = _merge(calls, trail.made) + trail.abandoned
    for call in _without_heirs(calls, unplaced):
        if not (saved and saved["depth"]) or call["run"] in runs:
            call["abandoned"] = True
            bisect.insort(entries, call, key=lambda entry: entry.get("time", ""))
    return entries


class _Trail:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.made: list[ToolEntry] = []  # By the top run, for its sub-agents.
        self.abandoned: list[ToolEntry] = []

    async def of(
        self, workflow_id: str, with_subagents: bool = True
    ) -> tuple[list[AuditEntry], lineage.Beginning | None]:
        client = self._client
        with rpc.about(workflow_id):
            latest = (await client.get_workflow_handle(workflow_id).describe()).run_id
        line, is_cut = await lineage.ancestors(client, workflow_id, latest, across_firings=True)
        reader = Reader(client, workflow_id)
        for start in line:
            handle = client.get_workflow_handle(workflow_id, run_id=start.execution)
            async for event in handle.fetch_history_events():
                await reader.feed(event)
        self.made += [record.entry for record in reader.records if record.request and record.last]
        if reader.was_rewound:
            branches = Branches(client, workflow_id, patience=LISTING_PATIENCE)
            await branches.read(latest, line)
            writes = [record.entry for record in branches.writes()]
            self.abandoned += [call for call in writes if call["outcome"] in ("ok", "unknown")]
            self.made[:0] = [record.entry for record in branches.recorded if record.request]
            is_cut |= not branches.complete
        entries = [_gap(workflow_id)] if is_cut else []
        for entry in reader.entries:
            entries.append(entry)
            if with_subagents and entry["type"] == "tool" and (child := entry.get("subagent")):
                try:
                    entries += (await self.of(child))[0]
                except rpc.NoRun:
                    entries.append(_gap(child))
        return entries, line[0] if line else None


def _merge(calls: list[ToolEntry], made: list[ToolEntry]) -> list[ToolEntry]:
    """A sub-agent's history has its calls, and the top run's has what came of them.

    Gives the writes that their sub-agent no longer has, because it was reset.
    """
    asked = {(call["run"], call["call"]): (call, call["outcome"]) for call in calls}
    unplaced = []
    for call in made:
        own, told = asked.get((call["run"], call["call"]), (None, None))
        if own and "subagent" in own:
            own["decisions"] += call["decisions"]
        elif own and _is_same(own, call) and told in ("not run", call["outcome"]):
            if own["attempts"] and own["outcome"] in ("ok", "unknown"):
                unplaced.append(own.copy())
            own.update({**call, "decisions": own["decisions"] + call["decisions"]})
        elif call["effect"] != "read" and call["attempts"]:
            unplaced.append(call)
    return unplaced


def _is_same(own: ToolEntry, made: ToolEntry) -> bool:
    is_edited = any("edit" in decision for decision in made["decisions"])
    return own["tool"] == made["tool"] and (is_edited or own["arguments"] == made["arguments"])


def _without_heirs(calls: list[ToolEntry], abandoned: list[ToolEntry]) -> list[ToolEntry]:
    """An effect is listed once: as the call that has its result, if there is one."""
    by_key = {call["key"]: call for call in calls if call["key"] and call["outcome"] == "ok"}
    by_place = {(call["run"], call["call"]): call for call in calls if not call["attempts"]}
    left = []
    for call in abandoned:
        heir, own = by_key.get(call["key"] or ""), by_place.get((call["run"], call["call"]))
        if heir and _ran_again(heir):
            heir = None
        is_own = own and not own["key"] and own["outcome"] == call["outcome"]
        if not heir and own and is_own and _is_same(own, call):
            heir = own  # Its sub-agent outlived the reset.
        if heir:
            decisions = {item["id"]: item for item in heir["decisions"] + call["decisions"]}
            heir["decisions"] = list(decisions.values())
            heir.update({"key": call["key"], "arguments": call["arguments"]})
        else:
            left.append(call)
    return left


def _ran_again(call: ToolEntry) -> bool:
    """Whether it is a second effect under its key, rather than a finding of the first."""
    is_finding = "lookups" in call or "recorded" in call
    return call["effect"] == "once" and call["attempts"] > 0 and not is_finding


def _gap(workflow_id: str) -> AuditEntry:
    text = "Part of this history is missing: Temporal no longer keeps it, or does not list it."
    return {"type": "gap", "run": workflow_id, "text": text}
