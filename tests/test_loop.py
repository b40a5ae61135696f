import asyncio
import json
import threading

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowFailureError
from temporalio.common import RawValue

from onceward import Agent, Limits, RunFailed, ToolContext, ToolError, tool
from onceward.testing import Raw, Scenario, ScriptedModel, call
from onceward.testing.scripted import Call
from tests.support import QUICK, history, observations, outcomes


@tool(effect="read")
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def counting(request):
    return call("add", a=len(request["messages"]), b=1) if "tools" in request else "So far so good."


def test_asks_acts_observes_and_answers(onceward):
    agent = Agent("sums", instructions="Be exact.", tools=[add])
    run = onceward.start(agent, "2+3?", [call("add", a=2, b=3), "It is 5."])
    result = run.result()
    assert (result.status, result.answer, result.usage.steps) == ("answered", "It is 5.", 2)
    system, user, assistant, observed = run.requests[1]["messages"]
    assert (system["content"], user["content"], observed["content"]) == ("Be exact.", "2+3?", "5")
    assert observed["tool_call_id"] == assistant["tool_calls"][0]["id"]
    assert set(run.requests[0]) == {"model", "messages", "tools"}
    assert run.status()["state"] == "done"


def test_every_call_is_an_activity_with_a_timeout_and_bounded_retries(onceward):
    run = onceward.start(Agent("sums", tools=[add]), "Go.", [call("add", a=2, b=3), "5"])
    run.result()
    events = history(run).events
    scheduled = [e.activity_task_scheduled_event_attributes for e in events]
    scheduled = [item for item in scheduled if item.activity_id]
    assert [s.activity_type.name for s in scheduled] == ["onceward.model", "add", "onceward.model"]
    for item in scheduled:
        assert item.start_to_close_timeout.seconds > 0
        assert item.retry_policy.maximum_attempts > 1
        assert item.retry_policy.backoff_coefficient > 1
    assert not events[0].workflow_execution_started_event_attributes.HasField("retry_policy")


def test_mistakes_and_failures_become_observations_in_order(onceward):
    attempts = []

    @tool(effect="read", retry=QUICK)
    def broken() -> str:
        attempts.append("broken")
        raise KeyError("boom")

    @tool(effect="read")
    def missing() -> str:
        attempts.append("missing")
        raise ToolError("404: no such page")

    @tool(effect="read", timeout=0.1, retry=QUICK)
    async def slow() -> None:
        await asyncio.sleep(60)

    @tool(effect="read", retry=QUICK)
    async def exits() -> None:
        raise SystemExit(1)

    calls = [
        call("nope"),
        Call("add", '{"a": 1,'),
        call("add", a="one", b=2),
        call("add", a=1, b=2, c=3),
        *map(call, ["broken", "missing", "slow", "exits"]),
        call("add", a=1, b=2),
    ]
    agent = Agent("a", tools=[add, broken, missing, slow, exits])
    run = onceward.start(agent, "Go.", [calls, "Done."])
    assert run.result().answer == "Done."
    expected = ["unknown tool nope. Available tools: add", "not a valid JSON", "a: Input should be"]
    expected += ["c: Extra inputs", "KeyError: 'boom'", "404", "timed out", "SystemExit", "3"]
    for part, seen in zip(expected, observations(run), strict=True):
        assert part in seen
    assert sorted(attempts) == ["broken"] * 3 + ["missing"]
    assert outcomes(run) == ["invalid"] * 4 + ["error"] * 4 + ["ok"]


def test_reads_run_together_and_a_write_runs_alone(onceward):
    log, both = [], threading.Barrier(2, timeout=20)

    @tool(effect="read")
    def look(n: int) -> int:
        both.wait()
        log.append("read")
        return n

    @tool(approval=False)
    async def change() -> None:
        await asyncio.sleep(0.2)
        log.append("write")

    calls = [
        call("look", n=1),
        call("look", n=2),
        call("change"),
        call("look", n=3),
        call("look", n=4),
    ]
    run = onceward.start(Agent("a", tools=[look, change]), "Go.", [calls, "Done."])
    run.result()
    assert log == ["read", "read", "write", "read", "read"]
    assert observations(run) == ["1", "2", "Done.", "3", "4"]


def test_blocked_sync_tools_do_not_stall_other_runs(onceward):
    release, waiting = threading.Event(), threading.Semaphore(0)

    @tool(effect="read", timeout=100)
    def block(n: int) -> None:
        waiting.release()
        release.wait(100)

    def script(request):
        if len(request["messages"]) > 1:
            return "Done."
        stuck = request["messages"][0]["content"] == "Block."
        return [call("block", n=n) for n in range(60)] if stuck else call("add", a=1, b=1)

    run = onceward.start(Agent("a", tools=[block, add]), "Block.", script)
    try:
        assert all(waiting.acquire(timeout=30) for _ in range(60))
        assert onceward.wait(run.client.run("Add.")).answer == "Done."
    finally:
        release.set()
    assert run.result().answer == "Done."


def test_context_reaches_the_tool_and_not_the_model(onceward):
    @tool(effect="read")
    def who(ctx: ToolContext) -> list:
        return [ctx.user, ctx.context, ctx.attempt, len(ctx.idempotency_key)]

    options = {"user": "u1", "context": {"tenant": "t9"}}
    run = onceward.start(Agent("a", tools=[who]), "Go.", [call("who"), "Done."], **options)
    run.result()
    assert json.loads(observations(run)[0]) == ["u1", {"tenant": "t9"}, 1, 32]
    assert "t9" not in json.dumps(run.requests[0]) and "ctx" not in json.dumps(run.requests[0])


def test_max_steps_is_followed_by_one_call_without_tools(onceward):
    run = onceward.start(Agent("a", tools=[add], limits=Limits(max_steps=3)), "Go.", counting)
    result = run.result()
    assert ["tools" in request for request in run.requests] == [True, True, True, False]
    assert result.status == "limit_reached"
    assert result.answer == "[Partial answer: the limit of 3 steps is reached.]\nSo far so good."


@pytest.mark.parametrize("last", [call("add", a=5, b=5), Raw({"error": {"message": "no"}}, 400)])
def test_a_closing_call_that_gives_no_answer_still_reports_the_work(onceward, last):
    agent = Agent("a", tools=[add], limits=Limits(max_steps=1))
    run = onceward.start(agent, "Go.", [call("add", a=1, b=1), last])
    assert 'add {"a": 1, "b": 1}: ok: 2' in run.result().answer
    assert len(run.calls) == 1


def test_a_spent_token_budget_starts_no_further_call(onceward):
    run = onceward.start(Agent("a", tools=[add], limits=Limits(max_tokens=150)), "Go.", counting)
    result = run.result()
    assert result.status == "limit_reached" and "token budget" in result.answer
    assert outcomes(run) == ["ok", "skipped"] and len(run.requests) == 2


def test_a_model_that_repeats_itself_is_stopped_early(onceward):
    def script(request):
        return call("add", a=1, b=1) if "tools" in request else "Two."

    result = onceward.start(Agent("a", tools=[add]), "Go.", script).result()
    assert (result.status, result.usage.steps) == ("limit_reached", 5)
    assert "repeating" in result.answer


def test_polling_whose_result_changes_is_not_stopped(onceward):
    ticks = iter(range(100))

    @tool(effect="read")
    def poll() -> int:
        return next(ticks)

    run = onceward.start(Agent("a", tools=[poll]), "Go.", [*[call("poll")] * 8, "Done."])
    assert run.result().status == "answered"


def test_history_holds_each_result_once(onceward):
    @tool(effect="read")
    def page(n: int) -> str:
        return f"<{n}>" + "x" * 4000

    script = [*(call("page", n=n) for n in range(12)), "Done."]
    run = onceward.start(Agent("a", tools=[page]), "Go.", script)
    run.result()
    stored = b"".join(event.SerializeToString() for event in history(run).events)
    assert [stored.count(f"<{n}>x".encode()) for n in range(12)] == [1] * 12


@pytest.mark.parametrize("local", [False, True])
def test_results_keep_their_calls_with_the_workflow_cache_off(onceward, local):
    @tool(effect="read", local=local)
    async def late(n: int) -> int:
        await asyncio.sleep((3 - n % 3) * 0.03)
        return n

    script = [[call("late", n=n + base) for n in range(3)] for base in (0, 3)]
    model = onceward.enter(ScriptedModel([*script, "Done."]))
    client = onceward.serve(Agent("a", tools=[late], model=model.model()), cached_runs=0)
    run = Scenario(onceward, client, onceward.wait(client.start("Go.")), model)
    run.result()
    assert observations(run) == list("012345")
    assert [(entry["result"], bool(entry["key"])) for entry in run.calls] == [
        (n, True) for n in "012345"
    ]


def test_bad_input_fails_the_run_at_once(onceward):
    client = onceward.serve(Agent("a", model=onceward.enter(ScriptedModel([])).model()))
    not_json = RawValue(Payload(metadata={"encoding": b"json/plain"}, data=b"hello"))
    cases = [
        ([], "one JSON value, got 0"),
        (["a", "b"], "one JSON value, got 2"),
        ([7], "string or object"),
        ([" "], "prompt: it is empty"),
        ([{"promt": "x"}], "promt: Extra inputs"),
        ([{"prompt": "x", "chat": "yes"}], "chat: Input should be a valid boolean"),
        (["x" * 300_000], "the limit is 200,000"),
        (["\ud800"], "unicode"),
        ([{"resume": {"format": 2}}], "not a saved conversation"),
        ([{"prompt": "x", "agent": "b"}], 'Unknown agent "b"'),
        ([not_json], "not JSON"),
    ]
    for number, (given, cause) in enumerate(cases):
        run_id = f"{client.task_queue}-{number}"
        options = {"args": given, "id": run_id, "task_queue": client.task_queue}
        with pytest.raises(WorkflowFailureError):
            onceward.wait(onceward.temporal.execute_workflow("AgentWorkflow", **options), 20)
        with pytest.raises(RunFailed, match=cause):
            onceward.wait(client.get(run_id).result())
