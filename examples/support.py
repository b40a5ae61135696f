"""A support agent with one tool of each effect class, on a SQLite store.

onceward run --app examples.support:agent "Order A-1001 arrived broken. Refund it and mail me."
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import Decimal
from typing import Annotated

from pydantic import Field

from onceward import Agent, ToolContext, ToolError, tool

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, email TEXT, item TEXT, cents INTEGER);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id TEXT, cents INTEGER);
CREATE TABLE IF NOT EXISTS tickets (id INTEGER PRIMARY KEY, reference TEXT, subject TEXT);
CREATE TABLE IF NOT EXISTS outbox (recipient TEXT, subject TEXT, body TEXT);
INSERT OR IGNORE INTO orders VALUES
    ('A-1001', 'customer@example.com', 'kettle', 4990),
    ('A-1002', 'customer@example.com', 'espresso machine', 64900);
"""


@contextmanager
def store() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(os.environ.get("SUPPORT_DB", "support.sqlite"))) as db:
        db.executescript(SCHEMA)
        with db:
            db.execute("BEGIN IMMEDIATE")
            yield db


@tool(effect="read")
def get_order(order_id: str) -> dict[str, object]:
    """Look up an order."""
    with store() as db:
        row = db.execute(
            "SELECT email, item, cents FROM orders WHERE id = ?", [order_id]
        ).fetchone()
    if row is None:
        raise ToolError(f"There is no order {order_id}.")
    return {"email": row[0], "item": row[1], "total": Decimal(row[2]).scaleb(-2)}


# The store dedupes on the key, so a retry is harmless. Small refunds need no approval.
@tool(effect="idempotent", approval=lambda args: args.amount > 100)
def refund(
    ctx: ToolContext, order_id: str, amount: Annotated[Decimal, Field(gt=0, decimal_places=2)]
) -> str:
    """Refund part or all of an order."""
    key, cents = ctx.idempotency_key, int(amount * 100)
    with store() as db:
        left = db.execute(
            "SELECT cents - (SELECT total(cents) FROM refunds WHERE order_id = ? AND key != ?) "
            "FROM orders WHERE id = ?",
            [order_id, key, order_id],
        ).fetchone()
        if left is None or cents > left[0]:
            raise ToolError(f"Order {order_id} does not have {amount} left to refund.")
        db.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", [key, order_id, cents])
    return f"Refunded {amount}."


def find_ticket(ctx: ToolContext, subject: str) -> str | None:
    with store() as db:
        query = "SELECT id FROM tickets WHERE reference = ?"
        row = db.execute(query, [ctx.idempotency_key]).fetchone()
    return f"Opened ticket {row[0]}." if row else None


# The ticket system does not dedupe, but after a crash it can be asked what happened.
@tool(effect="once", approval=False, reconcile=find_ticket)
def create_ticket(ctx: ToolContext, subject: str) -> str:
    """Open a ticket for a person to follow up."""
    with store() as db:
        query = "INSERT INTO tickets (reference, subject) VALUES (?, ?)"
        return f"Opened ticket {db.execute(query, [ctx.idempotency_key, subject]).lastrowid}."


# Mail can be neither deduped nor looked up, so after a crash its outcome is reported as unknown.
@tool
def send_email(to: str, subject: str, body: str) -> str:
    """Put a mail in the outbox."""
    with store() as db:
        db.execute("INSERT INTO outbox VALUES (?, ?, ?)", [to, subject, body])
    return "Queued."


agent = Agent(
    "support",
    instructions="You are a shop's support agent. Look an order up before you act on it.",
    tools=[get_order, refund, create_ticket, send_email],
)
