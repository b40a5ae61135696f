"""Reading a run's history: as events for whoever watches, and as entries for the audit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client

from onceward.client.calls import CallRecord, planned, seconds_of, time_of
from onceward.client.entries import AuditEntry, DecisionEntry, Event, Kind, ModelEntry, ToolEntry
from onceward.client.rpc import decode
from onceward.core import names, parsing, starts
from onceward.core.entries import Misplaced, NotFound
from onceward.core.messages import ToolMessage
from onceward.core.payloads import (
    Calls,
    Final,
    ModelRequest,
    Request,
    Results,
    model_key,
)
from onceward.core.text import Json

_ACTIVITY_ENDS = {
    f"activity_task_{ending}_event_attributes"
    for ending in ("completed", "failed", "timed_out", "canceled")
}
_ABOUT_OTHER_EXECUTIONS = (names.PREDECESSOR, names.SURVEY)
_INTERESTING = {
    number
    for name, number in EventType.items()
    if not name.startswith(("EVENT_TYPE_WORKFLOW_TASK", "EVENT_TYPE_TIMER"))
} | {EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED}


@dataclass
class _Activity:
    name: str
    id: str
    scheduled: HistoryEvent
    attempt: int = 1


class Reader:
    """Feed it the events of one execution after another."""

    def __init__(self, client: Client, workflow_id: str) -> None:
        self._client, self._id = client, workflow_id
        self._activities: dict[int, _Activity] = {}
        self._calls: dict[str, CallRecord] = {}
        self._tainted = False
        self.entries: list[AuditEntry] = []
        self.records: list[CallRecord] = []  # With those that it made for its sub-agents.
        self.scope: str | None = None
        self.was_rewound = False
        self.asking: tuple[str, ModelRequest] | None = None  # With its activity's id.
        self.children: list[str] = []

    async def feed(self, event: HistoryEvent) -> list[Event]:
        name = event.WhichOneof("attributes") if event.event_type in _INTERESTING else None
        if name is None:
            return []
        attributes = getattr(event, name)
        if name in _ACTIVITY_ENDS:
            return await self._ended(event, attributes)
        match name.removesuffix("_event_attributes"):
            case "workflow_execution_started":
                await self._started(event, attributes)
            case "workflow_task_failed":
                self.was_rewound |= bool(attributes.new_run_id)
            case "workflow_execution_terminated" | "workflow_execution_timed_out":
                self._cut_off(event)
            case "activity_task_scheduled":
                return await self._scheduled(event, attributes)
            case "activity_task_started":
                self._activities[attributes.scheduled_event_id].attempt = attributes.attempt
            case "marker_recorded" if attributes.marker_name == "core_local_activity":
                return await self._local(event, attributes)
            case "workflow_execution_signaled" if attributes.signal_name.startswith(
                names.RESERVED_PREFIX
            ):
                await self._signalled(event, attributes)
            case "workflow_properties_modified":
                fields = attributes.upserted_memo.fields
                notes = [(key, await decode(self._client, [fields[key]])) for key in sorted(fields)]
                return [e for key, note in notes if note for e in self._noted(event, key, note)]
            case "child_workflow_execution_started":
                child = attributes.workflow_execution.workflow_id
                self.children.append(child)
                entry = self._calls[child.rpartition("/")[2].partition("-")[0]].entry
                entry.update({"subagent": child, "outcome": "running", "attempts": 1})
                return [_event("call", entry)]
        return []

    async def _started(self, event: HistoryEvent, attributes: Any) -> None:
        self._activities.clear()
        self._calls.clear()
        self.asking = None
        if attributes.continued_execution_run_id and attributes.attempt == 1:
            state = starts.saved_in([await decode(self._client, attributes.input.payloads)])
            if state and not state["turn"]["has_policy"]:  # It continued on taking a message.
                self._add_message(event, state["transcript"][-1])

    def _add_message(self, event: HistoryEvent, message: Any) -> None:
        if isinstance(message, dict) and message["role"] == "user" and "note" not in message:
            last: Mapping[str, Any] = self.entries[-1] if self.entries else {}
            if (last.get("type"), last.get("text")) != ("message", message["content"]):
                text, time = message["content"], time_of(event)
                self.entries.append(
                    {"type": "message", "run": self._id, "time": time, "text": text}
                )

    async def _scheduled(self, event: HistoryEvent, attributes: Any) -> list[Event]:
        activity = _Activity(attributes.activity_type.name, attributes.activity_id, event)
        self._activities[event.event_id] = activity
        self.was_rewound |= activity.name == names.SURVEY
        if activity.name in (names.ASK_MODEL, names.SHRINK):
            asked = parsing.model_request(await decode(self._client, attributes.input.payloads))
            self.asking, self.scope = (activity.id, asked), asked.caller["scope"]
            for message in asked.transcript["new"]:
                self._add_message(event, message)
        elif record := self._record_of(activity, event):
            request = parsing.tool_request(await decode(self._client, attributes.input.payloads))
            record.entry.update({"arguments": request.call.arguments, "key": request.key})
            record.plan = request.call
            if activity.name != names.RECONCILE:
                record.dispatched, record.began, record.result = request, event, None
                record.entry.update({"outcome": "running", "time": time_of(event)})
                return [_event("call", record.entry)]
        return []

    def _record_of(self, activity: _Activity, event: HistoryEvent) -> CallRecord | None:
        if activity.name != names.RECONCILE and activity.name.startswith(names.RESERVED_PREFIX):
            return None
        return self._touch(activity.id.rpartition(".")[0], event)

    def _touch(self, call: str, event: HistoryEvent) -> CallRecord:
        self._calls[call].last = event
        return self._calls[call]

    async def _ended(self, event: HistoryEvent, attributes: Any) -> list[Event]:
        activity = self._activities.pop(attributes.scheduled_event_id)
        latency = round((seconds_of(event) - seconds_of(activity.scheduled)) * 1000, 1)
        is_read = hasattr(attributes, "result") and activity.name not in _ABOUT_OTHER_EXECUTIONS
        reply = await decode(self._client, attributes.result.payloads) if is_read else None
        if activity.name in (names.ASK_MODEL, names.SHRINK):
            problem = "cancelled"
            if failure := getattr(attributes, "failure", None):
                problem = str(await self._client.data_converter.decode_failure(failure))
            return self._model_ended(activity, reply, problem, latency)
        if not (record := self._record_of(activity, event)):
            return []
        entry = record.entry
        if activity.name == names.RECONCILE:
            entry["lookups"] = entry.get("lookups", 0) + 1
        else:
            entry["attempts"] += activity.attempt
        entry["latency_ms"] = round((entry["latency_ms"] or 0) + latency, 1)
        return self._replied(record, reply)

    def _model_ended(
        self, activity: _Activity, data: Any, problem: str, latency: float
    ) -> list[Event]:
        assert self.asking
        request, self.asking = self.asking[1], None
        entry: ModelEntry = {
            "type": "model" if activity.name == names.ASK_MODEL else "shrink",
            "run": self._id,
            "time": time_of(activity.scheduled),
            "step": request.step,
            "outcome": "ok" if data else "failed",
            "result": "" if data else problem,
            "latency_ms": latency,
            "attempts": activity.attempt,
            "key": model_key(request, activity.id),
        }
        self.entries.append(entry)
        if activity.name == names.SHRINK:
            entry.update(cast(Any, (data and data["usage"]) or {}))
            return []
        calls: list[Event] = []
        if data:
            reply = parsing.model_reply(data)
            said = reply.said
            entry.update(cast(Any, {"outcome": said.kind, **reply.spend}))
            if message := getattr(said, "message", None):
                entry["result"] = message["content"]
            elif not isinstance(said, Calls | Final):
                entry["result"] = said.problem
            for position, plan in enumerate(said.plans if isinstance(said, Calls) else (), 1):
                call = planned(self._id, f"{request.step}.{position}", plan, activity.scheduled)
                self._add_record(call["call"], CallRecord(call, plan, self._tainted))
                self.entries.append(call)
                calls += [_event("result", call)] if call["outcome"] == "invalid" else []
        return [Event("model", self._id, {**entry, "streamed": request.stream}), *calls]

    def _add_record(self, call: str, record: CallRecord) -> None:
        self._calls[call] = record
        self.records.append(record)

    def _replied(self, record: CallRecord, data: Any) -> list[Event]:
        """What the workflow makes of a failure follows as a note."""
        outcome = parsing.tool_reply(data).outcome if data else None
        if isinstance(outcome, Misplaced):
            record.entry["outcome"], record.dispatched = "not run", None
        if outcome is None or isinstance(outcome, Misplaced | NotFound):
            return []
        self._conclude(record, outcome.result)
        return [_event("result", record.entry)]

    def _conclude(self, record: CallRecord, result: ToolMessage) -> None:
        record.entry.update({"outcome": result["outcome"], "result": result["content"]})
        record.result = result
        self._tainted |= "untrusted" in result

    async def _local(self, event: HistoryEvent, marker: Any) -> list[Event]:
        data = await decode(self._client, marker.details["data"].payloads)
        record = self._touch(data["activity_id"].rpartition(".")[0], event)
        started = _event("call", record.entry)
        reply = await decode(self._client, marker.details["result"].payloads)
        record.entry["attempts"] = data["attempt"]
        if reply:
            record.entry.update({"key": reply["key"], "latency_ms": reply["latency_ms"]})
        return [started, *self._replied(record, reply)]

    async def _signalled(self, event: HistoryEvent, attributes: Any) -> None:
        try:
            value = await decode(self._client, attributes.input.payloads)
            match attributes.signal_name:
                case names.CLAIM_SIGNAL:
                    claim = parsing.claim(value)
                    self._calls[claim.activity.rpartition(".")[0]].workers.append(claim.worker)
                case names.TO_PARENT_SIGNAL if isinstance(
                    sent := parsing.to_parent(value), Request
                ):
                    for call, plan in zip(sent.calls, sent.plans, strict=True):
                        entry = planned(sent.run, call, plan, event)
                        record = CallRecord(entry, plan, sent.tainted, sent.id)
                        self._add_record(f"{call}@{sent.id}", record)
                case names.TO_CHILD_SIGNAL if isinstance(got := parsing.to_child(value), Results):
                    for call in (
                        got.results.keys() - dict(got.approved) if got.run == self._id else ()
                    ):
                        self._conclude(self._calls[call], got.results[call])
        except (ValueError, LookupError):
            pass  # The run ignored it too, or a reset delivered it for a call that is gone.

    def _cut_off(self, event: HistoryEvent) -> None:
        """The execution was ended from outside, so what was under way in it never reports."""
        for record in self._calls.values():
            entry = record.entry
            if entry["outcome"] == "running":
                # The code of a `once` attempt runs only after a claim.
                is_unclaimed = (
                    entry["effect"] == "once" and record.dispatched and not record.workers
                )
                did_nothing = entry["effect"] == "read" or is_unclaimed
                entry["outcome"], record.last = "not run" if did_nothing else "unknown", event
            elif entry["outcome"] == "waiting":
                entry["outcome"] = "not run"

    def _noted(self, event: HistoryEvent, key: str, note: Json) -> list[Event]:
        kind = note.pop("kind", None)
        if key != names.NOTE_MEMO:
            entry = self._touch(note["call"], event).entry
            entry.update({"outcome": "waiting", "arguments": note["arguments"]})
            return [Event("approval", entry["run"], note)]
        if kind == "answer":
            return [Event("answer", self._id, note)]
        if kind == "dropped":
            for _, text in note["messages"]:
                time = time_of(event)
                self.entries.append(
                    {"type": "dropped", "run": self._id, "time": time, "text": text}
                )
            return []
        record = self._calls[note.pop("call")]
        entry = record.entry
        if not record.dispatched:  # Otherwise this only words what an activity's end has told.
            record.last = event
        if kind == "decision":
            entry["decisions"].append(cast(DecisionEntry, {**note, "time": time_of(event)}))
            is_open = note["verdict"] in ("approved", "withdrawn")
            entry["outcome"] = "not run" if is_open else note["verdict"]
            return [Event("decision", entry["run"], note)]
        entry.update({"outcome": note["outcome"], "result": note["result"]})
        if "recorded" in note:
            entry.update({"recorded": True, "key": note["recorded"]})
        return [_event("result", entry)]


def _event(kind: Kind, entry: ToolEntry) -> Event:
    return Event(kind, entry["run"], dict(entry))
