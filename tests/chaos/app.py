"""The agents that the chaos workers serve. Every tool reports to the ledger service."""

import asyncio
import itertools
import os
import time

from onceward import Agent, Limits, ToolContext, tool
from tests.apps import post

TIMEOUT = float(os.environ.get("TOOL_TIMEOUT", "3"))


def refunding(name, is_sync, reconciles=False, **options):
    async def refund(ctx: ToolContext, order: str, reason: str) -> str:
        call = {"tool": name, "order": order, "reason": reason, "key": ctx.idempotency_key}
        await post("/refund", **call, began=time.time())
        return f"Refunded {order}."

    async def find(ctx: ToolContext, order: str, reason: str) -> str | None:
        return f"Refunded {order}." if await post("/find", key=ctx.idempotency_key) else None

    def refund_in_a_thread(ctx: ToolContext, order: str, reason: str) -> str:
        return asyncio.run(refund(ctx, order, reason))

    def find_in_a_thread(ctx: ToolContext, order: str, reason: str) -> str | None:
        return asyncio.run(find(ctx, order, reason))

    write, look = (refund_in_a_thread, find_in_a_thread) if is_sync else (refund, find)
    reconcile = look if reconciles else None
    return tool(name=name, timeout=TIMEOUT, reconcile=reconcile, **options)(write)


@tool(effect="read")
async def async_read(order: str, reason: str) -> str:
    return f"Found {order}."


@tool(effect="read")
def sync_read(order: str, reason: str) -> str:
    return f"Found {order}."


KINDS = {"once": {}, "reconciled": {"reconciles": True}, "idempotent": {"effect": "idempotent"}}
READS = [async_read, sync_read]
WRITES = [
    refunding(f"{gate}{style}_{kind}", style == "sync", approval=bool(gate), **KINDS[kind])
    for gate, style, kind in itertools.product(["", "gated_"], ["sync", "async"], KINDS)
]


def clerk(name, helper=None):
    helpers = [("helper", False), ("gated_helper", True)] if helper else []
    delegations = [helper.as_tool(called, approval=gated) for called, gated in helpers]
    return Agent(name, limits=Limits(max_steps=1000), tools=[*READS, *WRITES, *delegations])


agent = clerk("top", clerk("middle", clerk("bottom")))
