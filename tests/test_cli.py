import asyncio
import json
import os
import pty
import re
import select
import signal
import socket
import sys

import pytest

from onceward.runtime.devserver import find_binary, free_port
from onceward.testing import call
from tests.models.wire import chat, error
from tests.support import ROOT, eventually
from tests.test_chat import parrot

HOSTILE = "x\x1b[2J\x1b]0;t\x07[bold]\u202e`$(id)`"
MAIL = [call("gated_mail", item=HOSTILE), f"Sent {HOSTILE}"]


@pytest.fixture
def serve(onceward, processes, ledger):
    def serve(script):
        processes.model(onceward, script)
        processes.env["LEDGER_URL"] = ledger.url
        return processes.worker()

    return serve


def is_plain(text):
    return not re.search("[\x00-\x08\x0b\x0c\x0e-\x1f\u202e]", text)


class Terminal:
    def __init__(self, processes, *arguments):
        self.screen, (self.fd, theirs) = "", pty.openpty()
        self.process = processes.launch(*arguments, stdin=theirs, stdout=theirs, stderr=theirs)
        self.seen = 0

    def expect(self, text, answer=None):
        def appeared():
            while select.select([self.fd], [], [], 0)[0]:
                self.screen += os.read(self.fd, 65536).decode()
            return text in self.screen[self.seen :]

        eventually(appeared)
        self.seen = self.screen.index(text, self.seen) + len(text)
        if answer is not None:
            os.write(self.fd, answer.encode())


def test_a_run_needs_nothing_but_the_temporal_cli(processes, serve, ledger):
    serve(MAIL)

    def temporal(verb, *arguments):
        command = [
            asyncio.run(find_binary()),
            "workflow",
            verb,
            "-w",
            processes.task_queue,
            *arguments,
        ]
        done = processes.run(*command, "-o", "json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout or "null") if verb != "signal" else None

    temporal(
        "start", "--type", "AgentWorkflow", "-t", processes.task_queue, "--input", '"Mail it."'
    )
    [pending] = eventually(
        lambda: temporal("query", "--type", "status")["queryResult"][0]["pending"]
    )
    temporal("signal", "--name", "approve", "--input", json.dumps(pending["id"]))
    result = temporal("result")["result"]
    assert set(result) == {"status", "answer", "usage", "unknown_effects"}
    assert result["status"] == "answered" and len(ledger.deliveries) == 1


def test_run_inspect_and_approve_from_another_terminal(processes, serve, ledger):
    worker = serve(MAIL)
    name = processes.task_queue
    running = processes.launch("run", "Mail it.", "--id", name)
    approval = eventually(lambda: re.search(r"onceward approve (\w+)", running.log()))[1]
    shown = [processes.cli(*command).stdout for command in (["status", name], ["approvals"])]
    assert all(approval in text and json.dumps(HOSTILE) in text for text in shown)
    rows = json.loads(processes.cli("list", "--json", "--limit", "1000").stdout)
    assert [row["state"] for row in rows if row["id"] == name] == ["waiting_approval"]
    invalid = processes.cli("approve", approval, "--arguments", "{}")
    assert invalid.returncode == 1 and "item: Field required" in invalid.stderr
    assert processes.cli("approve", approval, "--by", "ops").returncode == 0
    assert running.wait(30) == 0 and f"/workflows/{name}" in running.log()
    assert running.log().count("Sent x") == 1
    late = processes.cli("reject", approval)
    assert late.returncode == 1 and "already decided" in late.stderr
    worker.kill()
    audit = processes.cli("audit", name).stdout
    assert "approved by ops" in audit and ledger.deliveries[0]["key"] in audit
    assert all(map(is_plain, [*shown, running.log(), audit]))
    entries = json.loads(processes.cli("audit", name, "--json").stdout)
    assert [entry["type"] for entry in entries] == ["message", "model", "tool", "model"]
    assert (
        entries[1]["output_tokens"] == 10
        and entries[2]["attempts"] == 1
        and entries[2]["latency_ms"]
    )


def test_approving_and_editing_at_a_terminal(processes, serve, ledger):
    serve([[call("gated_mail", item=item) for item in "abc"], "All done."])
    terminal = Terminal(processes, "run", "Mail them.")
    for answer in ["", "y", "n not that one", 'e {"item": "z"}']:
        terminal.expect("Approve?", f"{answer}\n")
    terminal.expect("(answered")
    assert terminal.process.wait(30) == 0 and terminal.screen.count("All done.") == 1
    assert [delivery["item"] for delivery in ledger.deliveries] == ["a", "z"]


def test_a_chat_is_resumed_after_its_terminal_closes(processes, serve):
    serve(
        lambda r: (
            call("gated_mail", item="a") if r["messages"][-1]["content"] == "mail" else parrot(r)
        )
    )
    first = Terminal(processes, "chat", "--id", processes.task_queue)
    first.expect("> ", "one\n")
    first.expect("Heard one")
    first.expect("> ", "mail\n")
    first.expect("Approve?")
    first.process.kill()
    second = Terminal(processes, "chat", processes.task_queue)
    second.expect("Approve?", "y\n")
    second.expect("Heard one|mail")
    second.expect("> ", "/end\n")
    assert second.process.wait(30) == 0
    assert (
        processes.cli("send", processes.task_queue, "-", input="late").stdout
        == "Heard one|mail|late\n"
    )


def test_cancel_shows_what_happened(processes, serve):
    serve([call("mail", item="sent"), call("gated_mail", item="held")])
    name = processes.cli("run", "--detach", "Go.").stdout.strip()
    eventually(lambda: "waiting_approval" in processes.cli("status", name).stdout)
    shown = processes.cli("cancel", name).stdout
    assert re.search(r"was cancelled.*sent.*ok: delivered.*held.*cancelled", shown, re.DOTALL)


def test_a_start_that_is_sent_again_says_so(processes, serve, ledger):
    serve([call("mail", item="a"), "Sent."])
    name = ["--id", processes.task_queue]
    first, again, other = (processes.cli("run", text, *name) for text in ("Go.", "Go.", "No."))
    assert first.stdout == again.stdout == "Sent.\n" and len(ledger.deliveries) == 1
    assert "not started again" in again.stderr and "not started again" not in first.stderr
    assert other.returncode == 1 and "`send`" in other.stderr


def test_exit_codes(processes, serve):
    replies = {"fine": "Yes.", "no": chat(refusal="No."), "broken": error(404, "no such model")}
    serve(lambda request: replies[request["messages"][0]["content"]])
    done = [processes.cli(prompt) for prompt in replies]
    assert [(run.returncode, run.stdout) for run in done] == [(0, "Yes.\n"), (3, "No.\n"), (1, "")]
    assert "no such model" in done[2].stderr


@pytest.mark.parametrize(
    "arguments, environment, code, cause",
    [
        (["run", "Hi."], {}, 1, "No worker polls"),
        (["run", "Hi."], {"TEMPORAL_ADDRESS": "127.0.0.1:1"}, 1, "No Temporal server answers"),
        (["run", " "], {}, 2, "it is empty"),
        (["worker"], {}, 2, "Set OPENAI_API_KEY"),
        (["worker"], {"OPENAI_BASE_URL": "http://127.0.0.1:80x"}, 2, "OPENAI_BASE_URL is wrong"),
        (["worker", "--app", "nowhere:agent"], {}, 2, "No module named 'nowhere'"),
        (["worker", "--app", "tests.apps:agnt"], {}, 2, "Try --app tests.apps:agent"),
        (["status", "nothing"], {}, 1, "No such run"),
        (["list"], {"TEMPORAL_NAMESPACE": "absent"}, 1, "absent"),
    ],
)
def test_a_problem_is_one_line(processes, arguments, environment, code, cause):
    processes.env |= environment
    done = processes.cli(*arguments)
    assert (done.returncode, done.stderr.count("\n")) == (code, 1) and cause in done.stderr, (
        done.stderr
    )


def test_a_mistyped_command_is_not_a_prompt(processes):
    done = processes.cli("aprovals")
    assert done.returncode == 2 and "Did you mean approvals" in done.stderr


def test_tools_lists_health_and_fails_if_one_is_unhealthy(processes):
    (processes.folder / "mine.py").write_text(
        "from onceward import Agent, tool\n"
        "@tool(version=3, health=lambda: 1 / 0)\n"
        "def pay(amount: int): ...\n"
        "agent = Agent('a', tools=[pay])\n"
    )
    done = processes.cli("tools", "--app", "mine.py:agent")
    assert done.returncode == 1
    assert all(
        part in done.stdout for part in ("version 3, once, approval: always", "unhealthy", "amount")
    )
    assert processes.cli("tools", "--app", "examples.research:agent", "--json").returncode == 0


def test_the_demo_ends_with_one_refund(processes):
    done = processes.cli("demo")
    assert done.returncode == 0, done.stderr
    assert "1 refund(s), from 2 request(s)" in done.stdout
    assert all(
        part in done.stderr for part in ("scripted", "the demo approves", "Killed the worker")
    )


def test_the_embedded_server_keeps_a_run_across_ctrl_c(onceward, processes, ledger):
    port = free_port()  # In place of 7233, where the developer's own server may be.
    shim = (
        f"from onceward.runtime import connection as c; c.USUAL_PORT = {port}; "
        f"c.USUAL_ADDRESS = '127.0.0.1:{port}'; from onceward.cli import main; main()"
    )
    processes.model(onceward, [call("mail", item="a"), call("gated_mail", item="b"), "Done."])
    processes.env |= {
        "LEDGER_URL": ledger.url,
        "ONCEWARD_APP": "tests.apps:agent",
        "TOOL_TIMEOUT": "20",
    }
    del processes.env["TEMPORAL_ADDRESS"]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    assert (
        "onceward worker"
        in processes.run(sys.executable, "-c", shim, "run", "--detach", "Go.").stderr
    )
    ledger.reply_delay = 2
    running = processes.spawn(
        sys.executable, "-c", shim, "run", "Go.", "--id", "r", start_new_session=True
    )
    eventually(lambda: ledger.deliveries)
    os.killpg(running.pid, signal.SIGINT)
    assert (
        running.wait(40) == 130
        and "embedded Temporal server" in running.log()
        and not is_listening()
    )
    worker = processes.spawn(sys.executable, "-c", shim, "worker")
    eventually(lambda: "worker ready" in worker.log())

    def status():
        return json.loads(processes.run(sys.executable, "-c", shim, "status", "r", "--json").stdout)

    eventually(lambda: status()["pending"])
    assert status()["unknown_effects"] == [] and len(ledger.deliveries) == 1
    worker.kill()
    eventually(lambda: not is_listening())


def test_worker_py_is_the_worker_command(processes):
    assert "onceward worker" in processes.run(sys.executable, ROOT / "worker.py", "--help").stdout
