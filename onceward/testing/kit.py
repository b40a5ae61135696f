"""Running an agent against a script, from plain synchronous tests."""

import asyncio
import contextlib
import copy
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sized
from dataclasses import replace
from typing import Any, Self, TypeVar

from anyio.from_thread import BlockingPortal
from temporalio.client import Client as TemporalClient

from onceward.activities.catalog import with_subagents
from onceward.agent import Agent, Subagent
from onceward.client import Client, Result, Run
from onceward.client.entries import ToolEntry
from onceward.core import wire
from onceward.core.text import Json, show
from onceward.runtime.worker import serving
from onceward.testing.crashes import Crashes
from onceward.testing.resets import reset
from onceward.testing.scripted import Script, ScriptedModel
from onceward.toolkit.definition import Tool

T = TypeVar("T")

PATIENCE = 60.0
POLL = 0.02


class Kit:
    def __init__(self, portal: BlockingPortal, address: str) -> None:
        self._portal, self.address = portal, address
        self._stack = contextlib.ExitStack()
        self.temporal = self.wait(TemporalClient.connect(address))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def wait(self, work: Awaitable[T], seconds: float = PATIENCE) -> T:
        """Await anything, such as a method of `Client`."""
        return self._portal.call(asyncio.wait_for, work, seconds)

    def enter(self, resource: contextlib.AbstractAsyncContextManager[T]) -> T:
        """Keep an async resource open until the test ends."""
        return self._stack.enter_context(self._portal.wrap_async_context_manager(resource))

    def serve(self, *agents: Agent, **options: Any) -> Client:
        """Start a worker for the agents as they are, on a task queue of its own."""
        client = Client(self.temporal, f"test-{uuid.uuid4().hex[:8]}")
        self.enter(serving(self.temporal, agents, client.task_queue, **options))
        return client

    def start(
        self,
        agent: Agent,
        prompt: str,
        script: Script | Mapping[str, Script],
        *,
        approval_timeout: float | None = None,
        **options: Any,
    ) -> "Scenario":
        """Run the agent with its model replaced by the script, or by one per agent's name."""
        scripts = script if isinstance(script, Mapping) else {agent.name: script}
        models = {name: self.enter(ScriptedModel(script)) for name, script in scripts.items()}

        def rehearsal(original: Agent) -> Agent:
            if original.name not in models:  # A test must never reach a real model.
                models[original.name] = self.enter(ScriptedModel([]))
            limits = original.limits
            if approval_timeout:
                limits = replace(limits, approval_timeout=approval_timeout)
            model = models[original.name].model(price=(1, 1) if priced else None)
            return replace(original, model=model, limits=limits)

        priced = any(member.limits.max_cost_usd for member in with_subagents([agent]))
        client = self.serve(rebuilt(agent, rehearsal))
        run = self.wait(client.start(prompt, output=agent.output, **options))
        return Scenario(self, client, run, models[agent.name])

    def assert_crash_safe(
        self,
        agent: Agent,
        prompt: str,
        script: Script | Mapping[str, Script],
        *,
        effects: Callable[[], Sized],
        timeout: float = 2,  # For writes. The server learns of a crash only when it has passed.
        **options: Any,
    ) -> Result:
        """Crash after each write, and fail if `effects()`, all that has landed, shows a repeat."""
        crashes = Crashes(effects, timeout)
        scenario = self.start(rebuilt(agent, crashes.inject), prompt, script, **options)
        while (status := scenario.until(lambda s: s["pending"] or s["state"] == "done"))["pending"]:
            # As a careful person would.
            careful = "may duplicate" in status["pending"][0]["reason"]
            scenario.reject() if careful else scenario.approve()
        result = scenario.result()
        assert not crashes.repeated, f"repeated after a crash: {', '.join(crashes.repeated)}"
        assert crashes.crashed, (
            f"no write finished within timeout={timeout}, so nothing was checked"
        )
        return result


def rebuilt(agent: Agent, change: Callable[[Agent], Agent]) -> Agent:
    """A copy in which `change` is applied to the agent and to each of its sub-agents."""
    done: dict[str, Agent] = {}

    def visit(original: Agent) -> Agent:
        if original.name not in done:
            tools = [copy.copy(item) if isinstance(item, Tool) else item for item in original.tools]
            for item in tools:
                if isinstance(item, Subagent):
                    item.agent = visit(item.agent)
            done[original.name] = change(replace(original, tools=tools))
        return done[original.name]

    return visit(agent)


class Scenario:
    """One run. Each method waits for what it needs."""

    def __init__(
        self, kit: Kit, client: Client, run: Run, model: ScriptedModel | None = None
    ) -> None:
        self.kit, self.client, self.run, self._model = kit, client, run, model
        self._decided: set[str] = set()

    @property
    def requests(self) -> list[Json]:
        """What the model was sent."""
        return self._model.requests if self._model else []

    @property
    def calls(self) -> list[ToolEntry]:
        """The tool calls so far, as audit entries."""
        return [entry for entry in self.kit.wait(self.run.audit()) if entry["type"] == "tool"]

    def status(self) -> wire.Status:
        status = self.kit.wait(self.run.status())
        # A parent shows a sub-agent's decision a moment late.
        status["pending"] = [call for call in status["pending"] if call["id"] not in self._decided]
        return status

    def until(self, check: Callable[[wire.Status], Any]) -> wire.Status:
        deadline = time.monotonic() + PATIENCE
        while not check(status := self.status()):
            hopeful = status["state"] != "done" and time.monotonic() < deadline
            assert hopeful, f"the run did not get there: {show(status)}"
            time.sleep(POLL)
        return status

    def pending(self, tool: str | None = None) -> wire.Pending:
        def matches(status: wire.Status) -> list[wire.Pending]:
            return [call for call in status["pending"] if tool in (None, call["tool"])]

        return matches(self.until(matches))[0]

    def approve(self, tool: str | None = None, **options: Any) -> wire.Pending:
        return self._decide(self.client.approve, tool, options)

    def reject(self, tool: str | None = None, **options: Any) -> wire.Pending:
        return self._decide(self.client.reject, tool, options)

    def _decide(
        self, how: Callable[..., Awaitable[None]], tool: str | None, options: Json
    ) -> wire.Pending:
        call = self.pending(tool)
        self.kit.wait(how(call["id"], **options))
        self._decided.add(call["id"])
        return call

    def send(self, text: str) -> None:
        self.run = self.kit.wait(self.run.send(text))

    def cancel(self) -> wire.Status:
        return self.kit.wait(self.run.cancel())

    def reset(self, task: int = 0) -> None:
        """Rewind the run, as `temporal workflow reset` does, to its nth workflow task."""
        self.kit.wait(reset(self.kit.temporal, self.run.id, lambda tasks: tasks[task]))
        self.run = self.client.get(self.run.id, output=self.run.output)

    def result(self) -> Result:
        """The answer to the latest message."""
        try:
            return self.kit.wait(self.run.answer())
        except TimeoutError:
            raise AssertionError(f"the run gave no answer: {show(self.status())}") from None
