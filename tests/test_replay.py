"""Saved histories stand for runs in flight: every release must replay all of them."""

import base64
import contextlib
import json
import os
import re

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from onceward import OncewardPlugin
from onceward.core.state import State
from onceward.runtime.devserver import DevServer
from onceward.testing import Kit
from onceward.workflows.agent import AgentWorkflow
from onceward.workflows.limiter import RateLimiter
from tests.stored.paths import PATHS
from tests.support import ROOT, history

FOLDER = ROOT / "tests" / "histories"
FILES = sorted(FOLDER.glob("*.json"))


def replay(kit, file, **options):
    data = json.loads(file.read_text())
    saved = WorkflowHistory.from_json(
        data["events"][0]["workflowExecutionStartedEventAttributes"]["workflowId"], data
    )

    async def work():
        await Replayer(
            **options or {"workflows": [], "plugins": [OncewardPlugin()]}
        ).replay_workflow(saved)

    kit.wait(work())


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_saved_history_replays(onceward, file):
    replay(onceward, file)


@pytest.mark.parametrize("name", ["decisions", "subagent", "reset", "limiter"])
def test_the_workflows_pass_the_sandbox_without_being_shared(onceward, name):
    runner = SandboxedWorkflowRunner(
        SandboxRestrictions.default.with_passthrough_modules("onceward.core")
    )
    workflows = [AgentWorkflow, RateLimiter]
    replay(onceward, FOLDER / f"{name}.json", workflows=workflows, workflow_runner=runner)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.__name__)
def test_a_path_has_a_saved_history(onceward, onceward_portal, path):
    first = FOLDER / f"{path.__name__}.json"
    if os.environ.get("SAVE_HISTORIES") and not first.exists():
        for suffix, saved in record(onceward, onceward_portal, path).items():
            file = first.with_stem(first.stem + suffix)
            with file.open("x") as new:
                new.write(anonymous(saved.to_json_dict()))
            replay(onceward, file)
    assert first.exists(), "run `make histories`"


def record(kit, portal, path):
    with contextlib.ExitStack() as stack:
        if hasattr(path, "server_config"):
            server = DevServer(config=path.server_config)
            stack.enter_context(portal.wrap_async_context_manager(server))
            kit = stack.enter_context(Kit(portal, server.address))
        made = path(kit)
        return made if isinstance(made, dict) else {"": history(made)}


def anonymous(saved):
    """Without this machine's name and paths."""

    def scrub(value):
        if isinstance(value, dict):
            value = value | ({"name": "sticky"} if "normalName" in value else {})
            return {k: scrub(v) for k, v in value.items() if k not in ("identity", "stackTrace")}
        return [scrub(item) for item in value] if isinstance(value, list) else value

    return json.dumps(scrub(saved), separators=(",", ":")) + "\n"


def test_no_saved_history_names_a_machine():
    for file in FILES:
        text = file.read_text()
        payloads = [base64.b64decode(data) for data in re.findall(r'"data":"([^"]*)"', text)]
        for part in [text.encode(), *payloads]:
            assert not re.search(rb"\d@\w|\w/\w+\.py|/(home|root|tmp|Users)/", part), file.name


def test_a_saved_conversation_opens_whole():
    started = WorkflowHistory.from_json(
        "saved", (FOLDER / "reopened_chat.json").read_text()
    ).events[0]
    saved = json.loads(started.workflow_execution_started_event_attributes.input.payloads[0].data)[
        "resume"
    ]
    state = json.loads(json.dumps(State.load(saved, "saved").dump()))
    assert (state["format"], state["execution"]) == (2, saved["run"])
    assert state["journal"]["scope"] == saved["ledger"]["scope"]
    assert [{"text": q["text"], "id": q["id"]} for q in state["inbox"]] == saved["inbox"]
    for name in ("caller", "chat", "transcript", "receipts", "usage"):
        assert state[name] == saved[name]
