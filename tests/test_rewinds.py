"""Resets: what an abandoned branch did is neither done again nor denied."""

import asyncio
import itertools
import threading
import uuid

import pytest
from temporalio.api.enums.v1 import ResetReapplyExcludeType

from onceward import Agent, Client, RunCancelled, ToolContext, tool
from onceward.client import lineage
from onceward.runtime.worker import serving
from onceward.testing import Scenario, ScriptedModel, call
from tests.support import eventually, handle, history, observations, reset_scenario, signal

NO_SIGNALS = {
    "reset_reapply_exclude_types": [ResetReapplyExcludeType.RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL]
}


class Shop:
    def __init__(self, hold=False, **options):
        self.paid, self.keys, self.release = [], [], threading.Event()

        @tool(**{"approval": False, **options})
        async def refund(ctx: ToolContext, order: str, note: str = "") -> str:
            self.paid.append(order)
            self.keys.append(ctx.idempotency_key)
            number = len(self.paid)
            while hold and not self.release.is_set():
                await asyncio.sleep(0.01)
            return f"receipt {number}"

        @tool(approval=False)
        async def mail() -> None:
            self.paid.append("mail")

        self.agent = Agent("a", tools=[refund, mail])


def refund(order="A", **more):
    return call("refund", order=order, **more)


def obey(request):
    """A message is a list of orders to refund."""
    last = request["messages"][-1]
    orders = last["content"].split() if last["role"] == "user" else []
    return [refund(order) for order in orders if len(order) == 1] or "Done."


def said(run):
    return [m["content"] for m in run.requests[-1]["messages"] if m["role"] == "user"]


def finished(run):
    return run.kit.wait(run.run.result())


def tasks_of(run):
    return sum(e.HasField("workflow_task_completed_event_attributes") for e in history(run).events)


def execution_of(run):
    return run.kit.wait(handle(run).describe()).run_id


def asked(run):
    return [e for e in run.calls if e["decisions"]]


@pytest.mark.parametrize(
    "options", [{}, {"effect": "idempotent"}, {"reconcile": lambda order, note: None}]
)
def test_after_a_reset_to_any_point_a_done_write_gives_its_result_again(onceward, options):
    shop = Shop(**options)
    run = onceward.start(shop.agent, "Go.", [refund("A"), refund("B"), "Done."], user="u")
    finished(run)
    first = execution_of(run)
    for task in range(tasks_of(run)):
        run = reset_scenario(run, task, first)
        assert finished(run).unknown_effects == [] and shop.paid == ["A", "B"]
        assert observations(run) == ["receipt 1", "receipt 2"]
        assert [(c["outcome"], c["key"]) for c in run.calls] == [("ok", key) for key in shop.keys]


@pytest.mark.parametrize("options", [{}, NO_SIGNALS])
def test_a_done_write_is_not_asked_for_again_and_keeps_its_approver(onceward, options):
    shop = Shop(approval=True)
    run = onceward.start(shop.agent, "Go.", [refund(), "Done."])
    run.approve(by="ops")
    finished(run)
    first = execution_of(run)
    for task in range(tasks_of(run)):
        run = reset_scenario(run, task, first, **options)
        assert finished(run).answer == "Done." and shop.paid == ["A"]
        [entry] = run.calls
        assert entry["outcome"] == "ok" and entry["decisions"][0]["by"] == "ops"


@pytest.mark.parametrize("first_task", [0, 1, -1])
def test_an_approval_given_after_a_reset_is_not_used_again_by_the_next(onceward, first_task):
    shop = Shop(approval=True)
    run = onceward.start(shop.agent, "Go.", [refund(), "Done."])
    run.pending()
    run = reset_scenario(run, first_task)
    eventually(lambda: "onceward.survey" in str(history(run)))
    run.approve(arguments={"order": "B"})
    finished(run)
    second = execution_of(run)
    for task in reversed(range(tasks_of(run))):
        run = reset_scenario(run, task, second)
        if (status := run.until(lambda s: s["pending"] or s["state"] == "done"))["pending"]:
            assert status["pending"][0]["reason"].count('"B"') <= 1
            onceward.wait(run.run.cancel())
        done = [c["arguments"]["order"] for c in run.calls if c["outcome"] == "ok"]
        assert shop.paid == done == ["B"], task


def test_the_audit_has_an_abandoned_write_before_any_worker_has_read_it(onceward):
    shop, model = Shop(), onceward.enter(ScriptedModel(obey))
    client = Client(onceward.temporal, str(uuid.uuid4()))
    run = Scenario(onceward, client, onceward.wait(client.start("A")), model)

    async def work():
        agent = Agent("a", tools=shop.agent.tools, model=model.model())
        async with serving(onceward.temporal, [agent], client.task_queue):
            await run.run.result()

    onceward.wait(work())
    run.reset()
    assert [(c["outcome"], c["abandoned"]) for c in run.calls] == [("ok", True)]


def test_resets_of_resets(onceward):
    shop = Shop(repeatable=True)
    script = [refund(), refund(), "Done.", refund(), "Again."]
    run = onceward.start(shop.agent, "Go.", script)
    for task in (0, 3, 1, -1, 2, 0):
        finished(run)
        run = reset_scenario(run, task)
    finished(run)
    assert observations(run) == ["receipt 1", "receipt 2"]
    run.send("Once more.")
    assert run.result().answer == "Again." and len(set(shop.keys)) == len(shop.paid) == 3


@pytest.mark.parametrize("approve", [False, True])
def test_a_reworded_write_asks_and_shows_what_was_done(onceward, approve):
    shop, wording = Shop(effect="idempotent"), itertools.count()

    def script(request):
        is_done = request["messages"][-1]["role"] == "tool"
        return "Done." if is_done else refund(note=f"wording {next(wording)}")

    run = onceward.start(shop.agent, "Go.", script)
    finished(run)
    run = reset_scenario(run, 0)
    reason = (run.approve() if approve else run.reject())["reason"]
    assert "may duplicate" in reason and "wording 0" in reason
    finished(run)
    assert (
        len(shop.paid) == 1 + approve
        and '"wording 0", "order": "A"} (done)' in observations(run)[0]
    )
    assert [(c["arguments"]["note"], c["outcome"], "abandoned" in c) for c in run.calls] == [
        ("wording 0", "ok", True),
        ("wording 1", "ok" if approve else "rejected", False),
    ]


def test_the_model_is_told_of_a_write_that_it_leaves_out_and_a_later_one_asks(onceward):
    shop, replies = Shop(repeatable=True), [refund(), "Done.", "I did nothing.", "It is refunded."]
    replies += [call("mail"), refund(), "Fine."]
    run = onceward.start(shop.agent, "Go.", lambda _: replies.pop(0))
    finished(run)
    run = reset_scenario(run, 0)
    assert finished(run).answer == "It is refunded."
    assert '"A"' in said(run)[-1] and "receipt" not in said(run)[-1]
    assert "I did nothing" not in str(run.requests[-1])
    run.send("More.")
    assert "may duplicate" in run.reject("refund")["reason"] and shop.paid == ["A", "mail"]


def test_a_recorded_result_is_as_untrusted_as_it_was(onceward):
    shop = Shop(untrusted=True)
    run = onceward.start(shop.agent, "Go.", [refund(), call("mail"), "Done."])
    run.pending("mail")
    run = reset_scenario(run, 0)
    assert run.pending("mail")["reason"] == "The model has read untrusted content."


def test_with_nothing_on_the_old_branch_nothing_extra_asks(onceward):
    shop, first = Shop(), iter([True])

    async def script(request):
        await asyncio.sleep(60 if next(first, False) else 0)
        return obey(request)

    run = onceward.start(shop.agent, "A B", script)
    eventually(lambda: run.requests)
    run = reset_scenario(run, 0)
    assert finished(run).answer == "Done." and shop.paid == ["A", "B"]


@pytest.mark.parametrize("task", [0, 1])
def test_a_write_that_was_under_way_is_unknown(onceward, task):
    shop = Shop(hold=True)
    run = onceward.start(shop.agent, "A", obey)
    eventually(lambda: shop.paid)
    run = reset_scenario(run, task)
    assert "may duplicate" in run.reject()["reason"]
    shop.release.set()
    assert [effect["idempotency_key"] for effect in finished(run).unknown_effects] == shop.keys
    assert "outcome unknown" in observations(run)[0] and shop.paid == ["A"]


@pytest.mark.parametrize("how", ["key", "look-up"])
def test_a_write_that_was_under_way_is_settled_where_it_can_be(onceward, how):
    options = (
        {"effect": "idempotent"} if how == "key" else {"reconcile": lambda order, note: "found"}
    )
    shop = Shop(hold=True, **options)
    run = onceward.start(shop.agent, "A", obey)
    eventually(lambda: shop.paid)
    run = reset_scenario(run, 0)
    shop.release.set()
    assert finished(run).unknown_effects == [] and not asked(run)
    assert len(shop.paid) == (2 if how == "key" else 1) and len(set(shop.keys)) == 1


def test_a_refusal_is_not_undone_by_a_reset(onceward):
    gated = iter([True])
    shop = Shop(approval=lambda _: next(gated, False))
    run = onceward.start(shop.agent, "A", obey)
    run.reject()
    finished(run)
    run = reset_scenario(run, 0)
    assert "refused" in run.approve()["reason"]
    assert finished(run).answer == "Done." and shop.paid == ["A"]


def test_a_cancel_is_not_undone_by_a_reset(onceward):
    shop, first = Shop(), iter([True])

    async def script(request):
        await asyncio.sleep(60 if next(first, False) else 0)
        return obey(request)

    run = onceward.start(shop.agent, "A", script)
    eventually(lambda: run.requests)
    dropped = onceward.wait(run.run.send("B"))
    signal(run, "message", "C")
    status = onceward.wait(run.run.cancel())
    assert [item["reason"][-1] for item in status["ignored"]] == ["B", "C"]
    with pytest.raises(RunCancelled):
        onceward.wait(dropped.answer())
    assert [e["text"] for e in onceward.wait(run.run.audit()) if e["type"] == "dropped"] == [
        "B",
        "C",
    ]
    run = reset_scenario(run, 0)
    assert "cancelled" in run.reject()["reason"]
    finished(run)
    assert shop.paid == [] and said(run) == ["A"]


@pytest.mark.parametrize("options", [{}, NO_SIGNALS])
@pytest.mark.parametrize("task", [0, -1])
def test_messages_that_only_later_executions_hold_are_taken_over(onceward, task, options):
    shop = Shop()
    run = onceward.start(shop.agent, "A", obey, chat=True)
    first = execution_of(run)
    for text in ("B", "thanks", "thanks"):
        signal(run, "message", text)
    onceward.wait(run.run.end())
    for text in ("C", "D"):
        finished(run)
        onceward.wait(onceward.wait(run.run.send(text, id=text)).answer())
        onceward.wait(run.run.end())
    finished(run)
    run = reset_scenario(run, task, first, **options)
    onceward.wait(onceward.wait(run.run.send("C", id="C")).answer())
    run.until(lambda status: status["state"] in ("idle", "done") and said(run)[-1] == "D")
    assert said(run) == ["A", "B", "thanks", "thanks", "C", "D"] and shop.paid == list("ABCD")


def test_a_sender_gets_its_answer_although_an_earlier_execution_is_reset(onceward):
    shop = Shop(approval=lambda args: args.order == "B")
    run = onceward.start(shop.agent, "A", obey)
    finished(run)
    first = execution_of(run)
    run.send("B")
    sent, old = run.run, run.pending()
    run = reset_scenario(run, 0, first)
    run.until(lambda status: status["pending"] and status["pending"] != [old])
    run.approve()
    assert onceward.wait(sent.answer()).answer == "Done." and shop.paid == ["A", "B"]


def test_if_the_branches_cannot_be_listed_every_write_asks(onceward, monkeypatch):
    async def behind(*_):
        return {}, False

    shop = Shop()
    script = [refund(), "Done."]
    run = onceward.start(shop.agent, "Go.", script)
    finished(run)
    monkeypatch.setattr(lineage, "listing", behind)
    script.insert(1, call("mail"))
    run = reset_scenario(run, 0)
    assert "not all that it had done can be read" in run.reject("mail")["reason"]
    assert finished(run).answer == "Done." and shop.paid == ["A"]


@pytest.mark.parametrize("name", ["it's", 'a%_"b"', "\\"])
def test_an_id_with_quotes_is_listed(onceward, name):
    shop = Shop()
    run = onceward.start(shop.agent, "A", obey, id=f"{name} {uuid.uuid4()}")
    finished(run)
    run = reset_scenario(run, 0)
    finished(run)
    run.send("B")
    assert run.result().answer == "Done." and shop.paid == ["A", "B"]


def test_another_conversation_under_the_same_id_is_no_branch(onceward):
    shop = Shop()
    run = onceward.start(shop.agent, "A", obey)
    finished(run)
    again = {"id": run.run.id, "task_queue": run.client.task_queue}
    onceward.wait(onceward.temporal.execute_workflow("AgentWorkflow", "B", **again))
    run = reset_scenario(run, 0)
    finished(run)
    assert said(run) == ["B"] and [c["arguments"]["order"] for c in run.calls] == ["B"]
