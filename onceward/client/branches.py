"""Reading the branches that resets have abandoned."""

import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client

from onceward.client import lineage, rpc
from onceward.client.calls import CallRecord, seconds_of
from onceward.client.history import Reader
from onceward.client.lineage import Beginning
from onceward.core import names, starts, wire
from onceward.core.payloads import Sent
from onceward.core.plans import Write

_ENDED = ("error", "unknown")
_REFUSED = ("rejected", "expired", "cancelled")


def _identity(event: HistoryEvent) -> tuple[int, int]:
    """A reset copies the events before its point, with their ids and times."""
    return event.event_id, event.event_time.ToNanoseconds()


class Branches:
    """All events under a workflow id that the current execution does not descend from."""

    def __init__(
        self,
        client: Client,
        workflow_id: str,
        scope: str | None = None,  # With one, other conversations under the id are left out.
        since: float = 0,
        stop: Callable[[str], Awaitable[None]] | None = None,  # Given each sub-agent, first.
        patience: float = lineage.LISTING_PATIENCE,
    ) -> None:
        self._client, self._id, self._scope, self._since = client, workflow_id, scope, since
        self._stop, self._patience = stop, patience
        self._read: set[tuple[int, int]] = set()
        self._linked: list[str] = []
        self._own_keys: set[str] = set()  # Format 1 made such writes again, under the same key.
        self._redelivered: Counter[str] = Counter()
        self._writes: dict[tuple[int, int], CallRecord] = {}
        self._messages: list[tuple[float, Sent]] = []
        self.recorded: list[CallRecord] = []  # A sub-agent that got one may outlive its branch.
        self.dropped: list[str] = []  # The receipts of messages that a cancel dropped.
        self.cancelled, self.complete = False, False
        self.until = since  # The time of the last event that was read.

    def writes(self) -> list[CallRecord]:
        """Those that ran, or may have, and those that were refused."""
        records = sorted(self._writes.values(), key=lambda r: seconds_of(r.last) if r.last else 0)
        found = [r for r in records if r.entry["outcome"] == "ok" and not r.dispatched]
        looked_up = {record.entry["key"] for record in found}
        return [
            r for r in records if r.entry["outcome"] != "unknown" or r.entry["key"] not in looked_up
        ]

    def messages(self) -> list[Sent]:
        """In order. One without an id is left out if a reset has delivered it again."""
        redelivered, missing = self._redelivered.copy(), []
        for _, sent in sorted(self._messages, key=lambda found: found[0]):
            if sent.id is None and redelivered[sent.text]:
                redelivered[sent.text] -= 1
            else:
                missing.append(sent)
        return missing

    async def read(self, current: str, line: list[Beginning] | None = None) -> None:
        listed, complete = await lineage.listing(
            self._client, self._id, current, None, self._patience
        )
        line = line or (await lineage.ancestors(self._client, self._id, current))[0]
        unread = {_identity(start.event): start for start in line}
        await self._read_own(unread.pop(_identity(line[-1].event)))
        done = {start.execution for start in line}
        horizon = max(self._since, seconds_of(line[0].event))
        closed = {run: found.close_time for run, found in listed.items() if found.close_time}
        done |= {run for run, time in closed.items() if time.timestamp() <= horizon}
        self._linked += listed
        for execution in self._linked:  # It grows as links are found.
            if execution in done:
                continue
            done.add(execution)
            complete &= execution in listed
            try:
                start = await lineage.beginning(self._client, self._id, execution)
                if sibling := unread.pop(_identity(start.event), None):
                    await self._read_own(sibling)
                if start.started.workflow_type.name == names.WORKFLOW:
                    await self._read_abandoned(self._id, start)
            except rpc.NoRun:
                complete = False
        self.complete = complete

    async def _history(self, workflow_id: str, execution: str) -> tuple[list[HistoryEvent], Reader]:
        handle = self._client.get_workflow_handle(workflow_id, run_id=execution)
        reader = Reader(self._client, workflow_id)
        with rpc.about(workflow_id):
            events = [event async for event in handle.fetch_history_events()]
        for event in events:
            await reader.feed(event)
        return events, reader

    async def _read_own(self, start: Beginning) -> None:
        events, reader = await self._history(self._id, start.execution)
        self._read.update(map(_identity, events))
        done = [
            record.entry
            for record in reader.records
            if record.entry["outcome"] == "ok" and record.result
        ]
        self._own_keys |= {entry["key"] for entry in done if entry["key"]}
        self._follow_links(events)
        for event, is_redelivered in _marking_redeliveries(events):
            if (
                is_redelivered
                and self._is_recent(event)
                and (sent := await sent_in(self._client, event))
            ):
                self._redelivered[sent.text] += sent.id is None

    def _is_recent(self, event: HistoryEvent) -> bool:
        return seconds_of(event) > self._since

    def _is_news(self, event: HistoryEvent) -> bool:
        return self._is_recent(event) and _identity(event) not in self._read

    def _follow_links(self, events: list[HistoryEvent]) -> None:
        """Links alone miss branches, but they show when a listing lacks one."""
        for event in filter(self._is_recent, events):
            links = [
                event.workflow_task_failed_event_attributes.base_run_id,
                event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id,
            ]
            self._linked += filter(None, links)

    async def _read_abandoned(self, workflow_id: str, start: Beginning) -> None:
        events, reader = await self._history(workflow_id, start.execution)
        if self._scope and reader.scope not in (None, self._scope):
            return
        for record in reader.records:
            self._take_write(record)
        news = [pair for pair in _marking_redeliveries(events) if self._is_news(pair[0])]
        self._read.update(map(_identity, events))
        self.until = max(self.until, seconds_of(events[-1]))
        for event, is_redelivered in news:
            if child := event.start_child_workflow_execution_initiated_event_attributes.workflow_id:
                await self._read_subagent(child)
            elif workflow_id == self._id and not is_redelivered:
                await self._take_signal(event, start)
        if workflow_id == self._id:
            self._follow_links(events)

    async def _read_subagent(self, child: str) -> None:
        handle = self._client.get_workflow_handle(child)
        if self._stop:
            await self._stop(child)
        with contextlib.suppress(rpc.NoRun), rpc.about(child):
            latest = (await handle.describe()).run_id
            for start in (await lineage.ancestors(self._client, child, latest))[0]:
                await self._read_abandoned(child, start)

    async def _take_signal(self, event: HistoryEvent, start: Beginning) -> None:
        notes = event.workflow_properties_modified_event_attributes.upserted_memo.fields
        if (
            sent := _reopened_with(start)
            if event.event_id == 1
            else await sent_in(self._client, event)
        ):
            self._messages.append((seconds_of(event), sent))
        elif event.HasField("workflow_execution_cancel_requested_event_attributes"):
            self.cancelled = True
        elif self.cancelled and names.NOTE_MEMO in notes:
            note = await rpc.decode(self._client, [notes[names.NOTE_MEMO]])
            if note and note["kind"] == "dropped":
                self.dropped += [receipt for receipt, _ in note["messages"]]

    def _take_write(self, record: CallRecord) -> None:
        outcome, last = record.entry["outcome"], record.last
        if not (isinstance(record.plan, Write) and last and self._is_news(last)):
            return
        if "recorded" in record.entry:
            self.recorded.append(record)
            return
        has_run = record.result if outcome == "ok" else record.dispatched and outcome in _ENDED
        is_same_effect = record.plan.idempotent and record.entry["key"] in self._own_keys
        if (has_run or outcome in _REFUSED) and not is_same_effect:
            # Branches that part in mid-write each have an ending for it. A result says most.
            write = _identity(record.began or last)
            if write not in self._writes or outcome == "ok":
                self._writes[write] = record


def _marking_redeliveries(events: list[HistoryEvent]) -> Iterator[tuple[HistoryEvent, bool]]:
    """A reset puts the old signals between its own event and the next workflow task."""
    is_redelivered = False
    for event in events:
        if event.workflow_task_failed_event_attributes.new_run_id:
            is_redelivered = True
        elif event.HasField("workflow_task_scheduled_event_attributes"):
            is_redelivered = False
        yield event, is_redelivered


def _reopened_with(start: Beginning) -> Sent | None:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if reopening := starts.reopening_in(start.given):
            return None if start.started.attempt > 1 else Sent(reopening.text, reopening.id)
        if not start.started.continued_execution_run_id:
            return Sent(**starts.saved_in(start.given)["inbox"][-1])  # Format 1.
    return None


async def sent_in(client: Client, event: HistoryEvent) -> Sent | None:
    signal = event.workflow_execution_signaled_event_attributes
    if signal.signal_name != "message" or len(signal.input.payloads) != 1:
        return None
    try:
        message = wire.parse(wire.Send, await rpc.decode(client, signal.input.payloads))
    except (ValueError, RuntimeError):  # The run ignored it too.
        return None
    return Sent(message.text, message.id)
