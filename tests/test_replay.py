"""Saved histories stand for runs in flight: every release must replay all of them."""

import json
import os

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from onceward import Agent, Limits, OncewardPlugin, tool
from onceward.core.state import State
from onceward.testing import call
from tests.models.wire import error, in_turn
from tests.support import ROOT, history, reset_scenario, signal

FOLDER = ROOT / "tests" / "histories"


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


def waiting_for_approval(kit):
    run = kit.start(
        AGENT, "Go.", [[call("look"), call("quick")], [call("pay"), call("mail")]], user="u"
    )
    run.approve("pay")
    run.until(lambda _: run.calls[2]["outcome"] == "ok")
    return run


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


def expiry_and_reconcile(kit):
    run = kit.start(AGENT, "Go.", [call("pay"), call("ticket", n=-1), "."], approval_timeout=0.1)
    run.result()
    return run


def cancelled(kit):
    run = waiting_for_approval(kit)
    kit.wait(run.run.cancel())
    return run


def reset(kit):
    run = kit.start(AGENT, "Go.", [call("mail"), "."])
    run.approve()
    kit.wait(run.run.result())
    run = reset_scenario(run, 2)
    run.until(lambda status: "reset" in str(status["pending"]))
    return run


def reopened_chat(kit):
    script = in_turn(
        error(401, "no"), *[error(503, "busy")] * 3, error(400, "maximum context length"), "Hi."
    )
    run = kit.start(AGENT, "Go.", script, chat=True)
    run.until(lambda status: status["state"] == "done")
    run.send("Again.")
    run.result()
    return run


def subagent(kit):
    run = kit.start(
        AGENT,
        "Go.",
        {"a": [call("helper", request="Do."), call("pay")], "helper": [call("mail"), "."]},
    )
    signal(run, "approve", run.pending()["id"])
    run.pending("pay")
    return run


def child(kit):
    run = subagent(kit)
    run.run = run.client.get(run.calls[0]["subagent"])
    return run


def limiter(kit):
    run = waiting_for_approval(kit)
    query = f"WorkflowType = 'OncewardRateLimiter' AND TaskQueue = '{run.client.task_queue}'"
    run.run = run.client.get(kit.wait(anext(kit.temporal.list_workflows(query))).id)
    return run


PATHS = [waiting_for_approval, decisions, expiry_and_reconcile, cancelled, reset, reopened_chat]
PATHS += [subagent, child, limiter]


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.__name__)
def test_a_saved_history_replays(onceward, path):
    file = FOLDER / f"{path.__name__}.json"
    if os.environ.get("SAVE_HISTORIES") and not file.exists():
        saved = history(path(onceward))
        file.write_text(anonymous(saved.to_json_dict()))
    data = json.loads(file.read_text())
    saved = WorkflowHistory.from_json(
        data["events"][0]["workflowExecutionStartedEventAttributes"]["workflowId"], data
    )

    async def replay():
        await Replayer(workflows=[], plugins=[OncewardPlugin()]).replay_workflow(saved)

    onceward.wait(replay())


def anonymous(saved):
    """Without this machine's name and paths."""

    def scrub(value):
        if isinstance(value, dict):
            value = value | ({"name": "sticky"} if "normalName" in value else {})
            return {k: scrub(v) for k, v in value.items() if k not in ("identity", "stackTrace")}
        return [scrub(item) for item in value] if isinstance(value, list) else value

    return json.dumps(scrub(saved), separators=(",", ":")) + "\n"


def test_a_saved_conversation_opens_whole():
    started = WorkflowHistory.from_json(
        "saved", (FOLDER / "reopened_chat.json").read_text()
    ).events[0]
    saved = json.loads(started.workflow_execution_started_event_attributes.input.payloads[0].data)[
        "resume"
    ]
    assert saved.items() <= json.loads(json.dumps(State.load(saved).dump())).items()
