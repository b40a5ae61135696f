"""The rules about side effects, on a real server. Each test names the rule that it holds up."""

import asyncio
import contextlib
import os
import signal
import threading
import time

import anyio
import pytest
from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice import v1 as service
from temporalio.common import RetryPolicy
from temporalio.worker import Worker

from onceward import Agent, OncewardPlugin, RetryableError, ToolContext, ToolError, tool
from onceward.activities.attempt import Attempt
from onceward.activities.fence import fenced
from onceward.client import Client
from onceward.testing import Scenario, ScriptedModel, call
from tests.support import QUICK, eventually, handle, history, observations, outcomes

SEND = call("send", to="a")
ONE_TRY = RetryPolicy(maximum_attempts=1)


def sender(*behaviours, **options):
    """A tool whose nth attempt lands, then raises or awaits the nth behaviour."""
    keys, remaining = [], list(behaviours)

    async def send(ctx: ToolContext, to: str) -> str:
        keys.append(ctx.idempotency_key)
        behaviour = remaining.pop(0) if remaining else None
        if isinstance(behaviour, BaseException):
            raise behaviour
        if behaviour:
            await behaviour()
        return "sent"

    return Agent("a", tools=[tool(**{"approval": False, "retry": QUICK, **options})(send)]), keys


def hang():
    return asyncio.sleep(60)


def test_key_is_kept_across_retries_and_new_for_a_deliberate_repeat(onceward):
    agent, keys = sender(OSError(), effect="idempotent", repeatable=True)
    onceward.start(agent, "Go.", [SEND, SEND, "Done."]).result()
    assert keys[0] == keys[1] != keys[2] and len(keys) == 3


def test_key_is_new_for_a_reused_workflow_id(onceward):
    agent, keys = sender(effect="idempotent")
    run = onceward.start(agent, "Go.", [SEND, "Done."])
    onceward.wait(run.run.result())
    again = {"id": run.run.id, "task_queue": run.client.task_queue}
    onceward.wait(onceward.temporal.execute_workflow("AgentWorkflow", "Go.", **again))
    assert len(set(keys)) == 2


def test_key_is_reused_without_approval_when_the_model_repeats_an_unknown_call(onceward):
    agent, keys = sender(OSError(), OSError(), OSError(), effect="idempotent")
    run = onceward.start(agent, "Go.", [SEND, SEND, "Done."])
    assert run.result().unknown_effects == []
    assert outcomes(run) == ["unknown", "ok"] and len(keys) == 4 and len(set(keys)) == 1


@pytest.mark.parametrize("fault", [OSError("lost"), hang, asyncio.CancelledError(), SystemExit()])
def test_once_is_not_retried_and_is_reported_unknown(onceward, fault):
    agent, keys = sender(fault, timeout=1)
    run = onceward.start(agent, "Go.", [SEND, "Done."])
    effect = {"tool": "send", "arguments": {"to": "a"}}
    assert run.result().unknown_effects == [{**effect, "idempotency_key": keys[0]}]
    assert run.status()["unknown_effects"] == run.result().unknown_effects
    assert len(keys) == 1 and "Outcome unknown" in observations(run)[0]


def test_once_retries_on_retryable_error_only_so_often(onceward):
    agent, keys = sender(
        RetryableError(), None, *[RetryableError("busy")] * 3, ToolError("no"), repeatable=True
    )
    run = onceward.start(agent, "Go.", [SEND, SEND, SEND, "Done."])
    assert run.result().unknown_effects == []
    assert outcomes(run) == ["ok", "error", "error"] and len(keys) == 6


@pytest.mark.parametrize("second", [lambda: asyncio.sleep(3), activity.raise_complete_async])
@pytest.mark.parametrize("operation", ["reset", "pause"])
def test_once_is_not_repeated_by_an_activity_reset_or_pause(onceward, operation, second):
    agent, keys = sender(RetryableError(), second, timeout=5)
    run = onceward.start(agent, "Go.", [SEND, "Done."])
    eventually(lambda: len(keys) == 2)
    target = {"namespace": "default", "execution": WorkflowExecution(workflow_id=run.run.id)}
    server, target["type"] = onceward.temporal.workflow_service, "send"
    if operation == "reset":
        onceward.wait(
            server.reset_activity(service.ResetActivityRequest(**target, reset_heartbeat=True))
        )
    else:
        onceward.wait(server.pause_activity(service.PauseActivityRequest(**target)))
        request = service.UnpauseActivityRequest(
            **target, reset_heartbeat=True, reset_attempts=True
        )
        onceward.wait(server.unpause_activity(request))
    run.result()
    assert len(keys) == 2 and outcomes(run) in (["ok"], ["unknown"])


def test_a_write_finishes_when_its_worker_shuts_down_without_grace(onceward):
    agent, keys = sender(lambda: asyncio.sleep(1))
    model = onceward.enter(ScriptedModel([SEND, "Done."]))
    agent = Agent("a", tools=agent.tools, model=model.model())
    client = Client(onceward.temporal, f"abrupt-{os.getpid()}")

    class Abrupt(OncewardPlugin):
        def configure_worker(self, config):
            grace = config["graceful_shutdown_timeout"]
            return super().configure_worker(config) | {"graceful_shutdown_timeout": grace}

    async def scenario():
        async with Worker(client.temporal, task_queue=client.task_queue, plugins=[Abrupt(agent)]):
            run = await client.start("Go.")
            while not keys:
                await asyncio.sleep(0.01)
        async with Worker(client.temporal, task_queue=client.task_queue, plugins=[Abrupt(agent)]):
            return await run.result()

    assert onceward.wait(scenario()).unknown_effects == [] and len(keys) == 1


def test_a_stale_attempt_cannot_claim_and_an_unclaimed_one_is_dispatched_again(
    onceward, monkeypatch
):
    claim, refused = Attempt.claim, []

    async def frozen_at_first(self):
        if self.info.activity_id.endswith(".1"):
            while not keys:
                await asyncio.sleep(0.05)
            try:
                await claim(self)
            except RetryableError as error:
                refused.append(error)
                raise
        await claim(self)

    monkeypatch.setattr(Attempt, "claim", frozen_at_first)
    agent, keys = sender(timeout=1)
    run = onceward.start(agent, "Go.", [SEND, "Done."])
    assert run.result().unknown_effects == []
    eventually(lambda: refused)
    assert outcomes(run) == ["ok"] and len(keys) == 1


def test_a_write_that_thaws_after_its_deadline_takes_no_further_step():
    steps = []

    async def write():
        steps.append("connect")
        asyncio.get_running_loop().call_soon(time.sleep, 1.1)  # The process freezes.
        await asyncio.sleep(0)
        steps.append("send")

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(fenced(time.time() + 1, write()))
    assert steps == ["connect"]


def test_writes_have_no_heartbeat_timeout(onceward):
    for effect, expected in [("once", False), ("idempotent", False), ("read", True)]:
        run = onceward.start(sender(effect=effect)[0], "Go.", [SEND, "Done."])
        run.result()
        scheduled = [e.activity_task_scheduled_event_attributes for e in history(run).events]
        [send] = [item for item in scheduled if item.activity_type.name == "send"]
        assert bool(send.heartbeat_timeout.seconds) == expected


def test_cancel_waits_for_the_write_in_flight_and_starts_no_other(onceward):
    release = threading.Event()
    agent, keys = sender(lambda: asyncio.to_thread(release.wait, 20))
    run = onceward.start(agent, "Go.", [[SEND, call("send", to="b")], "Done."])
    eventually(lambda: keys)
    for _ in range(2):
        onceward.wait(handle(run).cancel())
    assert run.status()["writing"]["arguments"] == {"to": "a"}
    release.set()
    status = onceward.wait(run.run.cancel())
    assert "cancelled" in status["error"] and status["unknown_effects"] == []
    assert outcomes(run) == ["ok", "not run"] and len(keys) == len(run.requests) == 1


def test_cancel_stops_the_retries_of_a_write(onceward):
    slow = type(QUICK)(initial_interval=QUICK.initial_interval * 5000)
    agent, keys = sender(RetryableError("busy"), retry=slow)
    run = onceward.start(agent, "Go.", [SEND, "Done."])
    run.until(lambda status: "busy" in status.get("retrying", ""))
    assert onceward.wait(run.run.cancel())["unknown_effects"] == []
    assert outcomes(run) == ["cancelled"] and len(keys) == 1


@pytest.mark.parametrize("last", [ToolError("declined"), RetryableError("busy")])
@pytest.mark.parametrize("first, outcome", [(OSError(), "unknown"), (RetryableError(), "error")])
def test_idempotent_failure_is_unknown_after_an_ambiguous_attempt(onceward, first, last, outcome):
    agent, _ = sender(first, RetryableError(), last, effect="idempotent")
    run = onceward.start(agent, "Go.", [SEND, "Done."])
    assert len(run.result().unknown_effects) == (outcome == "unknown")
    assert outcomes(run) == [outcome]


def test_reconcile_finds_the_effect(onceward):
    agent, keys = sender(OSError(), reconcile=lambda to: f"found {to}")
    run = onceward.start(agent, "Go.", [SEND, "Done."])
    assert run.result().unknown_effects == []
    assert observations(run) == ["found a"] and len(keys) == 1


def test_reconcile_is_not_believed_while_the_effect_may_still_land(onceward):
    answers = iter([None, "landed late"])
    agent, keys = sender(OSError(), timeout=1, reconcile=lambda to: next(answers))
    run = onceward.start(agent, "Go.", [SEND, "Done."])
    run.result()
    assert observations(run) == ["landed late"] and len(keys) == 1


def test_reconcile_allows_a_bounded_number_of_reruns(onceward):
    agent, keys = sender(*[OSError()] * 9, timeout=0.5, reconcile=lambda to: None)
    run = onceward.start(agent, "Go.", [SEND, "Done."])
    assert run.result().unknown_effects == []
    assert outcomes(run) == ["error"] and len(keys) == 3 and len(set(keys)) == 1


def test_an_error_in_reconcile_means_unknown(onceward):
    agent, keys = sender(OSError(), reconcile=lambda to: 1 / 0)
    assert len(onceward.start(agent, "Go.", [SEND, "Done."]).result().unknown_effects) == 1
    assert len(keys) == 1


@pytest.mark.parametrize("offload", [None, asyncio.to_thread, anyio.to_thread.run_sync])
def test_a_thread_that_is_still_running_is_not_run_again(onceward, offload):
    release, began = threading.Event(), []

    def blocking(to: str) -> None:
        began.append(to)
        release.wait(30)

    async def offloading(to: str) -> None:
        await offload(blocking, to)

    options = {"name": "send", "approval": False, "timeout": 0.5, "reconcile": lambda to: None}
    send = tool(**options)(offloading if offload else blocking)
    result = onceward.start(Agent("a", tools=[send]), "Go.", [SEND, "Done."]).result()
    release.set()
    assert len(result.unknown_effects) == len(began) == 1


@pytest.mark.parametrize("effect", ["once", "idempotent"])
def test_nor_is_it_when_the_report_is_lost(onceward, monkeypatch, effect):
    release, began, write = threading.Event(), [], Attempt.write

    async def unreported(self, *args):
        with contextlib.suppress(TimeoutError):
            await write(self, *args)
        activity.raise_complete_async()

    @tool(effect=effect, approval=False, timeout=0.5, retry=ONE_TRY, reconcile=lambda to: None)
    def send(to: str) -> None:
        began.append(to)
        release.wait(60)

    monkeypatch.setattr(Attempt, "write", unreported)
    run = onceward.start(Agent("a", tools=[send]), "Go.", [SEND, "Done."])
    result = run.result()
    release.set()
    assert len(result.unknown_effects) == len(began) == 1 and run.calls[0]["lookups"] == 2


@pytest.mark.parametrize("fate, deliveries", [(signal.SIGSTOP, 1), (signal.SIGKILL, 2)])
def test_a_silent_worker_s_write_is_run_again_only_if_it_is_dead(
    onceward, processes, ledger, fate, deliveries
):
    processes.model(onceward, [call("slow_ticket", item="x"), "Done."])
    processes.env["LEDGER_URL"], ledger.reply_delay = ledger.url, 30
    worker = processes.worker()
    run = processes.start(onceward)
    eventually(lambda: ledger.deliveries)
    worker.send_signal(fate)
    ledger.reply_delay = 0
    processes.worker()
    assert len(onceward.wait(run.run.result(), 200).unknown_effects) == 2 - deliveries
    assert len(ledger.deliveries) == deliveries


@pytest.mark.parametrize("same_reply", [False, True])
def test_after_an_unknown_outcome_the_tool_needs_approval(onceward, same_reply):
    agent, keys = sender(OSError())
    script = [[SEND, call("send", to="b")]] if same_reply else [SEND, SEND]
    run = onceward.start(agent, "Go.", [*script, "Done."])
    assert "may duplicate" in run.pending()["reason"] and len(keys) == 1
    run.approve()
    assert len(run.result().unknown_effects) == 1 and len(keys) == 2


def test_an_approval_from_before_an_unknown_outcome_is_asked_for_again(onceward):
    agent, keys = sender(OSError(), approval=True)
    run = onceward.start(agent, "Go.", [[SEND, call("send", to="b")], "Done."])
    assert ["may duplicate" in run.approve()["reason"] for _ in range(2)] == [False, False]
    assert "may duplicate" in run.pending()["reason"] and len(keys) == 1


def test_of_two_identical_writes_in_a_reply_one_runs(onceward):
    agent, keys = sender(approval=True)
    run = onceward.start(agent, "Go.", [[SEND, SEND], SEND, "Done."])
    assert len(run.until(lambda status: status["pending"])["pending"]) == 1
    run.approve()
    assert "identical call has already run" in run.reject()["reason"]
    run.result()
    assert len(keys) == 1 and "identical call" in observations(run)[1]


@pytest.mark.parametrize(
    "change", [{"version": 2}, {"effect": "idempotent"}, {"allow": lambda _: 0}]
)
def test_a_call_planned_for_another_definition_is_refused(onceward, change):
    agent, keys = sender(approval=True)
    model = onceward.enter(ScriptedModel([SEND, "Done."]))
    client = onceward.serve(Agent("a", tools=agent.tools, model=model.model()))
    run = Scenario(onceward, client, onceward.wait(client.start("Go.")), model)
    run.pending()
    vars(agent.tools[0]).update(change)
    run.approve()
    assert run.result().unknown_effects == [] and keys == []
    assert outcomes(run) == ["invalid"]


def test_a_terminated_run_reports_its_write_as_unknown_and_remembers_it(onceward):
    agent, keys = sender(hang, timeout=3)
    run = onceward.start(agent, "Go.", [SEND, SEND, "Done."])
    eventually(lambda: keys)
    onceward.wait(handle(run).terminate())
    assert len(run.status()["unknown_effects"]) == 1
    run.send("Go on.")
    assert "may duplicate" in run.pending()["reason"]
    assert "Outcome unknown" in observations(run)[0] and outcomes(run) == ["unknown", "waiting"]


@pytest.mark.parametrize(
    "name, outcome, deliveries",
    [("mail", "unknown", 1), ("ticket", "ok", 1), ("pay", "ok", 2), ("slow_read", "ok", 2)],
)
def test_sigkill_just_after_the_effect_lands(
    onceward, processes, ledger, name, outcome, deliveries
):
    processes.model(onceward, [call(name, item="x"), "Done."])
    processes.env["LEDGER_URL"], ledger.reply_delay = ledger.url, 30
    worker = processes.worker()
    run = processes.start(onceward)
    eventually(lambda: ledger.deliveries)
    worker.kill()
    ledger.reply_delay = 0
    processes.worker()
    assert run.result().answer == "Done." and outcomes(run) == [outcome]
    assert len(ledger.deliveries) == deliveries and len({d["key"] for d in ledger.deliveries}) == 1


def test_sigterm_lets_a_write_finish(onceward, processes, ledger):
    processes.model(onceward, [call("mail", item="x"), "Done."])
    processes.env |= {"LEDGER_URL": ledger.url, "TOOL_TIMEOUT": "20"}
    ledger.reply_delay = 2
    worker = processes.worker()
    run = processes.start(onceward)
    eventually(lambda: ledger.deliveries)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    assert outcomes(run) == ["ok"]
