"""A request that comes twice, from a model, a sender or Temporal itself, has one effect."""

import asyncio
import time
from datetime import timedelta

import pytest
from temporalio import client as temporal
from temporalio.common import RetryPolicy
from temporalio.worker import Replayer

from onceward import Agent, Client, OncewardError, OncewardPlugin, RunFailed
from onceward.client import lineage, sending
from onceward.runtime.worker import serving
from onceward.testing import Scenario, ScriptedModel, call
from tests.models.wire import error, in_turn
from tests.support import eventually, handle, history, outcomes, signal
from tests.test_rewinds import Shop, finished, obey, refund, said


def served(kit, shop, script):
    model = kit.enter(ScriptedModel(script))
    client = kit.serve(Agent("a", tools=shop.agent.tools, model=model.model()))
    return Scenario(kit, client, client.get(client.task_queue), model)


def start_raw(run, **options):
    name = run.client.task_queue
    start = run.kit.temporal.start_workflow(
        "AgentWorkflow", "A", id=name, task_queue=name, **options
    )
    run.kit.wait(start)


@pytest.mark.parametrize("effect", ["once", "idempotent"])
def test_a_repeat_for_one_message_asks_and_for_the_next_does_not(onceward, effect):
    shop = Shop(effect=effect)
    run = onceward.start(shop.agent, "Go.", [refund(), refund(), refund(), ".", refund(), "."])
    assert "may duplicate" in run.reject()["reason"] and "may duplicate" in run.approve()["reason"]
    run.result()
    run.send("Again.")
    run.result()
    assert outcomes(run) == ["ok", "rejected", "ok", "ok"] and len(set(shop.keys)) == 3


def test_a_repeat_for_a_message_that_overlaps_asks(onceward):
    shop = Shop(hold=True)
    run = onceward.start(shop.agent, "A", obey)
    eventually(lambda: shop.paid)
    signal(run, "message", "A")
    shop.release.set()
    assert "may duplicate" in run.reject()["reason"] and shop.paid == ["A"]


def test_a_repeat_after_a_failed_turn_asks(onceward):
    shop = Shop()
    run = onceward.start(shop.agent, "Go.", in_turn(refund(), error(401, "no"), refund(), "."))
    with pytest.raises(RunFailed):
        run.result()
    run.send("Try again.")
    assert "may duplicate" in run.reject()["reason"] and shop.paid == ["A"]


def test_a_start_that_is_sent_again_gives_the_same_run(onceward, caplog):
    shop = Shop(approval=True)
    run = onceward.start(shop.agent, "A", in_turn(refund(), "First.", "Second."), user="u")
    same = {"id": run.run.id, "user": "u"}
    assert run.run.is_new and not onceward.wait(run.client.start("A", **same, stream=True)).is_new
    run.approve()
    finished(run)
    run.send("More.")
    finished(run)
    assert onceward.wait(run.client.run("A", **same)).answer == "First."
    assert shop.paid == ["A"] and "exists already" in caplog.text
    elsewhere = Client(onceward.temporal, "another-queue")
    for start in (
        run.client.start("B", **same),
        run.client.start("A", id=run.run.id),
        elsewhere.start("A", **same),
    ):
        with pytest.raises(OncewardError, match=r"another input.*`send`"):
            onceward.wait(start)


@pytest.mark.parametrize("late", ["thanks", "B"])
def test_a_late_reopening_goes_on_from_the_latest_execution(onceward, late):
    shop = Shop()
    run = onceward.start(shop.agent, "A", obey)
    finished(run)
    stale = onceward.wait(handle(run).describe())
    for text in "BC":
        onceward.wait(run.run.send(text, id=text))
        finished(run)
    onceward.wait(sending._reopen(onceward.temporal, stale, late, late))
    assert finished(run).answer == "Done." and shop.paid == list("ABC")
    messages = [e["text"] for e in onceward.wait(run.run.audit()) if e["type"] == "message"]
    assert messages == said(run) == [*"ABC", "thanks"][: 3 + (late == "thanks")]


def test_a_reopening_that_cannot_be_sure_of_its_predecessor_asks(onceward, monkeypatch):
    async def behind(*_):
        return {}, False

    shop = Shop()
    run = onceward.start(shop.agent, "A", obey)
    finished(run)
    monkeypatch.setattr(lineage, "listing", behind)
    run.send("B")
    assert "may duplicate" in run.approve()["reason"]
    assert run.result().answer == "Done." and said(run) == ["A", "B"]


@pytest.mark.parametrize("cancel, answered", [(False, "ABCD"), (True, "D")])
def test_executions_that_no_worker_took_lose_no_message(onceward, cancel, answered):
    shop, model = Shop(), onceward.enter(ScriptedModel(obey))
    client = Client(onceward.temporal, f"late-{time.time()}")
    run = Scenario(onceward, client, onceward.wait(client.start("A")), model)
    signal(run, "message", "B")
    for text in "CD":
        if cancel and text == "D":
            onceward.wait(handle(run).cancel())
        onceward.wait(handle(run).terminate())
        closed = onceward.wait(handle(run).describe())
        onceward.wait(sending._reopen(onceward.temporal, closed, text, text))
    agent = Agent("a", tools=shop.agent.tools, model=model.model())
    onceward.enter(serving(onceward.temporal, [agent], client.task_queue))
    finished(run)
    assert shop.paid == said(run) == list(answered)


def test_a_state_from_a_newer_release_waits_for_it(onceward):
    run = served(onceward, Shop(), ["."])
    name = run.client.task_queue
    newer = {"resume": {"format": 3, "inbox": []}}
    onceward.wait(
        onceward.temporal.start_workflow("AgentWorkflow", newer, id=name, task_queue=name)
    )

    def failures():
        events = onceward.wait(handle(run).fetch_history()).events
        return [e for e in events if e.HasField("workflow_task_failed_event_attributes")]

    assert "not a saved conversation" in str(eventually(failures)[0])
    assert onceward.wait(handle(run).describe()).status.name == "RUNNING"
    onceward.wait(handle(run).terminate())


def test_a_workflow_retry_goes_on_with_the_turn_and_the_queue(onceward):
    shop = Shop(hold=True)
    run = served(onceward, shop, in_turn(refund(), *[error(401, "no")] * 2, "First.", "Second."))
    start_raw(run, retry_policy=RetryPolicy(timedelta(milliseconds=50), maximum_attempts=3))
    eventually(lambda: shop.paid)
    second = onceward.wait(run.run.send("And?"))
    shop.release.set()
    assert onceward.wait(second.answer()).answer == "Second."
    assert shop.paid == ["A"] and said(run) == ["A", "And?"] and outcomes(run) == ["ok"]


def test_a_retry_that_is_reset_to_its_first_task_replays(onceward):
    run = served(onceward, Shop(), in_turn(error(401, "no"), "Hello.", "Hello again."))
    start_raw(run, retry_policy=RetryPolicy(timedelta(milliseconds=50)))
    finished(run)
    run.reset()
    assert finished(run).answer == "Hello again."
    onceward.wait(replay(history(run)))


async def replay(saved):
    await Replayer(workflows=[], plugins=[OncewardPlugin()]).replay_workflow(saved)


def test_a_workflow_retry_remembers_that_a_chat_was_ended(onceward):
    run = served(onceward, Shop(), in_turn(error(401, "no"), "Hello."))
    name, retry = run.client.task_queue, RetryPolicy(timedelta(milliseconds=50))
    options = {"id": name, "task_queue": name, "retry_policy": retry, "start_signal": "end"}
    chat = {"prompt": "Hi.", "chat": True}
    onceward.wait(onceward.temporal.start_workflow("AgentWorkflow", chat, **options))
    assert finished(run).answer == "Hello."


def test_a_workflow_retry_does_not_turn_bad_input_into_a_success(onceward):
    run = served(onceward, Shop(), [])
    name = run.client.task_queue
    options = {"id": name, "task_queue": name, "retry_policy": RetryPolicy(maximum_attempts=3)}
    onceward.wait(onceward.temporal.start_workflow("AgentWorkflow", {"promt": "Hi."}, **options))
    with pytest.raises(RunFailed, match="promt"):
        finished(run)


def test_a_workflow_retry_after_a_timeout_in_mid_write_reports_it(onceward):
    shop = Shop(hold=True)
    run = served(onceward, shop, obey)
    start_raw(run, retry_policy=RetryPolicy(maximum_attempts=9), run_timeout=timedelta(seconds=5))
    result = finished(run)
    shop.release.set()
    assert len(result.unknown_effects) == 1 and shop.paid == ["A"]


@pytest.mark.parametrize("by", ["cron", "schedule"])
def test_each_firing_is_a_conversation_of_its_own(onceward, by):
    shop = Shop(effect="idempotent")
    run = served(onceward, shop, obey)
    name = run.client.task_queue
    if by == "cron":
        start_raw(run, cron_schedule="@every 1s")
        stop = handle(run).terminate
    else:
        action = temporal.ScheduleActionStartWorkflow(
            "AgentWorkflow", "A", id=name, task_queue=name
        )
        spec = temporal.ScheduleSpec(
            intervals=[temporal.ScheduleIntervalSpec(timedelta(seconds=1))]
        )
        made = onceward.temporal.create_schedule(name, temporal.Schedule(action, spec))
        stop = onceward.wait(made).delete
    eventually(lambda: len(shop.keys) >= 3)
    onceward.wait(stop())
    assert len(set(shop.keys[:3])) == 3
    if by == "cron":
        assert outcomes(run)[:2] == ["ok", "ok"]


def test_a_full_queue_does_not_keep_a_failed_run_closed(onceward):
    fail = asyncio.Event()

    async def script(request):
        if len(run.requests) > 1:
            return call("mail") if request["messages"][-1]["content"] == "Go." else "."
        await fail.wait()
        return error(401, "no")

    shop = Shop()
    run = served(onceward, shop, script)
    start_raw(run)
    eventually(lambda: run.requests)
    for _ in range(2):
        run.send("x" * 199_800)
    onceward.wait(_set(fail))
    with pytest.raises(RunFailed, match="2 queued"):
        finished(run)
    run.send("Go.")
    assert run.result().answer == "." and shop.paid == ["mail"]


async def _set(event):
    event.set()
