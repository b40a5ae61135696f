"""What must hold after any chaos, judged from the ledger and the histories."""

from collections import defaultdict

from onceward.client.history import Reader

ONCE = {"mail", "gated_mail", "ticket"}


async def accounted_for(client, run_id):
    """Items that a history records or a status reports, on any branch that a reset left."""
    items = set()
    async for execution in client.temporal.list_workflows(f"WorkflowId = '{run_id}'"):
        handle = client.temporal.get_workflow_handle(run_id, run_id=execution.run_id)
        reader = Reader(client.temporal, run_id)
        async for event in handle.fetch_history_events():
            await reader.feed(event)
        calls = [entry for entry in reader.entries if entry["type"] == "tool"]
        # A reset cuts a branch off, perhaps in mid-write. Its history shows the write as running.
        known = ("ok", "running") if execution.status.name == "TERMINATED" else ("ok",)
        items |= {c["arguments"].get("item") for c in calls if c["outcome"] in known}
        if execution.status.name == "TERMINATED":
            items |= {c["arguments"].get("item") for c in calls if c["outcome"] == "unknown"}
    return items


async def check(client, run_ids, deliveries, approved):
    by_item, broken, recorded, unknown = defaultdict(list), [], set(), set()
    for delivery in deliveries:
        by_item[delivery["item"]].append(delivery)
    for run_id in run_ids:
        status = await client.get(run_id).status()
        if status["state"] != "done" or "cancelled" not in status.get("error", "cancelled"):
            broken.append(f"{run_id} did not end well: {status}")
        unknown |= {effect["arguments"]["item"] for effect in status["unknown_effects"]}
        recorded |= await accounted_for(client, run_id)
    for item, seen in by_item.items():
        name = seen[0]["tool"]
        if name in ONCE and len(seen) > 1:
            broken.append(f"{name} {item} was delivered {len(seen)} times")
        if len({delivery["key"] for delivery in seen}) > 1:
            broken.append(f"{name} {item} had more than one key")
        if name.startswith("gated") and item not in approved:
            broken.append(f"{name} {item} ran unapproved")
        if item not in recorded | unknown:
            broken.append(f"{name} {item} landed, and is neither recorded nor unknown")
    counts = {
        "effects": len(by_item),
        "once effects": sum(seen[0]["tool"] in ONCE for seen in by_item.values()),
        "redeliveries under one key": len(deliveries) - len(by_item),
        "reported unknown": len(unknown),
    }
    return counts, broken
