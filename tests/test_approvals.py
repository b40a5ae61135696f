import asyncio
import contextlib
import json
import time
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated
from uuid import UUID

import pytest
from aiohttp import web
from pydantic import AfterValidator, Field, SecretStr
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from onceward import Agent, Client, Limits, OncewardError, RunCancelled, tool, webhook
from onceward.client import inbox
from onceward.runtime import plugin
from onceward.runtime.worker import serving
from onceward.testing import ScriptedModel, call
from tests.support import Site, eventually, handle, history, observations, outcomes, signal


@pytest.fixture
def paid():
    return []


@pytest.fixture
def agent(paid):
    @tool(effect="idempotent", approval=lambda args: 100 / args.amount < 1)
    def refund(order: str, amount: Decimal, note: str = "none") -> str:
        paid.append((order, amount, note))
        return f"refunded {amount}"

    return Agent("support", tools=[refund])


def refund(amount, order="A"):
    return call("refund", order=order, amount=amount)


def test_a_gated_call_waits_and_runs_as_shown(onceward, agent, paid):
    run = onceward.start(agent, "Go.", [refund(5), refund(500), "Done."], user="u1")
    pending = run.pending()
    assert run.status()["state"] == "waiting_approval" and len(paid) == 1
    assert set(pending) == {"id", "tool", "arguments", "reason", "deadline"}
    assert pending["arguments"] == {"order": "A", "amount": "500", "note": "none"}
    left = datetime.fromisoformat(pending["deadline"]) - datetime.now(UTC)
    assert timedelta(days=2.9) < left <= timedelta(days=3)
    listed = {**pending, "run": run.run.id, "user": "u1"}
    eventually(lambda: listed in onceward.wait(run.client.approvals()))
    run.approve(by="ops")
    run.result()
    assert paid[1] == ("A", 500, "none")
    [decision] = run.calls[1]["decisions"]
    assert (decision["verdict"], decision["by"]) == ("approved", "ops")
    eventually(lambda: listed not in onceward.wait(run.client.approvals()))


def test_a_crashing_predicate_asks(onceward, agent):
    assert "failed" in onceward.start(agent, "Go.", [refund(0), "Done."]).pending()["reason"]


def test_rejection_and_expiry_are_told_to_the_model(onceward, agent, paid):
    run = onceward.start(agent, "Go.", [refund(500), "Done."])
    run.reject(reason="Too much.")
    run.result()
    assert "rejected" in observations(run)[0] and "Too much." in observations(run)[0]
    run = onceward.start(agent, "Go.", [refund(500), "Done."], approval_timeout=0.2)
    run.result()
    assert outcomes(run) == ["expired"] and paid == []


def test_several_wait_at_once_and_any_order_works(onceward, agent, paid):
    run = onceward.start(agent, "Go.", [[refund(500, order) for order in "ABC"], "Done."])
    a, b, c = run.until(lambda status: len(status["pending"]) == 3)["pending"]
    onceward.wait(run.client.approve(c["id"]))
    onceward.wait(run.client.reject(b["id"]))
    assert paid == []
    onceward.wait(run.client.approve(a["id"]))
    run.result()
    assert [order for order, *_ in paid] == ["A", "C"]


def test_an_edit_is_validated_replaces_everything_and_is_told(onceward, agent, paid):
    run = onceward.start(agent, "Go.", [call("refund", order="A", amount=500, note="old"), "Done."])
    with pytest.raises(OncewardError, match=r"still waiting.*order: Field required"):
        run.approve(arguments={"amount": 50})
    assert "Field required" in run.status()["ignored"][0]["reason"]
    run.approve(arguments={"order": "B", "amount": 50})
    run.result()
    assert paid == [("B", 50, "none")]
    assert "edited" in observations(run)[0] and '"B"' in observations(run)[0]


def test_an_edit_cannot_make_two_identical_writes(onceward, agent, paid):
    run = onceward.start(agent, "Go.", [[refund(5), refund(500)], "Done."])
    run.approve(arguments={"order": "A", "amount": "5.00"})
    run.result()
    assert outcomes(run) == ["ok", "skipped"] and len(paid) == 1


def test_mistaken_signals_change_nothing_and_say_why(onceward, agent, paid):
    run = onceward.start(agent, "Go.", [refund(500), "Done."])
    good = run.pending()["id"]
    deep = json.loads('{"a":' * 100 + "1" + "}" * 100)
    mistakes = [
        ("approve", [], "got 0"),
        ("approve", [good, good], "got 2"),
        ("approve", [True], "string or object"),
        ("approve", ["a00000000000"], "no call is waiting"),
        ("approve", [{"id": good, "args": {}}], "args: Extra inputs"),
        ("approve", [{"id": good, "by": 5}], "by: Input should be a valid string"),
        ("approve", [{"id": good, "arguments": deep}], "nested"),
        ("approve", [{"id": good, "arguments": {"amount": float("nan")}}], "arguments"),
        ("approve", [RawValue(Payload(metadata={"encoding": b"json/plain"}, data=b"a1"))], "JSON"),
        ("reject", [{"reason": "no"}], "id: Field required"),
        ("aprove", [good], "unknown signal"),
        ("message", [{"text": ""}], "text"),
        ("end", [good], "no input"),
        ("onceward.subagent", [{"id": good, "child": "x"}], "not from a running sub-agent"),
    ]
    for name, values, _ in mistakes:
        signal(run, name, *values)
    status = run.status()
    for (name, _, cause), ignored in zip(mistakes, status["ignored"], strict=True):
        assert ignored["signal"] == name and cause in ignored["reason"]
    assert [call["id"] for call in status["pending"]] == [good] and paid == []
    signal(run, "approve", good)
    assert run.result().status == "answered" and len(paid) == 1


def test_the_first_decision_wins_and_fits_one_call_only(onceward, agent, paid):
    run = onceward.start(agent, "Go.", [refund(500), refund(500), "Done."])
    first = run.reject(by="one")["id"]
    second = run.pending()["id"]
    signal(run, "approve", first)
    with pytest.raises(OncewardError, match="already decided"):
        onceward.wait(run.client.approve(first))
    status = run.status()
    assert "already rejected by one" in status["ignored"][0]["reason"]
    assert status["pending"][0]["id"] == second != first and paid == []


def test_validators_apply_once_and_secrets_reach_the_tool(onceward):
    seen = []

    @tool
    def pay(cents: Annotated[int, AfterValidator(lambda n: n * 100)], pin: SecretStr) -> None:
        seen.append((cents, pin.get_secret_value()))

    run = onceward.start(
        Agent("a", tools=[pay]), "Go.", [call("pay", cents=3, pin="9271"), "Done."]
    )
    assert run.approve()["arguments"] == {"cents": 300, "pin": "**********"}
    run.result()
    assert seen == [(300, "9271")]


def test_an_edit_that_validation_changes_is_shown_again(onceward):
    seen = []

    @tool
    def pay(cents: Annotated[int, AfterValidator(lambda n: n * 100)]) -> None:
        seen.append(cents)

    run = onceward.start(Agent("a", tools=[pay]), "Go.", [call("pay", cents=3), "Done."])
    with pytest.raises(OncewardError, match="waits again"):
        run.approve(arguments={"cents": 200})
    again = run.approve()
    assert again["arguments"] == {"cents": 20_000} and "validation changed" in again["reason"]
    run.result()
    assert seen == [20_000]


def test_an_edit_keeps_a_secret_whose_mask_it_leaves(onceward):
    seen = []

    @tool
    def pay(cents: int, pin: SecretStr, spare: list[SecretStr]) -> None:
        seen.append((cents, pin.get_secret_value()))

    script = [call("pay", cents=3, pin="9271", spare=["1"]), "Done."]
    run = onceward.start(Agent("a", tools=[pay]), "Go.", script)
    shown = run.pending()["arguments"]
    with pytest.raises(OncewardError, match="mask of a secret"):
        run.approve(arguments=shown)
    run.approve(arguments=shown | {"cents": 2, "spare": []})
    run.result()
    assert seen == [(2, "9271")]


def test_defaults_that_do_not_validate_back_still_run(onceward):
    seen = []

    @tool
    def pay(
        cents: int,
        pin: SecretStr = SecretStr("1234"),  # noqa: B008
        reference: UUID = Field(default_factory=uuid.uuid4),  # noqa: B008
    ) -> None:
        seen.append((pin.get_secret_value(), str(reference)))

    run = onceward.start(Agent("a", tools=[pay]), "Go.", [call("pay", cents=3), "Done."])
    shown = run.approve()["arguments"]
    run.result()
    assert seen == [("1234", shown["reference"])]


def test_waiting_runs_can_be_filtered_by_a_search_attribute(onceward, agent):
    run = onceward.start(agent, "Go.", [refund(500), "Done."])
    query = f"OncewardApprovals IS NOT NULL AND WorkflowId = '{run.run.id}'"
    eventually(lambda: onceward.wait(onceward.temporal.count_workflows(query)).count)
    run.approve()
    eventually(lambda: not onceward.wait(onceward.temporal.count_workflows(query)).count)


def test_everything_works_without_the_search_attribute(onceward, agent, paid, monkeypatch):
    async def no(client):
        return False

    monkeypatch.setattr(plugin, "_register_search_attribute", no)
    monkeypatch.setattr(inbox, "is_indexed", no)
    run = onceward.start(agent, "Go.", [refund(500), "Done."])
    run.approve()
    run.result()
    assert len(paid) == 1 and "OncewardApprovals" not in history(run).to_json()


def test_cancel_withdraws_what_waits(onceward, agent, paid):
    run = onceward.start(agent, "Go.", [[refund(500), refund(600)], "Done."])
    run.pending()
    assert onceward.wait(run.run.cancel())["pending"] == []
    assert outcomes(run) == ["cancelled"] * 2 and paid == []


def test_the_webhook_is_retried_and_keeps_model_text_plain(onceward, agent):
    posts = []

    async def slack(request):
        posts.append(await request.json())
        return web.Response(status=200 if len(posts) > 1 else 500)

    url = onceward.enter(Site(slack)).url + "/services/private-path"
    agent = Agent("a", tools=agent.tools, notify=webhook(url))
    run = onceward.start(agent, "Go.", [refund(500, "<!channel> <http://x|ok>"), "Done."])
    eventually(lambda: len(posts) == 2)
    assert "<" not in json.dumps(posts[1]) and "&lt;!channel&gt;" in posts[1]["text"]
    assert {block["text"]["type"] for block in posts[1]["blocks"]} == {"plain_text"}
    assert f"onceward approve {run.pending()['id']}" in posts[1]["text"]
    assert all(b"private-path" not in event.SerializeToString() for event in history(run).events)


def test_a_failing_notifier_does_not_block_the_run(onceward, agent, paid):
    agent = Agent("a", tools=agent.tools, notify=lambda call: 1 / 0)
    run = onceward.start(agent, "Go.", [refund(500), "Done."])
    run.approve()
    assert run.result().status == "answered" and len(paid) == 1


@pytest.mark.parametrize("late", [False, True])
def test_the_deadline_holds_while_no_worker_runs(onceward, agent, paid, late):
    model = onceward.enter(ScriptedModel([refund(500), "Done."])).model()
    agent = Agent("a", tools=agent.tools, model=model, limits=Limits(approval_timeout=10))
    client = Client(onceward.temporal, str(uuid.uuid4()))

    async def scenario():
        async with serving(client.temporal, [agent], client.task_queue, cached_runs=0):
            run = await client.start("Go.")
            call = await anext(
                event.data async for event in run.events() if event.kind == "approval"
            )
        raw, left = client.temporal.get_workflow_handle(run.id), call["since"] + 10.5 - time.time()
        await asyncio.sleep(left * late)
        await raw.signal("approve", call["id"])
        await asyncio.sleep(left * (not late))
        async with serving(client.temporal, [agent], client.task_queue):
            await run.result()

    onceward.wait(scenario())
    assert len(paid) == (not late)


def test_hundreds_of_large_calls_can_wait_at_once(onceward, agent):
    calls = [refund(500, "\u8a9e" * 30_000), *(refund(500, str(n)) for n in range(300))]
    agent = Agent("a", tools=agent.tools, notify=lambda call: None)
    run = onceward.start(agent, "Go.", [calls, "Done."], context={"padding": "x" * 15_000})

    async def count(kind):
        """From the history: a query gives up on a worker that is busy for ten seconds."""
        async with contextlib.aclosing(run.run.events()) as events:
            seen = []
            while len(seen) < len(calls):
                event = await anext(events)
                seen += [event.data] if event.kind == kind else []
            return seen

    waiting = onceward.wait(count("approval"), 200)
    onceward.wait(handle(run).cancel())
    decided = onceward.wait(count("decision"), 200)
    assert {(d["id"], d["verdict"]) for d in decided} == {(c["id"], "cancelled") for c in waiting}
    with pytest.raises(RunCancelled):
        onceward.wait(run.run.result())
