import asyncio

import pytest

from onceward import Agent, Limits, ToolContext, tool
from onceward.testing import call
from tests.support import eventually, handle, observations, outcomes, reset_scenario, signal

ASK = call("helper", request="Do it.")


@pytest.fixture
def sent():
    return []


@pytest.fixture
def family(sent):
    def family(limits=None, **options):
        @tool(**{"approval": False, **options})
        async def mail(ctx: ToolContext, to: str) -> str:
            sent.append(ctx.idempotency_key)
            if to == "lost":
                raise OSError
            await asyncio.sleep(2 if to == "slow" else 0)
            return "sent"

        @tool(effect="read", untrusted=True)
        def browse() -> str:
            return "a page"

        helper = Agent("helper", tools=[mail, browse])
        return Agent("boss", tools=[helper.as_tool(), mail, browse], limits=limits or Limits())

    return family


def test_its_answer_spending_and_calls_are_the_parent_s(onceward, family, sent):
    scripts = {
        "boss": [ASK, call("mail", to="b"), "Done."],
        "helper": [call("mail", to="a"), "x" * 50_000],
    }
    run = onceward.start(family(), "Go.", scripts)
    assert run.result().usage.steps == 5 and len(set(sent)) == 2
    assert "50,000 characters" in observations(run)[0]
    assert [(c["tool"], c["run"] == run.run.id) for c in run.calls] == [
        ("helper", True),
        ("mail", False),
        ("mail", True),
    ]


@pytest.mark.parametrize("through_parent", [False, True])
def test_its_approvals_are_in_the_same_inbox_and_in_the_parent_s_status(
    onceward, family, sent, through_parent
):
    run = onceward.start(
        family(approval=True),
        "Go.",
        {"boss": [ASK, "Done."], "helper": [call("mail", to="a"), "."]},
    )
    waiting = run.pending()["id"]
    eventually(lambda: [c["id"] for c in onceward.wait(run.client.approvals())].count(waiting) == 1)
    signal(run, "approve", waiting) if through_parent else run.approve()
    assert run.result().answer == "Done." and len(sent) == 1 and run.status()["ignored"] == []


def test_it_cannot_outspend_its_parent(onceward, family):
    endless = {"boss": [ASK, "Done."], "helper": lambda r: call("mail", to=str(len(r["messages"])))}
    result = onceward.start(family(Limits(max_tokens=1000)), "Go.", endless).result()
    assert (
        result.status == "limit_reached"
        and 1000 <= result.usage.input_tokens + result.usage.output_tokens < 1500
    )


@pytest.mark.parametrize(
    "cause, reason", [(call("browse"), "untrusted"), (call("mail", to="lost"), "unknown")]
)
@pytest.mark.parametrize("downwards", [False, True])
def test_doubt_passes_both_ways(onceward, family, cause, reason, downwards):
    mail = call("mail", to="b")
    scripts = (
        {"boss": [cause, ASK, "."], "helper": [mail, "."]}
        if downwards
        else {"boss": [ASK, mail, "."], "helper": [cause, "."]}
    )
    run = onceward.start(family(), "Go.", scripts)
    assert reason in run.reject()["reason"]
    assert len(run.result().unknown_effects) == (reason == "unknown")


def test_cancel_reaches_it_and_waits_for_its_write(onceward, family, sent):
    scripts = {"boss": [ASK, "."], "helper": [call("mail", to="slow"), call("mail", to="b"), "."]}
    run = onceward.start(family(), "Go.", scripts)
    eventually(lambda: sent)
    status = onceward.wait(run.run.cancel())
    assert "cancelled" in status["error"] and status["unknown_effects"] == []
    assert outcomes(run) == ["error", "ok"] and len(sent) == 1


def test_a_reset_of_the_parent_does_not_repeat_its_write(onceward, family, sent):
    run = onceward.start(
        family(), "Go.", {"boss": [ASK, "."], "helper": [call("mail", to="a"), "."]}
    )
    onceward.wait(run.run.result())
    run = reset_scenario(run, 1)
    assert run.result().unknown_effects == [] and len(sent) == 1
    assert [(c["tool"], c["outcome"], "recorded" in c) for c in run.calls] == [
        ("helper", "ok", False),
        ("mail", "ok", True),
    ]


def test_a_parent_terminated_in_mid_delegation_does_not_repeat_its_write(onceward, family, sent):
    run = onceward.start(
        family(), "Go.", {"boss": [ASK, ASK, "."], "helper": [call("mail", to="slow"), "."]}
    )
    eventually(lambda: sent)
    onceward.wait(handle(run).terminate())
    run.send("Again.")
    assert "may duplicate" in run.pending()["reason"] and len(sent) == 1


def test_depth_is_bounded(onceward):
    agent, scripts = Agent("level6"), {}
    for level in reversed(range(6)):
        agent = Agent(f"level{level}", tools=[agent.as_tool("helper")])
        scripts[agent.name] = [ASK, "."]
    run = onceward.start(agent, "Go.", scripts)
    run.result()
    assert outcomes(run) == ["ok"] * 4 + ["invalid"]
