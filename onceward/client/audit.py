"""Every call of a conversation, from its histories alone."""

from temporalio.client import Client

from onceward.client import rpc
from onceward.client.history import Reader
from onceward.core.text import Json


async def executions(client: Client, workflow_id: str) -> tuple[list[str], bool]:
    """Run ids from first to last, and whether retention has removed earlier ones."""
    with rpc.about(workflow_id):
        run_id: str | None = (await client.get_workflow_handle(workflow_id).describe()).run_id
    found: list[str] = []
    while run_id:
        handle = client.get_workflow_handle(workflow_id, run_id=run_id)
        try:
            with rpc.about(workflow_id):
                first = await anext(handle.fetch_history_events(page_size=1))
        except rpc.NoRun:
            return found, True
        found.insert(0, run_id)
        started = first.workflow_execution_started_event_attributes
        run_id = started.continued_execution_run_id
        if not (run_id or started.HasField("parent_workflow_execution")):
            given = await rpc.decode(client, started.input.payloads)
            run_id = given.get("resume", {}).get("run") if isinstance(given, dict) else None
    return found, False


async def audit(client: Client, workflow_id: str) -> list[Json]:
    run_ids, incomplete = await executions(client, workflow_id)
    reader = Reader(client, workflow_id)
    for run_id in run_ids:
        async for event in client.get_workflow_handle(
            workflow_id, run_id=run_id
        ).fetch_history_events():
            await reader.feed(event)
    entries = [_gap(workflow_id)] if incomplete else []
    for entry in reader.entries:
        entries.append(entry)
        if child := entry.get("subagent"):
            try:
                entries += await audit(client, child)
            except rpc.NoRun:
                entries.append(_gap(child))
    return entries


def _gap(workflow_id: str) -> Json:
    return {"type": "gap", "run": workflow_id, "text": "Temporal no longer keeps this history."}
