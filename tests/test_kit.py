"""`onceward.testing` as a user would use it, on the example agent."""

import pytest

from examples import support
from onceward import Agent, tool
from onceward.testing import call

SCRIPT = [
    call("get_order", order_id="A-1002"),
    call("refund", order_id="A-1002", amount=649),
    call("create_ticket", subject="Broken"),
    call("send_email", to="customer@example.com", subject="Refund", body="Done."),
    "Refunded.",
]


def landed():
    with support.store() as db:
        tables = ("refunds", "tickets", "outbox")
        return [name for name in tables for _ in db.execute(f"SELECT 1 FROM {name}")]


def test_the_support_agent_is_crash_safe(onceward):
    result = onceward.assert_crash_safe(support.agent, "Refund A-1002.", SCRIPT, effects=landed)
    assert landed() == ["refunds", "tickets", "outbox"]
    assert [effect["tool"] for effect in result.unknown_effects] == ["send_email"]


@pytest.mark.parametrize("claim", [{"effect": "idempotent"}, {"reconcile": lambda: None}])
def test_a_tool_that_breaks_its_promise_is_caught(onceward, claim):
    charges = []

    @tool(**claim)
    def charge() -> None:
        charges.append(1)

    with pytest.raises(AssertionError, match="repeated after a crash: charge"):
        onceward.assert_crash_safe(
            Agent("a", tools=[charge]), "Go.", [call("charge"), "."], effects=lambda: charges
        )


def test_a_scenario_without_writes_proves_nothing(onceward):
    with pytest.raises(AssertionError, match="no write"):
        onceward.assert_crash_safe(support.agent, "Hi.", ["Hello."], effects=landed)
