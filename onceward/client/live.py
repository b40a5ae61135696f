"""Following a run: its history as it grows, and streamed text from heartbeats in between."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowHandle

from onceward.client import lineage, rpc
from onceward.client.entries import Event
from onceward.client.history import Reader

STREAM_POLL = 0.04
RETRY_POLL = 1.0


class _Follower:
    def __init__(
        self, client: Client, workflow_id: str, queue: asyncio.Queue[Event | None]
    ) -> None:
        self.client, self.id, self.queue = client, workflow_id, queue
        self.reader = Reader(client, workflow_id)
        self.shown, self.attempt, self.reason = "", 0, ""
        self.children: list[asyncio.Task[None]] = []

    async def follow(self, run_id: str | None, after: int) -> None:
        """Events up to the id `after` of the first execution are read but not reported."""
        try:
            run_id = run_id or (await self.client.get_workflow_handle(self.id).describe()).run_id
            while True:
                handle = self.client.get_workflow_handle(self.id, run_id=run_id)
                last = await self.read(handle, after)
                run_id, after = await self.successor(handle, last)
                if not run_id:
                    break
            if result := last.workflow_execution_completed_event_attributes.result.payloads:
                answer = await rpc.decode(self.client, result)
                # A sub-agent's answer is its parent's tool result.
                if not {"subagent", "ledger"} & answer.keys():
                    self.emit(Event("answer", self.id, {**answer, "message_id": None}))
        finally:
            for child in self.children:
                child.cancel()

    async def successor(
        self, handle: WorkflowHandle[Any, Any], last: HistoryEvent
    ) -> tuple[str | None, int]:
        """The execution that goes on with the same work: not a reopening, nor the next firing."""
        if last.HasField("workflow_execution_terminated_event_attributes"):  # Perhaps by a reset.
            run_id = (await handle.describe()).raw_description.workflow_extended_info.reset_run_id
            run_id = run_id or (await self.client.get_workflow_handle(self.id).describe()).run_id
            is_other = run_id != handle.run_id
            was_reset = (
                is_other and (await lineage.beginning(self.client, self.id, run_id)).was_reset
            )
            return run_id if was_reset else None, -1
        ending = getattr(last, last.WhichOneof("attributes") or "")
        run_id = getattr(ending, "new_execution_run_id", "")
        if run_id and not last.HasField("workflow_execution_continued_as_new_event_attributes"):
            is_firing = (await lineage.beginning(self.client, self.id, run_id)).is_firing
            return None if is_firing else run_id, 0
        return run_id, 0

    async def read(self, handle: WorkflowHandle[Any, Any], after: int) -> HistoryEvent:
        """With `after` at -1, the execution is a reset: what precedes the reset is old news."""
        peeking = asyncio.create_task(self.peek(handle))
        try:
            async for raw in handle.fetch_history_events(wait_new_event=True):
                events = await self.reader.feed(raw)
                if (
                    after < 0
                    and raw.workflow_task_failed_event_attributes.new_run_id == handle.run_id
                ):
                    after = 0
                for event in events if 0 <= after < raw.event_id else ():
                    self.emit(event)
                while self.reader.children:
                    child = _Follower(self.client, self.reader.children.pop(), self.queue)
                    known = raw.event_id <= after
                    self.children.append(asyncio.create_task(child.follow_child(known)))
            return raw
        finally:
            peeking.cancel()

    async def follow_child(self, started_earlier: bool) -> None:
        with contextlib.suppress(rpc.NoRun), rpc.about(self.id):
            now = await self.client.get_workflow_handle(self.id).describe()
            await self.follow(now.run_id, now.history_length if started_earlier else 0)

    def emit(self, event: Event) -> None:
        if event.kind == "model":
            if event.data["streamed"]:
                kept = event.data["outcome"] not in ("failed", "overflow", "correct")
                self.show(event.data["result"] if kept else "")
            self.shown, self.attempt, self.reason = "", 0, ""
        self.queue.put_nowait(event)

    def show(self, text: str) -> None:
        if not text.startswith(self.shown):
            self.shown = ""
            self.queue.put_nowait(Event("discard", self.id, {}))
        if len(text) > len(self.shown):
            self.queue.put_nowait(Event("text", self.id, {"text": text[len(self.shown) :]}))
            self.shown = text

    async def peek(self, handle: WorkflowHandle[Any, Any]) -> None:
        waited = 0.0
        while True:
            await asyncio.sleep(STREAM_POLL)
            asking, waited = self.reader.asking, waited + STREAM_POLL
            if asking is None or (not asking[1].stream and waited < RETRY_POLL):
                continue
            waited = 0
            with contextlib.suppress(Exception):  # The history reports whatever matters.
                for pending in (await handle.describe()).raw_description.pending_activities:
                    beat = await rpc.decode(self.client, pending.heartbeat_details.payloads)
                    reason = await rpc.last_failure(self.client, pending)
                    if pending.activity_id == asking[0] and self.reader.asking is asking:
                        self.observe(pending.attempt, beat, reason)

    def observe(self, attempt: int, beat: Any, reason: str) -> None:
        if attempt != self.attempt:
            self.attempt = attempt
            self.show("")
        if reason and reason != self.reason:
            self.reason = reason
            self.queue.put_nowait(Event("retrying", self.id, {"reason": reason}))
        if beat and beat["attempt"] == attempt:
            self.show(beat["text"])


async def follow(
    client: Client, workflow_id: str, run_id: str | None, after: int
) -> AsyncGenerator[Event, None]:
    queue: asyncio.Queue[Event | None] = asyncio.Queue()
    task = asyncio.create_task(_Follower(client, workflow_id, queue).follow(run_id, after))
    task.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while event := await queue.get():
            yield event
        with rpc.about(workflow_id):
            task.result()
    finally:
        task.cancel()
