"""A handle on one run, or conversation."""

import contextlib
import uuid
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from pydantic import BaseModel
from temporalio import exceptions
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError

from onceward.client import audit, live, rpc, sending
from onceward.client.entries import AuditEntry, Event
from onceward.core import names, wire
from onceward.core.budget import Usage
from onceward.core.errors import OncewardError, RunCancelled, RunFailed
from onceward.core.text import Json


@dataclass(frozen=True)
class Result:
    status: wire.Ending
    answer: str
    usage: Usage
    unknown_effects: list[wire.UnknownEffect]
    output: Any = None  # The answer as the agent's `output` model.


@dataclass(frozen=True)
class Run:
    temporal: Client
    id: str
    output: type[BaseModel] | None = None
    message_id: str | None = None  # The message that `answer` waits for; None for the next.
    is_new: bool = False  # Whether the `start` that gave this handle began the run.
    _since: tuple[str | None, int] = (None, 0)

    def _typed(self, result: Json) -> Result:
        output = None
        if self.output and result["status"] == "answered":
            output = self.output.model_validate_json(result["answer"])
        usage = Usage(**result["usage"])
        return Result(result["status"], result["answer"], usage, result["unknown_effects"], output)

    async def result(self) -> Result:
        """Wait for the run to close. Raises RunFailed, or its subclass RunCancelled."""
        handle = self.temporal.get_workflow_handle(self.id)
        while True:
            try:
                with rpc.about(self.id):
                    return self._typed(await handle.result())
            except WorkflowFailureError as error:
                # A reset terminates one execution and starts another.
                if (
                    not isinstance(error.cause, exceptions.TerminatedError)
                    or (await handle.describe()).status == WorkflowExecutionStatus.TERMINATED
                ):
                    raise self._failure(error) from None

    def _failure(self, error: WorkflowFailureError) -> RunFailed:
        if isinstance(error.cause, exceptions.CancelledError):
            return RunCancelled(f"Run {self.id} was cancelled.")
        if isinstance(error.cause, exceptions.TerminatedError):
            return RunFailed(f"Run {self.id} was terminated.")
        return RunFailed(f"Run {self.id} failed: {getattr(error.cause, 'message', error.cause)}")

    def events(self) -> AsyncGenerator[Event, None]:
        """What happens from this handle's message on, until the run closes."""
        return live.follow(self.temporal, self.id, *self._since)

    async def from_now(self) -> "Run":
        """A handle whose events, and answer, are those still to come."""
        with rpc.about(self.id):
            now = await self.temporal.get_workflow_handle(self.id).describe()
        return replace(self, message_id=None, _since=(now.run_id, now.history_length))

    async def answer(self, on_event: Callable[[Event], None] | None = None) -> Result:
        """Wait for the answer to this handle's message. In a chat, the run stays open."""
        async with contextlib.aclosing(self.events()) as events:
            async for event in events:
                if event.kind == "answer" and self.message_id in (None, event.data["message_id"]):
                    return self._typed(event.data)
                if on_event:
                    on_event(event)
        result = await self.result()
        if self.message_id:  # That result is another message's.
            raise RunFailed(f"Run {self.id} took the message, and closed without answering it.")
        return result

    async def status(self) -> wire.Status:
        """The `status` query, with what only the server knows: retries, and how a run ended."""
        with rpc.about(self.id):
            now = await self.temporal.get_workflow_handle(self.id).describe()
        if now.workflow_type != names.WORKFLOW:
            raise OncewardError(f"{self.id} is not an agent's run.")
        handle = self.temporal.get_workflow_handle(self.id, run_id=now.run_id)
        error = None
        if now.status == WorkflowExecutionStatus.CONTINUED_AS_NEW:
            return await self.status()
        if now.close_time:
            try:  # Of this very execution: a reopening may have begun another by now.
                await handle.result(follow_runs=False)
            except WorkflowFailureError as failure:
                error = str(self._failure(failure))
        try:
            status = cast(wire.Status, await rpc.query(handle, "status"))
        except OncewardError as problem:
            raise type(problem)(f"{error} {problem}" if error else str(problem)) from None
        if error:
            status.update({"state": "done", "pending": [], "error": error})
            if "writing" in status:
                status["unknown_effects"].append(status.pop("writing"))
        for pending in [] if error else now.raw_description.pending_activities:
            if reason := await rpc.last_failure(self.temporal, pending):
                name = pending.activity_type.name.removeprefix(names.RESERVED_PREFIX)
                status["retrying"] = f"{name}, attempt {pending.attempt}: {reason}"
        return status

    async def send(self, text: str, *, id: str | None = None) -> "Run":
        """Queue a message, reopening the run if it has closed. Resending an `id` is safe."""
        message_id = id or uuid.uuid4().hex
        wire.check(wire.Send, text=text, id=message_id)
        since = await sending.send(self.temporal, self.id, text, message_id, id is not None)
        return replace(self, message_id=message_id, is_new=False, _since=since)

    async def end(self) -> None:
        """Close a chat, once it has answered what is queued."""
        with contextlib.suppress(rpc.NoRun), rpc.about(self.id):
            await self.temporal.get_workflow_handle(self.id).signal("end")

    async def cancel(self) -> wire.Status:
        """Stop the run and drop its queued messages. Waits until any write in flight has ended."""
        with rpc.about(self.id):
            handle = self.temporal.get_workflow_handle(self.id)
            if (await handle.describe()).close_time:
                return await self.status()
            await handle.cancel()
        try:
            await rpc.query(handle, "status")
        except rpc.NoWorker as error:
            raise rpc.NoWorker(f"The run will stop when a worker takes it. {error}") from None
        with contextlib.suppress(RunFailed):
            await self.result()
        return await self.status()

    async def audit(self) -> list[AuditEntry]:
        return await audit.audit(self.temporal, self.id)
