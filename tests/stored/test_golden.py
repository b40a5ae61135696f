"""Values that the first release wrote, and that users still have stored.

The JSON files beside this one are never regenerated. When the code moves, change only the adapters.
"""

import asyncio
import copy
import json
import time
import uuid
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pytest
from temporalio import workflow
from temporalio.client import WorkflowHistory
from temporalio.common import RetryPolicy
from temporalio.converter import DataConverter
from temporalio.exceptions import ActivityError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from onceward import Client
from onceward.activities.planning import plan_call
from onceward.client.history import Reader
from onceward.core import approvals, parsing, payloads, starts
from onceward.core.entries import Attempted, Entry, Failed, Judged, Succeeded, Unclear, describing
from onceward.core.journal import Journal, as_effect
from onceward.core.messages import observation
from onceward.core.plans import Write
from onceward.core.records import dump
from onceward.core.state import Gap, State
from onceward.testing import Raw, ScriptedModel
from tests.stored import samples
from tests.support import eventually

HERE = Path(__file__).parent

# Adapters: all that this file knows of the internals. They take and give the release's JSON.


def plan_of(tool, given):
    plan = asyncio.run(plan_call(tool, given))
    return {"shown": plan.arguments, "fingerprint": plan.fingerprint, "raw": plan.raw}


def keys_of(scope, calls):
    """The key of each call, given as a plan and the outcome that it then has."""
    journal, keys = Journal(scope), []
    for number, (plan, outcome) in enumerate(calls):
        entry = Entry(id=str(number), agent="a", **describing(parsing.plan(plan)))
        entry, _ = journal.advance(replace(entry, stage="cleared", paced=True), Judged(()), 1)
        keys.append(entry.key)
        ending = {"ok": Succeeded, "unknown": Unclear}.get(outcome, Failed)
        event = Attempted(ending(observation(outcome, "")))
        journal.advance(replace(entry, reconciles=False), event, 1)
    return keys


def approval_id_of(run, serial, plan):
    return approvals.approval_id(run, serial, plan["fingerprint"])


def model_key_of(request, activity_id):
    return payloads.model_key(parsing.model_request(request), activity_id)


def loaded(saved):
    return State.load(saved, "conversation")


def dumped(state):
    return state.dump()


def reopened(state, closed_run, now):
    later = starts.empty(starts.Execution("conversation", "later", "later", None, False))
    later.gap = Gap("later", closed_run)
    return later.continuing(state.closed())


def meaning_of(state, plans, message_ids):
    journal, turn = state.journal, state.turn
    plans = {name: parsing.plan(plan) for name, plan in plans.items()}
    # Format 1 had every `once` write ask after a reset. Now the run first reads what was done.
    was_reset = state.must_survey or (state.remnant and state.remnant.reset_at is not None)
    return {
        "caller": state.caller,
        "chat": state.chat,
        "stream": state.stream,
        "ended": state.ended,
        "transcript": state.transcript,
        "can_read_results": state.has_stored,
        "queued": [[queued.text, queued.id] for queued in state.inbox],
        "taken_by": {id: state.receipt(id) for id in message_ids},
        "ignored": [item["signal"] for item in state.ignored],
        "usage": state.totals(),
        "turn": turn and {"message_id": turn.message_id, "steps": turn.steps},
        "max_steps": state.policy and state.policy.max_steps,
        "depth": state.depth,
        "read_only": state.read_only,
        "tokens_left": state.left().tokens,
        "untrusted": state.untrusted,
        "unknown": journal.unknown_effects(),
        "writing": journal.in_flight() and as_effect(journal.in_flight()),
        "next_key": {name: journal.key(plan.fingerprint) for name, plan in plans.items()},
        "may_duplicate": [
            name for name, plan in plans.items() if is_warned_of(journal, plan, was_reset)
        ],
    }


def is_warned_of(journal, plan, was_reset):
    if not isinstance(plan, Write):
        return False
    kinds = {risk.kind for risk in journal.risks(plan, since_turn=1)}
    is_blind = (was_reset or "unreadable" in kinds) and not (plan.idempotent or plan.reconciles)
    return bool(is_blind or "unknown" in kinds or (plan.approval and "repeat" in kinds))


async def events_of(history):
    """What a client that follows the run is told, and the audit's entries."""
    reader = Reader(SimpleNamespace(data_converter=DataConverter.default), history.workflow_id)
    return [told for event in history.events for told in await reader.feed(event)], reader.entries


def migrated(activity, reply):
    """What the workflow makes of a reply of either format, less what differs from run to run."""
    parse = {"onceward.model": parsing.model_reply, "onceward.validate": parsing.plan}.get(activity)
    if activity == "onceward.reconcile" or not activity.startswith("onceward."):
        parse = parsing.tool_reply
    if not parse:
        return reply
    data = json.loads(json.dumps(dump(parse(reply))))
    data.pop("ref", None)
    data.get("policy", {}).pop("indexed", None)
    outcome = data.get("outcome", {})
    for changing in ("remaining", "code", "may_run", "execution"):
        outcome.pop(changing, None)
    if outcome.get("result", {}).get("outcome", "ok") != "ok":
        del outcome["result"]["content"]  # The wording of an error is no stored format.
    return data


@workflow.defn(sandboxed=False)
class OldWorkflow:
    """Stands for a run that scheduled an activity before the upgrade."""

    @workflow.run
    async def run(self, sample: dict, task_queue: str) -> dict:
        self.transcript, request = sample.get("transcript"), sample["request"]
        if "run" in request and not sample.get("in_another_run"):
            request["run"] = workflow.info().run_id
        try:
            reply = await workflow.execute_activity(
                sample["activity"],
                request,
                task_queue=task_queue,
                start_to_close_timeout=timedelta(seconds=30),
                retry_policy=RetryPolicy(maximum_attempts=1),
            )
        except ActivityError as error:
            return {"failure": error.cause.type}
        return {"reply": reply}

    @workflow.query(name="onceward.transcript")
    def page(self, epoch: int, start: int, end: int) -> list:
        return self.transcript[start:end]

    @workflow.signal(name="onceward.claim")
    def claim(self, claim: dict) -> None: ...

    @workflow.signal
    def approve(self, decision: dict) -> None: ...


# The end of the adapters.


def golden(name):
    return json.loads((HERE / f"{name}.json").read_text())


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


def same_json(a, b):
    """Stricter than ==, for which 1 and true are one value. In JSON, 1 and 1.0 are."""
    a, b = (
        json.loads(json.dumps(value), parse_int=Decimal, parse_float=Decimal) for value in (a, b)
    )
    a, b = (json.dumps(v, sort_keys=True, default=lambda n: [str(n.normalize())]) for v in (a, b))
    return a == b


def part_of(now, then):
    """`now`, without the fields that were added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: part_of(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(part_of, now, then))
    return now


def saved_history(name):
    return WorkflowHistory.from_json(name, (HERE.parent / "histories" / f"{name}.json").read_text())


KEYS, STATES, ACTIVITIES = golden("keys"), golden("states"), golden("activities")


@each(golden("arguments"))
def test_arguments_are_shown_and_fingerprinted_as_before(case):
    tool = samples.SIGNATURES[case["tool"]]
    plan = plan_of(tool, case["given"])
    if case["tool"] == "set_of_str":  # Its order changes from process to process.
        plan["shown"]["value"].sort()
    assert plan["fingerprint"] == case["fingerprint"] and same_json(plan["shown"], case["shown"])
    # A call that waits through an upgrade is checked again, from what its plan holds.
    assert plan_of(tool, case.get("raw", case["shown"]))["fingerprint"] == case["fingerprint"]


@each(KEYS["idempotency"])
def test_idempotency_keys(case):
    calls, expected = [], {}
    for step in case:
        if "others" in step:  # Different calls, to fill the counters.
            plan = KEYS["plans"]["pay"]
            calls += [(plan | {"fingerprint": f"{n:016x}"}, "ok") for n in range(*step["others"])]
        else:
            expected[len(calls)] = step["key"]
            calls.append((KEYS["plans"][step["plan"]], step["outcome"]))
    keys = keys_of(KEYS["scope"], calls)
    assert {position: keys[position] for position in expected} == expected


def test_approval_ids():
    for case in KEYS["approvals"]:
        plan = KEYS["plans"][case["plan"]]
        assert approval_id_of(case["run"], case["serial"], plan) == case["id"]


@each({name: case for name, case in ACTIVITIES.items() if "model_key" in case})
def test_model_keys(case):
    assert model_key_of(case["request"], case["activity_id"]) == case["model_key"]


@each(STATES["states"])
def test_a_saved_state_means_the_same(case):
    def meaning(state):
        return meaning_of(state, STATES["plans"], STATES["message_ids"])

    state = loaded(copy.deepcopy(case["saved"]))
    assert part_of(meaning(state), case["meaning"]) == case["meaning"]
    assert meaning(loaded(json.loads(json.dumps(dumped(state))))) == meaning(state)
    after = meaning(reopened(state, case["saved"]["run"], time.time()))
    assert part_of(after, case["reopened"]) == case["reopened"]


@each(ACTIVITIES)
def test_an_activity_that_the_release_scheduled_runs_as_before(onceward, case):
    case, notified, options = copy.deepcopy(case), [], {}
    request, expected = case["request"], case["outcome"]
    model = onceward.enter(ScriptedModel(lambda _: Raw(**case["model_says"]))).model()
    client = onceward.serve(samples.agent(model, notified.append))
    if case["activity"] == "onceward.deadline":
        options = {"start_signal": "approve", "start_signal_args": [request["approve"]]}
        request["deadline"] = time.time() + (3600 if expected["reply"] else -3600)
    name = f"old-{uuid.uuid4().hex}"

    async def schedule():
        runner = UnsandboxedWorkflowRunner()
        async with Worker(
            client.temporal, task_queue=name, workflows=[OldWorkflow], workflow_runner=runner
        ):
            return await client.temporal.execute_workflow(
                OldWorkflow.run, args=[case, client.task_queue], id=name, task_queue=name, **options
            )

    outcome = onceward.wait(schedule())
    if "reply" in outcome:
        for side in (outcome, expected):
            side["reply"] = migrated(case["activity"], side["reply"])
    if case["activity"] == "onceward.reserve":  # The slots are times.
        assert len(outcome["reply"]) == len(expected["reply"])
        return
    assert part_of(outcome, expected) == expected
    sent = [request["waiting"]] if case["activity"] == "onceward.notify" else []
    assert part_of(notified, sent) == sent


@each(golden("memos"))
def test_a_memo_in_a_history_is_read_as_before(case):
    events, _ = asyncio.run(events_of(saved_history(case["history"])))
    told = [part_of(event.data, case["told"]) for event in events if event.kind == case["event"]]
    assert case["told"] in told


def test_the_memo_of_a_waiting_call_is_listed(onceward):
    case, name = golden("memos")["pending"], f"old-{uuid.uuid4().hex}"
    memo = {case["key"]: case["value"]}
    start = onceward.temporal.start_workflow("AgentWorkflow", id=name, task_queue=name, memo=memo)
    run = onceward.wait(start)

    def listed():
        calls = onceward.wait(Client(onceward.temporal).approvals())
        return [call for call in calls if call["id"] == case["value"]["id"]]

    try:
        [call] = eventually(listed)
    finally:
        onceward.wait(run.terminate())
    for field in ("tool", "arguments", "reason", "deadline", "run", "user"):
        assert call[field] == case["value"][field]


@pytest.mark.parametrize("name", golden("audits"))
def test_the_audit_of_a_saved_history_is_as_before(name):
    _, entries = asyncio.run(events_of(saved_history(name)))
    expected = golden("audits")[name]
    assert part_of(entries, expected) == expected
