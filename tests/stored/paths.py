"""The paths through a run that have a saved history, and how each one is recorded.

A path returns its run, or several histories by the suffix of their files. It runs only when its
file is missing, so it shows what was recorded, not what this release would do.
"""

import asyncio
import time
import uuid
from dataclasses import replace
from datetime import timedelta

from temporalio import activity
from temporalio.common import RetryPolicy

from onceward import Agent, Client, Limits, ToolContext, tool
from onceward.runtime.worker import serving
from onceward.testing import Scenario, ScriptedModel, call
from tests.models.wire import error, in_turn
from tests.support import handle, history, reset_scenario, signal

PATHS = []


def path(function):
    PATHS.append(function)
    return function


def act(n: int = 0) -> str:
    if n < 0:
        raise OSError("lost")
    return "x" * n


TOOLS = [
    tool(name="look", effect="read", untrusted=True)(act),
    tool(name="quick", effect="read", local=True)(act),
    tool(name="pay", effect="idempotent")(act),
    tool(name="mail")(act),
    tool(name="ticket", approval=False, timeout=0.5, reconcile=lambda n: None)(act),
]
HELPER = Agent("helper", tools=TOOLS)
AGENT = Agent("a", tools=[*TOOLS, HELPER.as_tool()], notify=print, limits=Limits(max_steps=60))


@path
def waiting_for_approval(kit):
    run = kit.start(
        AGENT, "Go.", [[call("look"), call("quick")], [call("pay"), call("mail")]], user="u"
    )
    run.approve("pay")
    run.until(lambda _: run.calls[2]["outcome"] == "ok")
    return run


@path
def decisions(kit):
    run = kit.start(
        AGENT, "Go.", [call("pay"), call("mail"), call("mail", n=-1), call("nope"), "."]
    )
    signal(run, "approve", 5)
    run.approve(arguments={"n": 2}, by="ops")
    run.reject(reason="No.")
    run.approve()
    run.result()
    return run


@path
def expiry_and_reconcile(kit):
    run = kit.start(AGENT, "Go.", [call("pay"), call("ticket", n=-1), "."], approval_timeout=0.1)
    run.result()
    return run


@path
def cancelled(kit):
    run = waiting_for_approval(kit)
    kit.wait(run.run.cancel())
    return run


@path
def reset(kit):
    run = kit.start(AGENT, "Go.", [call("mail"), "."])
    run.approve()
    kit.wait(run.run.result())
    run = reset_scenario(run, 2)
    run.until(lambda status: "reset" in str(status["pending"]))
    return run


@path
def reopened_chat(kit):
    script = in_turn(
        error(401, "no"), *[error(503, "busy")] * 3, error(400, "maximum context length"), "Hi."
    )
    run = kit.start(AGENT, "Go.", script, chat=True)
    run.until(lambda status: status["state"] == "done")
    run.send("Again.")
    run.result()
    return run


@path
def subagent(kit):
    run = kit.start(
        AGENT,
        "Go.",
        {"a": [call("helper", request="Do."), call("pay")], "helper": [call("mail"), "."]},
    )
    signal(run, "approve", run.pending()["id"])
    run.pending("pay")
    return run


@path
def child(kit):
    run = subagent(kit)
    run.run = run.client.get(run.calls[0]["subagent"])
    return run


@path
def limiter(kit):
    run = waiting_for_approval(kit)
    query = f"WorkflowType = 'OncewardRateLimiter' AND TaskQueue = '{run.client.task_queue}'"
    run.run = run.client.get(kit.wait(anext(kit.temporal.list_workflows(query))).id)
    return run


def writer(*faults, **options):
    """An agent whose nth attempt at `write` awaits the nth fault, and the attempts' keys."""
    keys, remaining = [], list(faults)

    async def write(ctx: ToolContext) -> str:
        keys.append(ctx.idempotency_key)
        if remaining:
            await remaining.pop(0)()
        return "written"

    return Agent("a", tools=[tool(**{"approval": False, **options})(write)]), keys


def hang():
    return asyncio.sleep(60)


async def crash():
    """A lost report is all that the server sees of a crash."""
    activity.raise_complete_async()


def finished(run):
    run.kit.wait(run.run.result())
    return run


def served(kit, agent, script):
    return replace(agent, model=kit.enter(ScriptedModel(script)).model())


def chain(kit, workflow_id, first_run_id):
    """Yields the history of each execution, once it has closed."""
    run_id = first_run_id

    async def closed():
        run = kit.temporal.get_workflow_handle(workflow_id, run_id=run_id)
        while not (await run.describe()).close_time:
            await asyncio.sleep(0.05)
        return await run.fetch_history()

    while run_id:
        saved = kit.wait(closed())
        yield saved
        last = saved.events[-1]
        run_id = getattr(last, last.WhichOneof("attributes")).new_execution_run_id


@path
def continued(kit):
    script = [call("mail", n=-1), call("look"), call("look", n=1), call("pay"), "First.", "Second."]
    run = kit.start(replace(AGENT, notify=None), "Go.", script)
    first = kit.wait(handle(run).describe()).run_id
    signal(run, "message", {"text": "Queued.", "id": "m"})
    run.approve("mail")
    run.approve("pay")
    executions = chain(kit, run.run.id, first)
    return {"": next(executions), "_after": next(executions)}


continued.server_config = ["limit.historyCount.suggestContinueAsNew=50"]


@path
def write_timeout(kit):
    """The attempt reports its own timeout, and the next one is timed out by the server."""
    agent, _ = writer(hang, crash, timeout=0.5)
    run = kit.start(agent, "Go.", [call("write"), call("write"), "."])
    run.approve()
    return finished(run)


@path
def write_timeout_idempotent(kit):
    agent, _ = writer(crash, timeout=0.5, effect="idempotent")
    return finished(kit.start(agent, "Go.", [call("write"), "."]))


@path
def write_timeout_found(kit):
    agent, _ = writer(crash, timeout=0.5, reconcile=lambda: "found")
    return finished(kit.start(agent, "Go.", [call("write"), "."]))


@path
def write_timeout_rerun(kit):
    agent, _ = writer(crash, timeout=0.5, reconcile=lambda: None)
    return finished(kit.start(agent, "Go.", [call("write"), "."]))


@path
def deadline_passed(kit):
    agent, _ = writer(approval=True)
    return finished(kit.start(agent, "Go.", [call("write"), "."], approval_timeout=0.1))


def approved_without_a_worker(kit, late):
    agent, _ = writer(approval=True)
    agent = served(kit, replace(agent, limits=Limits(approval_timeout=4)), [call("write"), "."])
    client = Client(kit.temporal, f"test-{uuid.uuid4().hex[:8]}")

    async def scenario():
        async with serving(client.temporal, [agent], client.task_queue, cached_runs=0):
            run = await client.start("Go.")
            asked = await anext(e.data async for e in run.events() if e.kind == "approval")
        left = asked["since"] + 4.5 - time.time()
        await asyncio.sleep(left * late)
        await client.temporal.get_workflow_handle(run.id).signal("approve", asked["id"])
        await asyncio.sleep(left * (not late))
        async with serving(client.temporal, [agent], client.task_queue):
            await run.result()
        return run

    return Scenario(kit, client, kit.wait(scenario()))


@path
def deadline_checked_in_time(kit):
    return approved_without_a_worker(kit, late=False)


@path
def deadline_checked_late(kit):
    return approved_without_a_worker(kit, late=True)


@path
def stored_and_shrunk(kit):
    def read(request):
        stored_id = request["messages"][-1]["content"].partition('id="')[2].partition('"')[0]
        return call("read_result", id=stored_id, offset=29_000)

    overflow = error(400, "maximum context length")
    replies = in_turn(call("look", n=30_000), read, overflow, ".")

    def script(request):
        reply = replies(request)
        return reply(request) if callable(reply) else reply

    return finished(kit.start(AGENT, "Go.", script))


@path
def summarised(kit):
    script = in_turn("x" * 1500, error(400, "maximum context length"), "A summary.", ".")
    run = finished(kit.start(AGENT, "Go.", script))
    run.send("Again.")
    return finished(run)


def with_a_waiting_child(kit):
    scripts = {"a": [call("helper", request="Do."), "."], "helper": [call("mail"), "."]}
    run = kit.start(AGENT, "Go.", scripts)
    run.pending()
    return run, Scenario(kit, run.client, run.client.get(run.calls[0]["subagent"]))


@path
def subagent_waiting(kit):
    run, helper = with_a_waiting_child(kit)
    helper.pending()
    return {"": history(run), "_child": history(helper)}


@path
def subagent_terminated(kit):
    run, helper = with_a_waiting_child(kit)
    kit.wait(handle(helper).terminate())
    return {"": history(finished(run)), "_child": history(helper)}


@path
def subagent_answer_stored(kit):
    model = kit.enter(ScriptedModel([call("helper", request="Do."), "."]))
    helper = served(kit, Agent("helper"), ["x" * 1200])
    # A small window makes a short answer too long to go inline.
    agent = Agent("a", tools=[helper.as_tool()], model=model.model(context_window=1000))
    client = kit.serve(agent)
    return finished(Scenario(kit, client, kit.wait(client.start("Go."))))


@path
def repeated_write(kit):
    """Twice in one reply, then again in the same message. Nobody is asked."""
    script = [[call("write"), call("write")], call("write"), "."]
    return finished(kit.start(writer()[0], "Go.", script))


@path
def repeated_write_idempotent(kit):
    script = [call("write"), call("write"), "."]
    return finished(kit.start(writer(effect="idempotent")[0], "Go.", script))


def reset_after_a_write(kit, task, **options):
    run = kit.start(writer(**options)[0], "Go.", [call("write"), "."])
    return reset_scenario(finished(run), task)


@path
def reset_first_task_idempotent(kit):
    return finished(reset_after_a_write(kit, 0, effect="idempotent"))


@path
def reset_later_idempotent(kit):
    return finished(reset_after_a_write(kit, 1, effect="idempotent"))


@path
def reset_first_task_reconciled(kit):
    return finished(reset_after_a_write(kit, 0, reconcile=lambda: "found"))


@path
def reset_later_reconciled(kit):
    return finished(reset_after_a_write(kit, 1, reconcile=lambda: "found"))


@path
def reset_later_not_found(kit):
    return finished(reset_after_a_write(kit, 1, timeout=0.5, reconcile=lambda: None))


@path
def reset_first_task_rejected(kit):
    run = reset_after_a_write(kit, 0)
    run.reject()
    return finished(run)


@path
def reset_later_rejected(kit):
    run = reset_after_a_write(kit, 1)
    run.reject()
    return finished(run)


@path
def cancelled_with_queue(kit):
    run = kit.start(writer(approval=True)[0], "Go.", [call("write"), "1", "2", "3"], chat=True)
    run.pending()
    run.send("Second.")
    signal(run, "message", "Third.")
    kit.wait(run.run.cancel())
    cancelled = history(run)
    run.send("Fourth.")
    run.result()
    run.until(lambda status: status["state"] == "idle")
    return {"": cancelled, "_reopened": history(run)}


def two_executions(kit, script, **options):
    """Of a workflow that the server starts again, because of options given to Temporal."""
    client = kit.serve(served(kit, writer()[0], script))
    options |= {"id": f"run-{uuid.uuid4().hex[:12]}", "task_queue": client.task_queue}
    started = kit.wait(kit.temporal.start_workflow("AgentWorkflow", "Go.", **options))
    executions = chain(kit, started.id, started.result_run_id)
    return started, {"": next(executions), "_after": next(executions)}


@path
def retried(kit):
    script = in_turn(call("write"), error(401, "no"), call("write"), ".")
    policy = RetryPolicy(timedelta(seconds=0.1), maximum_attempts=2)
    return two_executions(kit, script, retry_policy=policy)[1]


@path
def cron(kit):
    started, saved = two_executions(kit, [call("write"), "."], cron_schedule="@every 1s")
    kit.wait(kit.temporal.get_workflow_handle(started.id).terminate())
    return saved
