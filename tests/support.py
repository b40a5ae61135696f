"""What the tests share: a ledger service, real processes, and ways to look at a run."""

import asyncio
import copy
import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from datetime import timedelta
from pathlib import Path

import pytest
from aiohttp import web
from temporalio.common import RetryPolicy

from onceward.client import Client
from onceward.testing import Scenario, ScriptedModel
from onceward.testing.resets import reset

ROOT = Path(__file__).resolve().parent.parent
QUICK = RetryPolicy(initial_interval=timedelta(milliseconds=20), maximum_attempts=3)


def shared_records(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the outside test data is absent: ../shared/data/{name}")
    return [json.loads(line) for line in path.read_text().splitlines()]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def observations(scenario):
    """The tool results in the last request to the model."""
    return [m["content"] for m in scenario.requests[-1]["messages"] if m["role"] == "tool"]


def outcomes(scenario):
    return [entry["outcome"] for entry in scenario.calls]


def handle(scenario):
    return scenario.kit.temporal.get_workflow_handle(scenario.run.id)


def signal(scenario, name, *values):
    scenario.kit.wait(handle(scenario).signal(name, args=values))


def history(scenario):
    return scenario.kit.wait(handle(scenario).fetch_history())


def reset_scenario(scenario, task, run_id=None, **options):
    kit, name = scenario.kit, scenario.run.id
    kit.wait(reset(kit.temporal, name, lambda tasks: tasks[task], run_id, **options))
    again = copy.copy(scenario)
    again.run = scenario.client.get(name)
    return again


class Site:
    """Any aiohttp handler, on loopback."""

    def __init__(self, handler, host="127.0.0.1"):
        self.handler, self.host = handler, host

    async def __aenter__(self):
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", self.handler)
        self.runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self.runner.setup()
        await web.TCPSite(self.runner, self.host, 0, backlog=1024).start()
        self.url = f"http://{self.host}:{self.runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self.runner.cleanup()


class Ledger(Site):
    """Records every delivery, and dedupes nothing."""

    def __init__(self):
        super().__init__(self.serve)
        self.deliveries = []
        self.reply_delay = 0

    async def serve(self, request):
        body = await request.json()
        if request.path == "/find":
            return web.json_response(any(d["item"] == body["item"] for d in self.deliveries))
        self.deliveries.append(body)
        return await self.reply(request)

    async def reply(self, request):
        await asyncio.sleep(self.reply_delay)
        return web.json_response(True)


class Processes:
    """Real workers and commands, on one task queue."""

    def __init__(self, address, folder):
        self.folder, self.started = folder, []
        self.task_queue = f"test-{uuid.uuid4().hex[:8]}"
        self.env = os.environ | {
            "TEMPORAL_ADDRESS": address,
            "ONCEWARD_TASK_QUEUE": self.task_queue,
            "ONCEWARD_MODEL": "scripted",
            "ONCEWARD_STORE": str(folder / "results"),
            "PYTHONPATH": str(ROOT),
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.kill()
            process.wait()

    def spawn(self, *command, **options):
        log = self.folder / f"process{len(self.started)}.log"
        with log.open("w") as sink:
            options = {"stdin": subprocess.DEVNULL, "stdout": sink, "stderr": sink} | options
            process = subprocess.Popen(command, env=self.env, cwd=self.folder, **options)
        process.log = log.read_text
        self.started.append(process)
        return process

    def launch(self, *arguments, **options):
        return self.spawn(sys.executable, "-m", "onceward", *arguments, **options)

    def worker(self, app="tests.apps:agent", **options):
        process = self.launch("worker", "--app", app, **options)
        eventually(lambda: "worker ready" in process.log() or process.poll() is not None)
        assert process.poll() is None, process.log()
        return process

    def run(self, *command, **options):
        options = {"input": "", "timeout": 120} | options
        return subprocess.run(
            command, env=self.env, cwd=self.folder, capture_output=True, text=True, **options
        )

    def cli(self, *arguments, **options):
        return self.run(sys.executable, str(ROOT / "starter.py"), *arguments, **options)

    def model(self, kit, script):
        model = kit.enter(ScriptedModel(script))
        self.env["OPENAI_BASE_URL"] = model.url
        return model

    def start(self, kit, prompt="Go.", model=None, **options):
        client = Client(kit.temporal, self.task_queue)
        return Scenario(kit, client, kit.wait(client.start(prompt, **options)), model)
