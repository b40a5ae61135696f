"""The agents that a worker serves, with their models connected and their tools listed."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

import orjson
from temporalio import activity
from temporalio.exceptions import ApplicationError

from onceward.activities.planning import plan_call
from onceward.activities.results import reader_for
from onceward.agent import Agent, Subagent
from onceward.core import names, sizes
from onceward.core.durations import seconds
from onceward.core.errors import UsageError
from onceward.core.payloads import Caller, Policy
from onceward.core.plans import Plan, Write
from onceward.core.text import Json, show
from onceward.models.endpoint import BYTES_PER_TOKEN, Endpoint, connection_pool
from onceward.models.model import Model
from onceward.runtime.store import Store
from onceward.toolkit.definition import Tool, ToolContext
from onceward.toolkit.toolbox import Toolbox

SMALLEST_LIMIT = 3000


def with_subagents(agents: Sequence[Agent]) -> list[Agent]:
    found: dict[str, Agent] = {}
    waiting = list(agents)
    for agent in waiting:
        if agent.name not in found:
            found[agent.name] = agent
            waiting += [item.agent for item in agent.tools if isinstance(item, Subagent)]
        elif found[agent.name] is not agent:
            raise UsageError(f"Duplicate agent name: {agent.name}.")
    return list(found.values())


async def open_tools(agent: Agent, stack: AsyncExitStack) -> list[Tool]:
    tools: list[Tool] = []
    for item in agent.tools:
        tools += [item] if isinstance(item, Tool) else await stack.enter_async_context(item.open())
    return tools


def context_for(
    caller: Caller, key: str = "", attempt: int = 1, inline: int = sizes.RESULT
) -> ToolContext:
    user, context = caller.get("user"), caller.get("context", {})
    return ToolContext(key, attempt, user, context, caller["scope"], inline)


class HostedAgent:
    def __init__(self, agent: Agent, tools: list[Tool], endpoints: list[Endpoint]) -> None:
        self.agent, self.toolbox, self.endpoints = agent, Toolbox(tools), endpoints
        self.instructions = agent.instructions
        self.namesakes: set[str] = set()  # Names that mean another tool to another agent.
        if agent.output:
            self.instructions += (
                "\n\nGive your final answer as one JSON object and nothing else. It must match "
                f"this JSON Schema: {json.dumps(agent.output.model_json_schema())}"
            )
        unpriced = [endpoint.model.name for endpoint in endpoints if not endpoint.facts.known]
        self.unpriced = unpriced[0] if unpriced else None
        self._described = {
            endpoint.api: {
                tool.name: orjson.Fragment(
                    json.dumps(
                        endpoint.format.describe_tool(alias, tool.description, tool.parameters)
                    )
                )
                for alias, tool in self.toolbox.by_alias.items()
            }
            for endpoint in endpoints
        }
        overhead = len(self.instructions) + len(orjson.dumps(self.offer(endpoints[0], frozenset())))
        # A fifth of the window is left for the reply.
        windows = filter(None, (endpoint.facts.context_window for endpoint in endpoints))
        limits = [window * BYTES_PER_TOKEN * 4 // 5 - overhead for window in windows]
        self._transcript_limit = max(SMALLEST_LIMIT, min([sizes.TRANSCRIPT, *limits]))

    async def plan(self, tool: Tool, raw: Json) -> Plan:
        plan = await plan_call(tool, raw)
        if isinstance(plan, Write) and tool.name in self.namesakes:
            return replace(plan, has_namesake=True)
        return plan

    def offer(self, endpoint: Endpoint, hidden: frozenset[str]) -> list[orjson.Fragment]:
        described = self._described[endpoint.api]
        return [fragment for name, fragment in described.items() if name not in hidden]

    def policy(self, indexed: bool, metered: bool) -> Policy:
        limits = self.agent.limits
        return Policy(
            agent=self.agent.name,
            max_steps=limits.max_steps,
            max_tokens=limits.max_tokens,
            max_cost_usd=None if limits.max_cost_usd is None else float(limits.max_cost_usd),
            approval_timeout=seconds(limits.approval_timeout),
            user_calls_per_minute=limits.user_calls_per_minute,
            idle_timeout=seconds(limits.idle_timeout),
            model_timeout=max(seconds(endpoint.model.timeout) for endpoint in self.endpoints),
            transcript_limit=self._transcript_limit,
            guard_untrusted=bool(self.agent.guard_untrusted),
            notify=self.agent.notify is not None,
            indexed=indexed,
            metered=metered,
        )


class Catalog:
    def __init__(self) -> None:
        self.hosted: dict[str, HostedAgent] = {}
        self.indexed = False
        self.metered = False

    async def open(
        self, agents: Sequence[Agent], default_model: str, store: Store, stack: AsyncExitStack
    ) -> None:
        self.store = store
        read_result, pool = reader_for(store), connection_pool()
        stack.push_async_callback(pool.aclose)
        for agent in with_subagents(agents):
            model = agent.model or default_model
            chain = (Model(model) if isinstance(model, str) else model).chain()
            endpoints = [Endpoint(link, pool) for link in chain]
            tools = await open_tools(agent, stack)
            if any(tool.name == names.READ_RESULT for tool in tools):
                raise UsageError(
                    f"Agent {agent.name}: the tool name {names.READ_RESULT} is reserved."
                )
            self.hosted[agent.name] = HostedAgent(agent, [*tools, read_result], endpoints)
        tools = [
            tool for hosted in self.hosted.values() for tool in hosted.toolbox.by_name.values()
        ]
        meanings = Counter(name for name, _ in {(tool.name, id(tool.handler)) for tool in tools})
        for hosted in self.hosted.values():
            hosted.namesakes = {name for name, count in meanings.items() if count > 1}
        for agent in with_subagents(agents):
            # A sub-agent spends its parent's money.
            for spender in with_subagents([agent]) if agent.limits.max_cost_usd else []:
                if name := self.hosted[spender.name].unpriced:
                    raise UsageError(
                        f"Agent {agent.name} has a cost limit, but no price is known for {name}. "
                        "Give its Model a price=(input, output) in dollars per million tokens."
                    )

    def find(self, name: str | None, new_run: bool = False) -> HostedAgent:
        name = name or next(iter(self.hosted))
        if name not in self.hosted:
            # A run that is under way can wait for a worker that knows its agent.
            raise ApplicationError(
                f"Unknown agent {show(name)}. The worker on the task queue "
                f"{activity.info().task_queue} serves: {', '.join(self.hosted)}.",
                type="UnknownAgent" if new_run else names.CLEAN_FAILURE,
                non_retryable=new_run,
            )
        return self.hosted[name]
