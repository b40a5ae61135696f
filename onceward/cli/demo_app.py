"""The demo's support agent. Its payment service is a SQLite file that dedupes on a key."""

import os
import sqlite3
import time
from contextlib import closing
from decimal import Decimal
from typing import Any

from onceward import Agent, Limits, ToolContext, ToolError, tool

LEDGER_VARIABLE = "DEMO_LEDGER"
SCHEMA = """
CREATE TABLE orders (id TEXT PRIMARY KEY, item TEXT, total TEXT);
INSERT INTO orders VALUES ('A-1001', 'kettle', '49.90');
CREATE TABLE refunds (key TEXT PRIMARY KEY, order_id TEXT, amount TEXT);
CREATE TABLE requests (key TEXT);
"""


def ledger(sql: str, *values: str) -> list[Any]:
    with closing(sqlite3.connect(os.environ[LEDGER_VARIABLE])) as db, db:
        return db.execute(sql, values).fetchall()


@tool(effect="read")
def get_order(order_id: str) -> dict[str, str]:
    """Look up an order, to learn its total."""
    for item, total in ledger("SELECT item, total FROM orders WHERE id = ?", order_id):
        return {"order_id": order_id, "item": item, "total": total}
    raise ToolError(f"There is no order {order_id}.")


@tool(effect="idempotent", timeout=3)
def refund(ctx: ToolContext, order_id: str, amount: Decimal) -> str:
    """Refund an amount of an order."""
    get_order(order_id)
    key = ctx.idempotency_key
    ledger("INSERT INTO requests VALUES (?)", key)
    ledger("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", key, order_id, str(amount))
    time.sleep(1)  # A slow reply, in which the demo kills the worker.
    return f"Refunded {amount} for order {order_id}."


agent = Agent(
    "support",
    instructions="You are a shop's support agent. Use your tools, then answer in one sentence.",
    limits=Limits(max_steps=5),
    tools=[get_order, refund],
)
