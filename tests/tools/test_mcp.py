import os
import signal
import sys
from pathlib import Path

import pytest

from onceward import Agent, OncewardError
from onceward.runtime.devserver import free_port
from onceward.testing import call
from onceward.tools import MCP
from tests.support import eventually, observations, outcomes

OPTIONS = {"process_id": {"effect": "read"}, "notes.add": {"timeout": 10}}


@pytest.fixture
def command(tmp_path):
    return [sys.executable, str(Path(__file__).with_name("mcp_server.py")), str(tmp_path / "notes")]


def notes(command):
    return [line.split() for line in Path(command[2]).read_text().splitlines()]


def test_tools_are_gated_writes_whatever_the_server_hints(onceward, command):
    tools = onceward.enter(MCP(command, prefix="n.").open())
    assert [(t.name, t.effect, t.approval, t.untrusted) for t in tools] == [
        ("n.notes.add", "once", True, True),
        ("n.process_id", "once", True, True),
    ]


def test_stdio_server_that_dies_is_restarted_and_no_write_is_resent(onceward, command):
    script = [call("process_id"), *(call("notes_add", text=text) for text in ("a", "die", "raise"))]
    run = onceward.start(
        Agent("a", tools=[MCP(command, options=OPTIONS)]), "Go.", [*script, "Done."]
    )
    run.pending()
    os.kill(int(observations(run)[0]), signal.SIGKILL)
    for _ in range(3):
        run.approve()
    assert len(run.result().unknown_effects) == 2
    assert outcomes(run) == ["ok", "ok", "unknown", "unknown"]
    assert notes(command) == [[c["arguments"]["text"], c["key"]] for c in run.calls[1:]]


def test_http_server_that_dies_is_reconnected_and_no_write_is_resent(onceward, command, processes):
    port = free_port()

    def start():
        server = processes.spawn(*command, str(port))
        eventually(lambda: "running on" in server.log())

    start()
    agent = Agent("a", tools=[MCP(f"http://127.0.0.1:{port}/mcp", options=OPTIONS)])
    run = onceward.start(
        agent, "Go.", [call("notes_add", text="die"), call("notes_add", text="b"), "."]
    )
    run.approve()
    run.pending()
    start()
    run.approve()
    run.result()
    assert outcomes(run) == ["unknown", "ok"] and [text for text, _ in notes(command)] == [
        "die",
        "b",
    ]


def test_start_up_errors_name_the_cause(onceward, command):
    for server, cause in [
        (MCP(["no-such-program"]), "no-such-program is down"),
        (MCP(command, options={"typo": {}}), "no tool typo. It has: notes.add"),
    ]:
        with pytest.raises(OncewardError, match=cause):
            onceward.start(Agent("a", tools=[server]), "Go.", [])
