"""Every call of a conversation, from its histories alone."""

from temporalio.client import Client

from onceward.client import lineage, rpc
from onceward.client.entries import AuditEntry, ToolEntry
from onceward.client.history import Reader


async def audit(client: Client, workflow_id: str) -> list[AuditEntry]:
    made: list[ToolEntry] = []
    entries = await _tree(client, workflow_id, made)
    calls = [entry for entry in entries if entry["type"] == "tool"]
    # A sub-agent's history has its calls, and the top run's has what came of them.
    current = {(call["run"], call["call"]): call for call in calls if "abandoned" not in call}
    told = {place: call["outcome"] for place, call in current.items()}
    for call in made:
        own = current.get(place := (call["run"], call["call"]))
        if own and "subagent" in own:
            own["decisions"] += call["decisions"]
        elif own and _is_same(own, call) and told[place] in ("not run", call["outcome"]):
            own.update({**call, "decisions": own["decisions"] + call["decisions"]})
        elif call["effect"] != "read" and call["attempts"]:  # That sub-agent was reset.
            entries.append({**call, "abandoned": True})
    by_key = {call["key"]: call for call in current.values() if call.get("recorded")}
    return [e for e in entries if e["type"] != "tool" or not _fold(e, current, by_key)]


def _is_same(own: ToolEntry, made: ToolEntry) -> bool:
    is_edited = any("edit" in decision for decision in made["decisions"])
    return own["tool"] == made["tool"] and (is_edited or own["arguments"] == made["arguments"])


def _fold(
    call: ToolEntry,
    current: dict[tuple[str, str], ToolEntry],
    recorded: dict[str | None, ToolEntry],
) -> bool:
    """An abandoned write is listed once: as the call that has its result, if there is one."""
    if "abandoned" not in call:
        return False
    heir = recorded.get(call["key"]) if call["outcome"] == "ok" else None
    own = current.get((call["run"], call["call"]))
    if own and not own["key"] and own["outcome"] == call["outcome"] and _is_same(own, call):
        heir = own  # Its sub-agent outlived the reset.
    if heir:
        decisions = {item["id"]: item for item in call["decisions"] + heir["decisions"]}
        heir.update({"key": call["key"], "decisions": list(decisions.values())})
    return heir is not None


async def _tree(client: Client, workflow_id: str, made: list[ToolEntry]) -> list[AuditEntry]:
    with rpc.about(workflow_id):
        latest = (await client.get_workflow_handle(workflow_id).describe()).run_id
    executions, is_cut = await lineage.ancestors(client, workflow_id, latest, across_firings=True)
    reader = Reader(client, workflow_id)
    for start in executions:
        handle = client.get_workflow_handle(workflow_id, run_id=start.execution)
        async for event in handle.fetch_history_events():
            await reader.feed(event)
    made += [record.entry for record in reader.records if record.request and record.last]
    entries = [_gap(workflow_id)] if is_cut else []
    for entry in reader.entries:
        entries.append(entry)
        if entry["type"] == "tool" and (child := entry.get("subagent")):
            try:
                entries += await _tree(client, child, made)
            except rpc.NoRun:
                entries.append(_gap(child))
    return entries


def _gap(workflow_id: str) -> AuditEntry:
    return {"type": "gap", "run": workflow_id, "text": "Temporal no longer keeps this history."}
