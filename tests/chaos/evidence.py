"""What a run says of itself once it has closed."""

from dataclasses import dataclass

from onceward.client import lineage, rpc
from onceward.core import names, starts


@dataclass
class Evidence:
    status: dict
    audit: list
    messages: list  # As the model would be shown them.
    reopenings: int

    @property
    def writes(self):
        calls = [entry for entry in self.audit if entry["type"] == "tool"]
        return [c for c in calls if c["effect"] != "read" and "order" in c["arguments"]]


async def collect(client, run_id):
    run, temporal = client.get(run_id), client.temporal
    state = await rpc.query(temporal.get_workflow_handle(run_id), names.STATE_QUERY)
    messages = [m["content"] for m in state["transcript"] if m["role"] == "user"]
    reopenings = 0
    async for execution in temporal.list_workflows(f"WorkflowId = '{run_id}'"):
        start = await lineage.beginning(temporal, run_id, execution.run_id)
        reopenings += bool(starts.reopening_in(start.given)) and not start.was_reset
    return Evidence(await run.status(), await run.audit(), messages, reopenings)
