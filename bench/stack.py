"""The processes behind one peer: a Temporal server, a model server and a worker."""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from temporalio.client import Client

from bench.workloads import WARM_UP, Peer, Workload
from onceward.runtime.devserver import find_binary

HERE = Path(__file__).resolve().parent
Json = dict[str, Any]
POLL_S = 0.02
QUIET_ENV = {
    "OPENAI_API_KEY": "unused",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "DO_NOT_TRACK": "1",
}


async def wait_until(check: Callable[[], Awaitable[bool]], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if await check():
            return True
        await asyncio.sleep(POLL_S)
    return False


def cpu_seconds(process: subprocess.Popen[bytes] | None) -> float:
    return sum(psutil.Process(process.pid).cpu_times()[:2]) if process else 0.0


def peak_rss_mb(process: subprocess.Popen[bytes]) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


class Stack:
    """The processes behind one peer, and ways to look at them."""

    worker: subprocess.Popen[bytes]

    def __init__(
        self, peer: Peer, args: argparse.Namespace, state: Path, http: aiohttp.ClientSession
    ) -> None:
        self.peer, self.state, self.http = peer, state, http
        self.temporal_port: int = 7310 + args.slot
        self.model_port: int = 9400 + args.slot
        self.server_config: list[str] = args.server_config
        self.command = [args.venvs / peer.venv / "bin" / "python", HERE / "peers" / peer.script]
        self.env = os.environ | QUIET_ENV | peer.env
        self.env["TEMPORAL_ADDRESS"] = f"127.0.0.1:{self.temporal_port}"
        self.env["OPENAI_BASE_URL"] = f"http://127.0.0.1:{self.model_port}/v1"
        self.env["BENCH_STATE_DIR"] = str(state)
        self.processes: list[subprocess.Popen[bytes]] = []
        self.server: subprocess.Popen[bytes] | None = None

    def spawn(self, log: str, *command: object) -> subprocess.Popen[bytes]:
        with (self.state / f"{log}.log").open("ab") as sink:
            process = subprocess.Popen(
                [str(part) for part in command], env=self.env, stdout=sink, stderr=sink
            )
        self.processes.append(process)
        return process

    def log(self, name: str) -> str:
        return (self.state / f"{name}.log").read_text(errors="replace")

    async def await_log(self, name: str, process: subprocess.Popen[bytes], text: str) -> None:
        async def settled() -> bool:
            return text in self.log(name) or process.poll() is not None

        await wait_until(settled, 60)
        if text not in self.log(name):
            raise RuntimeError(f"{name} did not start:\n{self.log(name)[-3000:]}")

    async def start(self) -> None:
        model = self.spawn(
            "model", sys.executable, "-u", HERE / "model_server.py", "--port", self.model_port
        )
        if self.peer.temporal:
            temporal = await find_binary()
            flags = ["--ip", "127.0.0.1", "--headless", "--port", self.temporal_port]
            flags += [f"--dynamic-config-value={setting}" for setting in self.server_config]
            self.server = self.spawn("server", temporal, "server", "start-dev", *flags)
            await self.await_log("server", self.server, f":{self.temporal_port}")
        await self.await_log("model", model, "Running on")
        await self.start_worker()

    async def start_worker(self) -> None:
        self.worker_log = f"worker{len(self.processes)}"
        self.worker = self.spawn(self.worker_log, *self.command, "worker")
        await self.await_log(self.worker_log, self.worker, "worker ready")

    async def ledger(self, method: str = "GET") -> Json:
        async with self.http.request(method, f"http://127.0.0.1:{self.model_port}/ledger") as reply:
            return dict(await reply.json())

    async def drive(self, load: Workload) -> Json:
        name = f"drive{len(self.processes)}"
        driver = self.spawn(name, *self.command, "drive", *load.flags())
        await asyncio.to_thread(driver.wait, load.timeout + 30)
        reports = [line for line in self.log(name).splitlines() if line.startswith("{")]
        if not reports:
            raise RuntimeError(f"the driver printed no report:\n{self.log(name)[-3000:]}")
        return dict(json.loads(reports[-1]))

    def local_bytes(self) -> int:
        """Durable state kept outside Temporal: SQLite pages and offloaded payloads."""
        total = sum(f.stat().st_size for f in self.state.glob("payloads/**/*") if f.is_file())
        for database in self.state.glob("*.sqlite"):
            with closing(sqlite3.connect(database)) as db:
                query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                total += db.execute(query).fetchone()[0]
        return total

    async def history(self, workflow_ids: list[str]) -> tuple[int, int, int]:
        """Events, bytes and executions, following continue-as-new back to the start."""
        events = size = executions = 0
        if not self.peer.temporal:
            return events, size, executions
        client = await Client.connect(self.env["TEMPORAL_ADDRESS"])
        for workflow_id in workflow_ids:
            run_id = None
            for _ in range(1000):
                handle = client.get_workflow_handle(workflow_id, run_id=run_id)
                info = (await handle.describe()).raw_info
                events += info.history_length
                size += info.history_size_bytes
                executions += 1
                first = await anext(handle.fetch_history_events(page_size=1))
                run_id = (
                    first.workflow_execution_started_event_attributes.continued_execution_run_id
                )
                if not run_id:
                    break
        return events, size, executions

    async def explain(self, errors: dict[str, str]) -> list[str]:
        """The driver's errors, and what Temporal recorded about the first failed run."""
        lines = sorted(set(errors.values()))
        if not (errors and self.peer.temporal):
            return lines
        client = await Client.connect(self.env["TEMPORAL_ADDRESS"])
        handle = client.get_workflow_handle(next(iter(errors)))
        for pending in (await handle.describe()).raw_description.pending_activities:
            if message := pending.last_failure.message:
                lines.append(f"activity on attempt {pending.attempt}: {message}")
        async for event in handle.fetch_history_events():
            if message := event.workflow_task_failed_event_attributes.failure.message:
                lines.append(f"workflow task failed: {message}")
            if reason := event.workflow_execution_terminated_event_attributes.reason:
                lines.append(f"terminated: {reason}")
        return lines


@asynccontextmanager
async def fresh_stack(peer: Peer, args: argparse.Namespace, label: str) -> AsyncIterator[Stack]:
    with tempfile.TemporaryDirectory(prefix="bench-") as state:
        async with aiohttp.ClientSession() as http:
            stack = Stack(peer, args, Path(state), http)
            try:
                await stack.start()
                if errors := (await stack.drive(WARM_UP))["errors"]:
                    raise RuntimeError(f"warm-up failed: {errors}")
                yield stack
            finally:
                for process in reversed(stack.processes):
                    process.kill()
                    process.wait()
                logs = args.out.parent / "logs" / label
                logs.mkdir(parents=True, exist_ok=True)
                for log in stack.state.glob("*.log"):
                    shutil.copy(log, logs)
