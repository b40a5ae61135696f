"""The agent that real worker processes serve. Its writes go to the tests' ledger service."""

import asyncio
import json
import os
from urllib.parse import urlsplit

from onceward import Agent, Limits, ToolContext, tool

TIMEOUT = float(os.environ.get("TOOL_TIMEOUT", "3"))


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
        await post("/deliver", tool=name, item=item, key=ctx.idempotency_key)
        return f"delivered {item}"

    return tool(name=name, **{"timeout": TIMEOUT, **options})(deliver)


async def find(item: str) -> str | None:
    return f"delivered {item}" if await post("/find", item=item) else None


@tool(effect="read")
async def echo(text: str, times: int = 1) -> str:
    return text * times


agent = Agent(
    "tester",
    limits=Limits(max_steps=10_000),
    tools=[
        echo,
        delivering("slow_read", effect="read", timeout=100),
        delivering("mail", approval=False),
        delivering("gated_mail"),
        delivering("ticket", approval=False, reconcile=find),
        delivering("slow_ticket", approval=False, reconcile=lambda item: None),
        delivering("pay", effect="idempotent", approval=False),
        delivering("gated_pay", effect="idempotent"),
    ],
)
