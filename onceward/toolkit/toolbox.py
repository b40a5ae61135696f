"""An agent's tools, under the names that providers accept and the rules of who may use them."""

import logging
import re
from collections import Counter

from onceward.core.errors import UsageError
from onceward.core.text import digest
from onceward.runtime import redaction
from onceward.toolkit.definition import Tool, ToolContext, call

logger = logging.getLogger("onceward")

_FORBIDDEN = re.compile(r"[^a-zA-Z0-9_-]")
MAX_NAME = 64


def provider_safe(name: str) -> str:
    return _FORBIDDEN.sub("_", name[:MAX_NAME]) or "_"


class Toolbox:
    def __init__(self, tools: list[Tool]) -> None:
        self.by_name = {tool.name: tool for tool in tools}
        if len(self.by_name) < len(tools):
            [(name, _)] = Counter(tool.name for tool in tools).most_common(1)
            raise UsageError(f"Duplicate tool name: {name}.")
        claims = Counter(provider_safe(tool.name) for tool in tools)
        self.by_alias: dict[str, Tool] = {}
        for tool in tools:
            alias = provider_safe(tool.name)
            if alias != tool.name and claims[alias] > 1:
                alias = f"{alias[: MAX_NAME - 9]}_{digest(tool.name, length=8)}"
            self.by_alias[alias] = tool
        self._guarded = [tool for tool in tools if tool.allow]

    def find(self, name: str) -> Tool | None:
        return self.by_alias.get(name) or self.by_name.get(name)

    async def hidden_from(self, ctx: ToolContext) -> frozenset[str]:
        return frozenset([tool.name for tool in self._guarded if not await allows(tool, ctx)])


async def allows(tool: Tool, ctx: ToolContext) -> bool:
    try:
        return not tool.allow or bool(await call(tool.allow, ctx))
    except Exception as error:
        logger.warning(
            "%s is hidden: its access rule raised %s", tool.name, redaction.describe(error)
        )
        return False
