"""The agents that both sides of an upgrade serve. The old release loads this file too, so it
imports nothing from the tests, and only what that release exported."""

import asyncio
import json
import os
from pathlib import Path
from urllib.parse import urlsplit

from temporalio.common import RetryPolicy

import onceward
from onceward import Agent, Limits, ToolContext, tool

CODE = str(Path(onceward.__file__).resolve().parent.parent)
# A crashed write waits out its timeout, so those that meet the kill have a short one.
BRIEF = 6


async def post(path, **body):
    url, data = urlsplit(os.environ["LEDGER_URL"]), json.dumps(body)
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    try:
        writer.write(f"POST {path} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode())
        return json.loads((await reader.read()).partition(b"\r\n\r\n")[2])
    finally:
        writer.close()


def delivering(name, **options):
    async def deliver(ctx: ToolContext, item: str) -> str:
        if not await post("/deliver", tool=name, item=item, key=ctx.idempotency_key, code=CODE):
            raise OSError("the reply was lost")
        return f"delivered {item}"

    return tool(name=name, **{"approval": False, **options})(deliver)


async def find(item: str) -> str | None:
    return f"delivered {item}" if await post("/find", item=item) else None


@tool(effect="read")
async def echo(text: str, times: int = 1) -> str:
    return text * times + "."


TOOLS = [
    echo,
    delivering("mail"),
    delivering("gated_mail", approval=True),
    delivering("ticket", reconcile=find),
    delivering("pay", effect="idempotent"),
    delivering("unretried_pay", effect="idempotent", retry=RetryPolicy(maximum_attempts=1)),
    delivering("patient_mail", timeout=200),
    delivering("brief_mail", timeout=BRIEF),
    delivering("brief_ticket", timeout=BRIEF, reconcile=find),
    delivering("brief_pay", timeout=BRIEF, effect="idempotent"),
]
helper = Agent("helper", tools=TOOLS)
agents = [
    Agent("main", tools=[*TOOLS, helper.as_tool()], limits=Limits(max_steps=99)),
    Agent("limited", tools=TOOLS, limits=Limits(user_calls_per_minute=1)),
]
