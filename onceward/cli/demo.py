"""`onceward demo`: a worker is killed just after a refund lands, and there is still one refund."""

import asyncio
import contextlib
import os
import secrets
import sqlite3
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onceward.cli import FAILED, NO_FULL_ANSWER, demo_app, hosting, output
from onceward.cli.demo_app import ledger
from onceward.cli.keyboard import Keyboard
from onceward.cli.output import out, say
from onceward.cli.watch import Watcher
from onceward.client import Client
from onceward.core.errors import OncewardError
from onceward.runtime import connection
from onceward.runtime.settings import Settings
from onceward.testing.scripted import ScriptedModel, call

PROMPT = "The kettle from my order A-1001 arrived broken. Please refund the 49.90 that I paid."


def _script(request: dict[str, Any]) -> Any:
    results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
    if not results:
        return call("get_order", order_id="A-1001")
    if len(results) == 1:
        return call("refund", order_id="A-1001", amount="49.90")
    return f"I am sorry about the kettle. {results[-1]}"


class _Workers:
    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        self._log, self._environment = folder / "worker.log", environment
        self.process: subprocess.Popen[bytes] | None = None

    async def start(self) -> None:
        command = [
            sys.executable,
            "-m",
            "onceward",
            "worker",
            "--app",
            f"{demo_app.__name__}:agent",
        ]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        while "worker ready" not in (text := self._log.read_text(errors="replace")):
            if self.process.poll() is not None:
                raise OncewardError(f"The demo's worker did not start: {text[-500:]}")
            await asyncio.sleep(0.05)
        say(f"Worker {self.process.pid} is polling.")

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    async def crash_after_refund(self) -> None:
        while not ledger("SELECT 1 FROM refunds"):
            await asyncio.sleep(0.02)
        self.kill()
        say("The refund has landed. Killed the worker (SIGKILL) before it could report that.")
        await self.start()


class _Unattended(Watcher):
    def offer(self, call: Mapping[str, Any]) -> None:
        say(f"Waiting for approval: {output.pending_block(call)}")
        if ledger("SELECT 1 FROM refunds"):
            say("The order has had its refund, so the demo rejects this one.")
            reason = "The refund is already done. Tell the customer so."
            decision = self.client.reject(call["id"], by="the demo", reason=reason)
        else:
            say("Nobody is being asked, so the demo approves.")
            decision = self.client.approve(call["id"], by="the demo")
        self._deciding = asyncio.create_task(decision)


async def demo_command(args: Namespace, settings: Settings) -> int:
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ[demo_app.LEDGER_VARIABLE] = str(folder / "ledger.sqlite")
        with contextlib.closing(sqlite3.connect(folder / "ledger.sqlite")) as db:
            db.executescript(demo_app.SCHEMA)
        temporal, _ = await stack.enter_async_context(hosting.server(settings))
        client = Client(temporal, f"onceward-demo-{secrets.token_hex(4)}")
        environment = os.environ | {
            "ONCEWARD_TASK_QUEUE": client.task_queue,
            "ONCEWARD_METRICS": "",
        }
        if os.environ.get("OPENAI_API_KEY") or os.environ.get("OPENAI_BASE_URL"):
            say(f"Using the model {settings.model}.")
        else:
            say("The model is scripted. Set OPENAI_API_KEY or OPENAI_BASE_URL to use a real one.")
            model = await stack.enter_async_context(ScriptedModel(_script))
            environment |= {"OPENAI_BASE_URL": model.url, "ONCEWARD_MODEL": "scripted"}
        workers = _Workers(folder, environment)
        stack.callback(workers.kill)
        await workers.start()
        stack.callback(asyncio.create_task(workers.crash_after_refund()).cancel)

        run = await client.start(PROMPT, stream=True)
        say(f"Run {run.id}  {connection.ui_link(temporal, settings, run.id) or ''}\n> {PROMPT}")
        keyboard = Keyboard()
        attended = keyboard.is_terminal and not args.yes
        try:
            watcher = (Watcher if attended else _Unattended)(
                client, keyboard, stream_to_stdout=True
            )
            result = await watcher.until_answer(run)
        except asyncio.CancelledError:  # No worker will ever poll this task queue again.
            await temporal.get_workflow_handle(run.id).terminate(reason="The demo was stopped.")
            raise
        if watcher.printed != result.answer:
            out(result.answer)
        refunds, requests = ledger("SELECT * FROM refunds"), ledger("SELECT * FROM requests")
        out(f"\nThe ledger holds {len(refunds)} refund(s), from {len(requests)} request(s):")
        for key, order_id, amount in refunds:
            out(f"  {order_id}  {amount}  key {key}")
        if len(refunds) > 1:
            return FAILED
        return 0 if result.status == "answered" else NO_FULL_ANSWER
