"""`onceward tools`: what an app offers, and whether it works."""

import asyncio
from argparse import Namespace
from contextlib import AsyncExitStack

from onceward.activities.catalog import open_tools, with_subagents
from onceward.cli import FAILED, app
from onceward.cli.output import out, out_json
from onceward.core.text import Json, clip, one_line, show
from onceward.runtime import redaction
from onceward.runtime.settings import Settings
from onceward.toolkit.definition import Tool, call

HEALTH_TIMEOUT = 10


async def _health(tool: Tool) -> str:
    if tool.health is None:
        return "not checked"
    try:
        async with asyncio.timeout(HEALTH_TIMEOUT):
            verdict = await call(tool.health)
    except Exception as error:
        return f"unhealthy: {redaction.describe(error)}"
    return "unhealthy" if verdict is False else "healthy"


async def _describe(agent: str, tool: Tool) -> Json:
    return {
        "agent": agent,
        "name": tool.name,
        "description": tool.description,
        "version": str(tool.version),
        "effect": tool.effect,
        "approval": "by rule" if callable(tool.approval) else "always" if tool.approval else "no",
        "untrusted": tool.untrusted,
        "restricted": tool.allow is not None,
        "repeatable": tool.repeatable,
        "health": await _health(tool),
        "parameters": tool.parameters,
    }


def _block(row: Json) -> str:
    marks = "".join(f", {mark}" for mark in ("untrusted", "restricted", "repeatable") if row[mark])
    facts = f"version {row['version']}, {row['effect']}, approval: {row['approval']}{marks}"
    lines = [f"{row['agent']}: {row['name']} ({facts})", f"health: {row['health']}"]
    lines += [clip(row["description"], 200), show(row["parameters"])]
    return "\n    ".join(map(one_line, filter(None, lines)))


async def tools_command(args: Namespace, settings: Settings) -> int:
    rows: list[Json] = []
    async with AsyncExitStack() as stack:
        for agent in with_subagents(app.load(args.app or settings.app)):
            tools = await open_tools(agent, stack)
            rows += await asyncio.gather(*(_describe(agent.name, tool) for tool in tools))
    out_json(rows) if args.json else out("\n".join(map(_block, rows)) or "No tools.")
    return FAILED if any(row["health"].startswith("unhealthy") for row in rows) else 0
