"""Losing the first report of each write, which is all that the server sees of a crash."""

import functools
from collections.abc import Callable, Sized
from typing import Any

from temporalio import activity

from onceward.agent import Agent
from onceward.toolkit.definition import Function, Tool, ToolContext


class Crashes:
    def __init__(self, effects: Callable[[], Sized], timeout: float) -> None:
        self._effects, self._timeout = effects, timeout
        self._landed: set[str] = set()
        self.crashed: set[str] = set()
        self.repeated: list[str] = []

    def inject(self, agent: Agent) -> Agent:
        """Changes the agent's tools, so give it a copy."""
        for tool in agent.tools:
            if isinstance(tool, Tool) and tool.effect != "read":
                tool.timeout_seconds = min(tool.timeout_seconds, self._timeout)
                vars(tool)["invoke"] = functools.partial(self._invoke, tool)
        return agent

    async def _invoke(self, tool: Tool, function: Function, ctx: ToolContext, value: Any) -> Any:
        key, before = ctx.idempotency_key, len(self._effects())
        try:
            result = await Tool.invoke(tool, function, ctx, value)
        finally:
            if len(self._effects()) > before:
                if key in self._landed:
                    self.repeated.append(tool.name)
                self._landed.add(key)
        if function is tool.handler and key not in self.crashed:
            self.crashed.add(key)
            activity.raise_complete_async()
        return result
