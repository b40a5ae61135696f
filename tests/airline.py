"""Recorded support conversations as an agent: each tool gives its recorded result."""

import json

from onceward import Agent, Limits, Tool, ToolError
from tests.apps import post
from tests.support import shared_records

WRITES = ("book_reservation", "cancel_reservation", "send_certificate", "update_reservation_")
RECORDS = {
    record["id"]: record["messages"] for record in shared_records("airline_conversations.jsonl")
}


def recorded_calls(messages):
    return [
        (
            item["function"]["name"],
            json.loads(item["function"]["arguments"]),
            messages[index + 1]["content"],
        )
        for index, message in enumerate(messages)
        for item in message.get("tool_calls") or []
    ]


def replayed(name):
    async def handler(ctx, arguments):
        record = ctx.context["record"]
        delivery = {"item": ctx.idempotency_key, "record": record, "call": [name, arguments]}
        result = await post("/deliver", **delivery)
        if result.startswith("Error"):
            raise ToolError(result)
        return result

    effect = "once" if name.startswith(WRITES) else "read"
    return Tool.from_schema(name=name, parameters={}, handler=handler, effect=effect, timeout=5)


NAMES = {name for messages in RECORDS.values() for name, *_ in recorded_calls(messages)}
agent = Agent("airline", tools=[*map(replayed, sorted(NAMES))], limits=Limits(max_steps=40))
