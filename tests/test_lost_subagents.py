"""Sub-agents through resets and terminations, of theirs or of the runs above them."""

import asyncio
import itertools
import threading

import pytest

from onceward import Agent, OncewardError, tool
from onceward.core import sizes
from onceward.testing import Scenario, call
from onceward.workflows import parent
from onceward.workflows.children import Children
from tests.support import (
    eventually,
    handle,
    history,
    observations,
    outcomes,
    reset_scenario,
    signal,
)
from tests.test_rewinds import NO_SIGNALS, Shop, execution_of, finished, refund, tasks_of

ASK = call("clerk", request="Do it.")


def office(shop, nested=False, **options):
    clerk = Agent("clerk", tools=shop.agent.tools)
    if nested:
        clerk = Agent("middle", tools=[clerk.as_tool(**options)])
    return Agent("lead", tools=[clerk.as_tool("clerk", **({} if nested else options))])


class Pause:
    """A script that stops before one of its steps, the first time that it gets there."""

    def __init__(self, *replies, before):
        self.replies, self.before = replies, before
        self.reached, self.go = threading.Event(), threading.Event()

    async def __call__(self, request):
        step = sum(message["role"] == "assistant" for message in request["messages"])
        if step == self.before and not self.reached.is_set():
            self.reached.set()
            while not self.go.is_set():
                await asyncio.sleep(0.01)
        reply = self.replies[step]
        return reply() if callable(reply) else reply


def sub_agent(run, index=-1):
    name = [c["subagent"] for c in run.calls if "subagent" in c][index]
    return Scenario(run.kit, run.client, run.client.get(name))


def refunds(run):
    return [(c["arguments"]["order"], c["outcome"]) for c in run.calls if c["tool"] == "refund"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_reset_to_any_point_after_it_has_ended(onceward, nested):
    shop = Shop()
    scripts = {"lead": [ASK, "."], "middle": [ASK, "."], "clerk": [refund("A"), refund("B"), "."]}
    run = onceward.start(office(shop, nested), "Go.", scripts)
    finished(run)
    first = execution_of(run)
    for task in range(tasks_of(run)):
        run = reset_scenario(run, task, first)
        assert finished(run).unknown_effects == [] and shop.paid == ["A", "B"]
        assert refunds(run) == [("A", "ok"), ("B", "ok")], task


@pytest.mark.parametrize("options", [{}, NO_SIGNALS])
@pytest.mark.parametrize("task", [0, 1, 2, 3, -1])
def test_a_reset_while_it_works(onceward, task, options):
    shop, clerk = Shop(), Pause(refund("A"), refund("B"), ".", before=1)
    run = onceward.start(office(shop), "Go.", {"lead": [ASK, "."], "clerk": clerk})
    clerk.reached.wait(60)
    old = sub_agent(run)
    run = reset_scenario(run, task, **options)
    if task in (0, 1):
        finished(run)
        assert onceward.wait(handle(old).describe()).status.name == "TERMINATED"
    clerk.go.set()
    assert finished(run).unknown_effects == [] and shop.paid == ["A", "B"]
    assert refunds(run) == [("A", "ok"), ("B", "ok")]


def test_a_reset_to_where_it_ran_after_an_earlier_reset_has_stopped_it(onceward):
    shop, clerk = Shop(), Pause(refund("A"), ".", before=1)
    run = onceward.start(office(shop), "Go.", {"lead": [ASK, ASK, "."], "clerk": clerk})
    clerk.reached.wait(60)
    first = execution_of(run)
    run = reset_scenario(run, 0)
    run.reject()
    finished(run)
    run = reset_scenario(run, -1, first)
    assert finished(run).answer == "." and shop.paid == ["A"]
    assert "stopped" in observations(run)[0]


@pytest.mark.parametrize("options", [{}, NO_SIGNALS])
@pytest.mark.parametrize("task", [2, -1])
def test_a_reset_while_it_waits_for_approval(onceward, task, options):
    shop = Shop(approval=True)
    scripts = {"lead": [ASK, "."], "clerk": [refund("A"), refund("B"), refund("C"), "."]}
    run = onceward.start(office(shop), "Go.", scripts)
    run.approve()
    run.reject()
    old = run.pending()
    run = reset_scenario(run, task, **options)
    run.until(lambda s: [c for c in s["pending"] if c != old and c["arguments"]["order"] == "C"])
    run.approve()
    assert finished(run).unknown_effects == [] and shop.paid == ["A", "C"]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("reworded", [False, True])
def test_after_it_is_terminated_its_writes_are_told_and_not_made_again(onceward, nested, reworded):
    shop, wording = Shop(), itertools.count()
    clerk = Pause(lambda: refund(note=str(next(wording) * reworded)), ".", before=1)
    twice, once = [ASK, ASK, "."], [ASK, "."]
    scripts = {"lead": once if nested else twice, "middle": twice, "clerk": clerk}
    run = onceward.start(office(shop, nested), "Go.", scripts)
    clerk.reached.wait(60)
    onceward.wait(handle(sub_agent(run)).terminate())
    if reworded:
        assert "may duplicate" in run.reject()["reason"]
    assert finished(run).unknown_effects == [] and shop.paid == ["A"]
    [lost] = [c for c in run.calls if c["outcome"] == "error"]
    assert '"order": "A"' in lost["result"] and lost["result"].endswith(": ok")


def test_a_new_message_does_not_get_the_result_of_a_terminated_run_s_sub_agent_s_write(onceward):
    shop, clerk = Shop(), Pause(refund(), ".", before=1)
    run = onceward.start(office(shop), "Go.", {"lead": [ASK, ASK, "."], "clerk": clerk})
    clerk.reached.wait(60)
    onceward.wait(handle(run).terminate())
    run.send("Once more.")
    assert "may duplicate" in run.approve()["reason"]
    run.result()
    assert shop.paid == ["A", "A"] and '"A"} (done)' in run.requests[1]["messages"][-2]["content"]


def test_the_top_run_s_model_hears_what_a_sub_agent_was_warned_of(onceward):
    shop, wording = Shop(), itertools.count()
    clerk = Pause(lambda: refund(note=str(next(wording))), ".", before=None)
    run = onceward.start(office(shop), "Go.", {"lead": [ASK, "."], "clerk": clerk})
    finished(run)
    run.reset()
    run.reject()
    finished(run)
    assert '"note": "0"' in observations(run)[0] and len(run.requests) == 4


def test_another_agent_s_tool_of_the_same_name_does_not_get_the_result(onceward):
    east, west, order = Shop(), Shop(), ["east"]
    clerks = [Agent(n, tools=shop.agent.tools) for n, shop in [("east", east), ("west", west)]]
    lead = Pause(lambda: call(order[0], request="Do it."), ".", before=None)
    scripts = {"lead": lead, "east": [refund(), "."], "west": [refund(), "."]}
    run = onceward.start(Agent("lead", tools=[c.as_tool() for c in clerks]), "Go.", scripts)
    finished(run)
    order[0] = "west"
    run.reset()
    assert "may duplicate" in run.approve()["reason"]
    finished(run)
    assert east.paid == west.paid == ["A"]


def carefully(run):
    """Decide whatever waits, as a careful person would, until the run closes."""
    while (status := run.until(lambda s: s["pending"] or s["state"] == "done"))["pending"]:
        call = status["pending"][0]
        signal(run, "reject" if "may duplicate" in call["reason"] else "approve", call["id"])
    return finished(run)


@pytest.mark.parametrize("task", [0, 1, 2, -1])
def test_a_reset_of_a_run_in_between_while_a_call_waits(onceward, task):
    shop = Shop(approval=True)
    scripts = {"lead": [ASK, "."], "middle": [ASK, "."], "clerk": [refund(), "."]}
    run = onceward.start(office(shop, nested=True), "Go.", scripts)
    run.pending()
    middle = sub_agent(run, 0)
    forwarding = tasks_of(middle) - 2  # The last task only learns that the signal has arrived.
    reset_scenario(middle, task if task >= 0 else forwarding)
    assert carefully(run).answer == "." and shop.paid == ["A"]


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_reset_to_the_approval_of_a_delegation(onceward, has_ended):
    shop, clerk = Shop(), Pause(refund(), ".", before=None if has_ended else 1)
    run = onceward.start(office(shop, approval=True), "Go.", {"lead": [ASK, "."], "clerk": clerk})
    run.approve()
    finished(run) if has_ended else clerk.reached.wait(60)
    run = reset_scenario(run, 2)
    assert carefully(run).answer == "." and shop.paid == ["A"] and observations(run) == ["."]


def test_after_a_reset_a_failed_sub_agent_s_writes_are_not_called_skipped(onceward):
    shop = Shop()
    scripts = {"lead": [ASK, "."], "clerk": [refund("A"), refund("B"), refund("C")]}
    run = onceward.start(office(shop), "Go.", scripts)
    finished(run)
    first = execution_of(run)
    for task in (2, 3):
        run = reset_scenario(run, task, first)
        finished(run)
        [told] = observations(run)
        assert "skipped" not in told and all(f'"{order}"' in told for order in "ABC")


def test_a_write_outlives_the_sub_agent_that_asked_for_it(onceward):
    shop = Shop(hold=True)
    scripts = {"lead": [ASK, "."], "clerk": [[refund("A"), refund("B")], "."]}
    run = onceward.start(office(shop), "Go.", scripts)
    eventually(lambda: shop.paid)
    onceward.wait(handle(sub_agent(run)).terminate())
    eventually(
        lambda: (
            "child_workflow_execution_terminated" in str(run.kit.wait(handle(run).fetch_history()))
        )
    )
    shop.release.set()
    assert finished(run).unknown_effects == []
    assert refunds(run) == refunds(sub_agent(run)) == [("A", "ok"), ("B", "skipped")]


def test_what_it_waited_for_is_withdrawn_when_it_is_terminated(onceward):
    shop = Shop(approval=True)
    run = onceward.start(office(shop), "Go.", {"lead": [ASK, "."], "clerk": [refund(), "."]})
    waiting = run.pending()
    onceward.wait(handle(sub_agent(run)).terminate())
    finished(run)
    with pytest.raises(OncewardError):
        onceward.wait(run.client.approve(waiting["id"]))
    assert shop.paid == []


@pytest.mark.parametrize("options", [{}, NO_SIGNALS])
@pytest.mark.parametrize("task", [0, 1, 2])
def test_a_reset_of_the_sub_agent_itself(onceward, task, options):
    shop, clerk = Shop(), Pause(refund("A"), refund("B"), ".", before=1)
    run = onceward.start(office(shop), "Go.", {"lead": [ASK, "."], "clerk": clerk})
    clerk.reached.wait(60)
    child = reset_scenario(sub_agent(run), task, **options)
    finished(child)
    assert finished(run).unknown_effects == [] and shop.paid == ["A", "B"]


def test_it_cannot_write_once_its_parent_has_gone_on(onceward):
    shop, wording = Shop(), itertools.count()
    clerk = Pause(lambda: refund(note=str(next(wording))), ".", before=None)
    run = onceward.start(office(shop), "Go.", {"lead": [ASK, "."], "clerk": clerk}, chat=True)
    run.result()
    child = reset_scenario(sub_agent(run), 0)
    assert "no longer waits" in finished(child).answer and shop.paid == ["A"]
    with pytest.raises(OncewardError, match=f"is a sub-agent.*{run.run.id}"):
        child.send("Hello.")


def test_it_ends_by_itself_if_its_parent_goes_without_a_word(onceward, monkeypatch):
    monkeypatch.setattr(parent, "FIRST_REMINDER", 0.2)
    monkeypatch.setattr(Children, "tell", lambda *_: None)
    shop = Shop()
    run = onceward.start(
        office(shop), "Go.", {"lead": [ASK, "."], "clerk": [refund(), "."]}, chat=True
    )
    run.result()
    child = reset_scenario(sub_agent(run), 0)
    eventually(lambda: "timer_fired" in str(history(child)))
    onceward.wait(run.run.end())
    assert "no longer waits" in finished(child).answer and shop.paid == ["A"]


def test_its_calls_wait_at_once_and_keep_their_order(onceward):
    shop, order = Shop(approval=True), []

    @tool(effect="read")
    async def look() -> int:
        order.append(len(shop.paid))
        return len(shop.paid)

    clerk = Agent("clerk", tools=[*shop.agent.tools, look])
    scripts = {"lead": [ASK, "."], "clerk": [[refund("A"), call("look"), refund("B")], "."]}
    run = onceward.start(Agent("lead", tools=[clerk.as_tool()]), "Go.", scripts)
    a, b = run.until(lambda status: len(status["pending"]) == 2)["pending"]
    signal(sub_agent(run), "approve", b["id"])
    onceward.wait(run.client.approve(a["id"], arguments={"order": "Z"}))
    finished(run)
    assert shop.paid == ["Z", "B"] and order == [1] and outcomes(run) == ["ok"] * 4
    assert outcomes(sub_agent(run)) == ["ok"] * 3 and run.calls[1]["arguments"]["order"] == "Z"


def test_a_sub_agent_s_sub_agent_can_need_approval(onceward):
    shop = Shop()
    scripts = {"lead": [ASK, "."], "middle": [ASK, ASK, "."], "clerk": [refund(), "."]}
    run = onceward.start(office(shop, nested=True, approval=True), "Go.", scripts)
    run.reject()
    run.approve(by="ops")
    finished(run)
    assert outcomes(run) == ["ok", "rejected", "ok", "ok"] and shop.paid == ["A"]
    assert run.calls[2]["decisions"][0]["by"] == "ops"


def test_readers_that_run_together_can_wait_together(onceward):
    @tool(effect="read", approval=True)
    async def peek() -> str:
        return "seen"

    reader = Agent("reader", tools=[peek])
    middle = Agent("middle", tools=[reader.as_tool()])
    both = [call("reader", request=text) for text in "ab"]
    scripts = {"lead": [ASK, "."], "middle": [both, "."], "reader": [call("peek"), "."]}
    run = onceward.start(Agent("lead", tools=[middle.as_tool("clerk")]), "Go.", scripts)
    run.until(lambda status: len(status["pending"]) == 2)
    run.approve()
    run.approve()
    finished(run)
    assert outcomes(run) == ["ok"] * 5


@pytest.mark.parametrize("nested", [False, True])
def test_cancel_withdraws_what_it_waits_for(onceward, nested):
    shop = Shop(approval=True)
    scripts = {"lead": [ASK, "."], "middle": [ASK, "."], "clerk": [refund(), "."]}
    run = onceward.start(office(shop, nested), "Go.", scripts)
    run.pending()
    assert "cancelled" in onceward.wait(run.run.cancel())["error"]
    assert refunds(run) == [("A", "cancelled")] and shop.paid == []


def test_it_is_stopped_before_it_fills_the_top_run_s_history(onceward, monkeypatch):
    monkeypatch.setattr(sizes, "HISTORY_EVENTS", 25)
    shop = Shop()
    scripts = {"lead": [ASK, "."], "clerk": [refund("A"), refund("B"), "Stopped."]}
    run = onceward.start(office(shop), "Go.", scripts)
    finished(run)
    assert refunds(run) == [("A", "ok"), ("B", "skipped")] and observations(run) == ["Stopped."]
