"""Reading the branches that resets have abandoned, and stopping what still works on them."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client

from onceward.client import lineage, rpc
from onceward.client.calls import CallRecord, seconds_of
from onceward.client.history import Reader
from onceward.client.lineage import Beginning
from onceward.core import effects, entries, names, sizes, starts, wire
from onceward.core.entries import Entry, Stage
from onceward.core.journal import fitted
from onceward.core.messages import ToolMessage, observation
from onceward.core.payloads import Sent, Survey
from onceward.core.plans import Write
from onceward.core.text import Json, digest, size_of

_STAGES: dict[str, Stage] = {"ok": "done", "error": "failed", "unknown": "unknown"}
_FOR_THE_AUDIT = ("type", "run", "time", "call", "effect", "latency_ms", "attempts", "decisions")


def _identity(event: HistoryEvent) -> tuple[int, int]:
    """A reset copies the events before its point, with their ids and times."""
    return event.event_id, event.event_time.ToNanoseconds()


class Branches:
    """All events under a workflow id that the current execution does not descend from."""

    def __init__(self, client: Client, workflow_id: str, scope: str, since: float) -> None:
        self._client, self._id, self._scope, self._since = client, workflow_id, scope, since
        self._read: set[tuple[int, int]] = set()
        self._linked: list[str] = []
        self._own_keys: set[str] = set()  # Format 1 made such writes again, under the same key.
        self._redelivered: Counter[str] = Counter()
        self._found: list[tuple[float, Entry, Json]] = []
        self._messages: list[tuple[float, Sent]] = []
        self._dropped: list[str] = []
        self._cancelled, self._until = False, since

    async def survey(self, current: str) -> Survey:
        listed, complete = await lineage.listing(self._client, self._id, current)
        line, _ = await lineage.ancestors(self._client, self._id, current)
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
        return self._summary(complete)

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
        done = [record.entry for record in reader.records if record.entry["outcome"] == "ok"]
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
        if reader.scope not in (None, self._scope):  # Another conversation under the same id.
            return
        for record in reader.records:
            ended_by = events[-1] if record.entry["outcome"] == "running" else record.last
            if ended_by and self._is_news(ended_by):
                self._take_write(record, start.execution, seconds_of(ended_by))
        news = [pair for pair in _marking_redeliveries(events) if self._is_news(pair[0])]
        self._read.update(map(_identity, events))
        self._until = max(self._until, seconds_of(events[-1]))
        for event, is_redelivered in news:
            if child := event.start_child_workflow_execution_initiated_event_attributes.workflow_id:
                await self._stop_and_read(child)
            elif workflow_id == self._id and not is_redelivered:
                await self._take_signal(event, start)
        if workflow_id == self._id:
            self._follow_links(events)

    async def _stop_and_read(self, child: str) -> None:
        """A sub-agent cannot write without its top run, unless it is of format 1."""
        handle = self._client.get_workflow_handle(child)
        with contextlib.suppress(rpc.NoRun), rpc.about(child):
            await handle.terminate(reason="A reset abandoned the call that started it.")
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
            self._cancelled = True
        elif self._cancelled and names.NOTE_MEMO in notes:
            note = await rpc.decode(self._client, [notes[names.NOTE_MEMO]])
            if note and note["kind"] == "dropped":
                self._dropped += [receipt for receipt, _ in note["messages"]]

    def _take_write(self, record: CallRecord, execution: str, time: float) -> None:
        plan, shown = record.plan, record.entry
        result = _result_of(record, execution)
        if not (isinstance(plan, Write) and result) or shown["key"] in self._own_keys:
            return
        entry = Entry(
            id="w" + digest(execution, record.request, shown["call"], length=11),
            agent=record.dispatched.caller["agent"] if record.dispatched else "",
            stage=_STAGES.get(result["outcome"], "not_run"),
            key=shown["key"] or "",
            result=result,
            request=record.request,
            tainted=record.tainted,
            settles_at=time + effects.attempt_timeout(plan) + effects.SETTLING_DELAY,
            workers=tuple(record.workers),
            **entries.describing(plan),
        )
        self._found.append((time, entry, {name: dict(shown)[name] for name in _FOR_THE_AUDIT}))

    def _summary(self, complete: bool) -> Survey:
        self._found.sort(key=lambda found: found[0])
        kept = fitted([entry for _, entry, _ in self._found])
        shown = {entry.id: rest for _, entry, rest in self._found}
        messages, space, left_out = [], sizes.INBOX, 0
        for _, sent in sorted(self._messages, key=lambda found: found[0]):
            if sent.id is None and self._redelivered[sent.text]:
                self._redelivered[sent.text] -= 1
            elif (space := space - size_of(sent.text) - 250) >= 0:
                messages.append(sent)
            else:
                left_out += 1
        return Survey(
            self._until,
            tuple(kept),
            tuple(shown[entry.id] for entry in kept),
            tuple(messages),
            tuple(self._dropped),
            left_out,
            self._cancelled,
            complete and len(kept) == len(self._found),
        )


def _result_of(record: CallRecord, execution: str) -> ToolMessage | None:
    """How a write ended on its branch. None if it came to nothing that matters."""
    outcome, request = record.entry["outcome"], record.dispatched
    if outcome in ("rejected", "expired", "cancelled"):
        return observation(outcome, "Not run.")  # type: ignore[arg-type]
    if outcome == "ok" and record.result:  # Not one that got a recorded result itself.
        return record.result
    if request is None:
        return None
    if outcome == "error":
        return observation("error", "Error.")
    # An attempt runs only where it was cleared, and a `once` attempt only after a claim.
    may_have_begun = request.execution == execution and (
        record.workers or record.entry["effect"] == "idempotent"
    )
    if outcome == "unknown" or (outcome == "running" and may_have_begun):
        return effects.unknown("it was under way when the run was reset, or did not report")
    return None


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
