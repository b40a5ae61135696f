"""Reading a run's history: as events for whoever watches, and as entries for the audit."""

from dataclasses import dataclass
from datetime import UTC
from typing import Any, Literal

from temporalio.api.enums.v1 import EventType
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client

from onceward.client.rpc import decode
from onceward.core import names
from onceward.core.payloads import model_key
from onceward.core.text import Json

Kind = Literal[
    "text",  # {"text"}: more of the reply that is being streamed.
    "discard",  # Drop the text streamed since the last "model" event: the call is being retried.
    "retrying",  # {"reason"}
    "model",  # An audit entry: the model has replied.
    "call",  # An audit entry: a tool call has started.
    "result",  # The same entry, with its outcome.
    "approval",  # A waiting call.
    "decision",
    "answer",  # A result, with the `message_id` that it answers.
]

_ACTIVITY_ENDS = {
    f"activity_task_{ending}_event_attributes"
    for ending in ("completed", "failed", "timed_out", "canceled")
}
_INTERESTING = {
    number
    for name, number in EventType.items()
    if not name.startswith(("EVENT_TYPE_WORKFLOW_TASK", "EVENT_TYPE_TIMER"))
}


@dataclass(frozen=True)
class Event:
    kind: Kind
    run: str  # A sub-agent's events have its id.
    data: Json


@dataclass
class _Activity:
    name: str
    id: str
    request: Any
    scheduled: HistoryEvent
    attempt: int = 1


class Reader:
    """Feed it the events of one execution after another."""

    def __init__(self, client: Client, workflow_id: str) -> None:
        self._client, self._id = client, workflow_id
        self._activities: dict[int, _Activity] = {}
        self._calls: dict[str, Json] = {}
        self.entries: list[Json] = []
        self.asking: _Activity | None = None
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
            case "activity_task_scheduled":
                return await self._scheduled(event, attributes)
            case "activity_task_started":
                self._activities[attributes.scheduled_event_id].attempt = attributes.attempt
            case "marker_recorded" if attributes.marker_name == "core_local_activity":
                return await self._local(attributes)
            case "workflow_properties_modified":
                fields = attributes.upserted_memo.fields
                notes = [(key, await decode(self._client, [fields[key]])) for key in sorted(fields)]
                return [self._noted(event, key, note) for key, note in notes if note]
            case "child_workflow_execution_started":
                child = attributes.workflow_execution.workflow_id
                self.children.append(child)
                entry = self._calls[child.rpartition("/")[2].partition("-")[0]]
                entry.update(subagent=child, outcome="running", attempts=1)
                return [self._event("call", entry)]
        return []

    def _event(self, kind: Kind, data: Json) -> Event:
        return Event(kind, self._id, dict(data))

    def _add(self, kind: str, event: HistoryEvent, **fields: Any) -> Json:
        self.entries.append({"type": kind, "run": self._id, "time": _time(event), **fields})
        return self.entries[-1]

    async def _started(self, event: HistoryEvent, attributes: Any) -> None:
        self._activities.clear()
        if attributes.continued_execution_run_id:
            state = (await decode(self._client, attributes.input.payloads))["resume"]
            if not state["turn"]["has_policy"]:  # It continued as new on taking a message.
                self._add_message(event, state["transcript"][-1])

    def _add_message(self, event: HistoryEvent, message: Any) -> None:
        if isinstance(message, dict) and message["role"] == "user" and "note" not in message:
            last = self.entries[-1] if self.entries else {}
            if (last.get("type"), last.get("text")) != ("message", message["content"]):
                self._add("message", event, text=message["content"])

    async def _scheduled(self, event: HistoryEvent, attributes: Any) -> list[Event]:
        name = attributes.activity_type.name
        request = await decode(self._client, attributes.input.payloads)
        activity = _Activity(name, attributes.activity_id, request, event)
        self._activities[event.event_id] = activity
        if name in (names.ASK_MODEL, names.SHRINK):
            self.asking = activity
            for message in request["transcript"]["new"]:
                self._add_message(event, message)
        elif name == names.RECONCILE or not name.startswith(names.RESERVED_PREFIX):
            entry = self._call_of(activity.id)
            entry.update(arguments=request["plan"]["arguments"], key=request["key"])
            if name != names.RECONCILE:
                entry.update(outcome="running", time=_time(event))
                return [self._event("call", entry)]
        return []

    def _call_of(self, activity_id: str) -> Json:
        return self._calls[activity_id.rpartition(".")[0]]

    async def _ended(self, event: HistoryEvent, attributes: Any) -> list[Event]:
        activity = self._activities.pop(attributes.scheduled_event_id)
        completed = hasattr(attributes, "result")
        reply = await decode(self._client, attributes.result.payloads) if completed else None
        took = event.event_time.ToNanoseconds() - activity.scheduled.event_time.ToNanoseconds()
        latency = round(took / 1e6, 1)
        if activity.name in (names.ASK_MODEL, names.SHRINK):
            self.asking = None
            failure = await self._reason(getattr(attributes, "failure", None))
            return self._model_ended(activity, reply, failure, latency)
        if activity.name == names.RECONCILE:
            entry = self._call_of(activity.id)
            entry["lookups"] = entry.get("lookups", 0) + 1
        elif activity.name.startswith(names.RESERVED_PREFIX):
            return []
        else:
            entry = self._call_of(activity.id)
            entry["attempts"] += activity.attempt
        entry["latency_ms"] = round((entry["latency_ms"] or 0) + latency, 1)
        return self._result(entry, reply)

    async def _reason(self, failure: Failure | None) -> str:
        if failure is None:
            return "cancelled"
        return str(await self._client.data_converter.decode_failure(failure))

    def _model_ended(
        self, activity: _Activity, reply: Any, failure: str, latency: float
    ) -> list[Event]:
        request, is_step = activity.request, activity.name == names.ASK_MODEL
        reply = reply or {"kind": "failed", "problem": failure}
        entry = self._add(
            "model" if is_step else "shrink",
            activity.scheduled,
            step=request["step"],
            outcome=reply.get("kind", "ok"),
            result=reply["message"]["content"] if "message" in reply else reply.get("problem", ""),
            latency_ms=latency,
            attempts=activity.attempt,
            key=model_key(request, activity.id),
            **(reply.get("usage") or {}),
        )
        events = (
            [self._event("model", {**entry, "streamed": "stream" in request})] if is_step else []
        )
        for position, plan in enumerate(reply.get("plans", []), 1):
            call = self._add("tool", activity.scheduled, call=f"{request['step']}.{position}")
            call.update(tool=plan["tool"], arguments=plan["arguments"], effect=plan["effect"])
            call.update(outcome="not run", result=None, latency_ms=None, attempts=0, key=None)
            call["decisions"] = []
            self._calls[call["call"]] = call
            if "problem" in plan:
                call.update(outcome="invalid", result=plan["problem"])
                events.append(self._event("result", call))
        return events

    def _result(self, entry: Json, reply: Any) -> list[Event]:
        """What the workflow makes of a failure follows as a note."""
        if not reply or reply["message"]["outcome"] in ("absent", "reset"):
            return []
        entry.update(outcome=reply["message"]["outcome"], result=reply["message"]["content"])
        return [self._event("result", entry)]

    async def _local(self, marker: Any) -> list[Event]:
        data = await decode(self._client, marker.details["data"].payloads)
        entry = self._call_of(data["activity_id"])
        started = self._event("call", entry)
        reply = await decode(self._client, marker.details["result"].payloads)
        entry["attempts"] = data["attempt"]
        if reply:
            entry.update(key=reply["key"], latency_ms=reply["latency_ms"])
        return [started, *self._result(entry, reply)]

    def _noted(self, event: HistoryEvent, key: str, note: Json) -> Event:
        kind = note.pop("kind", None)
        if key != names.NOTE_MEMO:
            self._calls[note["call"]]["outcome"] = "waiting"
            return self._event("approval", note)
        if kind == "answer":
            return self._event("answer", note)
        entry = self._calls[note.pop("call")]
        if kind == "decision":
            entry["decisions"].append({**note, "time": _time(event)})
            entry["outcome"] = "not run" if note["verdict"] == "approved" else note["verdict"]
            return self._event("decision", note)
        entry.update(note)
        return self._event("result", entry)


def _time(event: HistoryEvent) -> str:
    return event.event_time.ToDatetime(UTC).isoformat(timespec="milliseconds")
