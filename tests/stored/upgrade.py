"""An upgrade in mid-work: a release from git is killed, and this checkout takes its runs over."""

import asyncio
import contextlib
import io
import json
import re
import subprocess
import sys
import tarfile
import time
from collections import defaultdict
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from temporalio.client import Client as TemporalClient

from onceward import Client, OncewardError
from onceward.runtime.devserver import DevServer
from onceward.testing import ScriptedModel
from tests.support import ROOT, Ledger, Processes, eventually, program, reset

HERE = Path(__file__).resolve().parent
APP = f"{HERE / 'app.py'}:agents"
PATIENCE = 90
# Only the run that is meant to continue as new gets this long.
LONG_HISTORY = 150
SETTLED, IN_FLIGHT, KILLED = range(3)


def install(commit, folder):
    git = [program("git"), "-C", str(ROOT)]
    if subprocess.run([*git, "cat-file", "-e", commit], capture_output=True).returncode:
        pytest.skip(f"the release {commit} is not in this clone; fetch the whole history")
    packages = ["onceward", "workflows", "activities"]
    archive = subprocess.check_output([*git, "archive", commit, *packages])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder.resolve()


async def until(look, what):
    """Polls. Right after the kill a query may go to the dead worker, so that is no failure."""
    deadline, problem = time.monotonic() + PATIENCE, None
    while time.monotonic() < deadline:
        try:
            if value := await look():
                return value
        except OncewardError as error:
            problem = error
        await asyncio.sleep(0.3)
    raise AssertionError(f"it never happened: {what}") from problem


class TroubledLedger(Ledger):
    """Mistreats the old release's deliveries of the items that it is told to."""

    def __init__(self, old_code):
        super().__init__()
        self.old_code, self.troubles = old_code, {}
        self.held = defaultdict(asyncio.Event)

    async def serve(self, request):
        body = await request.json()
        trouble = self.troubles.get(body["item"]) if body.get("code") == self.old_code else None
        if trouble is None:
            return await super().serve(request)
        if trouble != "never lands":
            self.deliveries.append(body)
        if trouble == "reply lost":
            return web.json_response(False)
        self.held[body["item"]].set()
        return await asyncio.Future()


class Upgrade:
    """Takes all stories through the stages together."""

    def __init__(self, old_code, processes, client, ledger, http):
        self.old_code, self.processes, self.client = old_code, processes, client
        self.ledger, self.http = ledger, http
        self.scripts, self.requests = {}, defaultdict(list)
        self.passed = [asyncio.Event() for _ in range(KILLED + 1)]

    async def reply(self, request):
        """Each message has a script. A function in it makes the reply from the messages."""
        messages = [m for m in request["messages"] if m["role"] != "system"]
        self.requests[messages[0]["content"]].append(messages)
        last = max(n for n, m in enumerate(messages) if m["role"] == "user")
        step = sum(m["role"] == "assistant" for m in messages[last:])
        reply = self.scripts[messages[last]["content"]][step]
        return await reply(messages) if callable(reply) else reply

    async def old(self, run, method, *args, **options):
        given = {"run": run, "method": method, "args": args, "options": options}
        async with self.http.post(self.old_url, json=given) as response:
            reply = await response.json()
        if "error" in reply:
            raise OncewardError(reply["error"])
        return reply["value"]

    def start_old_release(self):
        self.processes.env["PYTHONPATH"] = self.old_code
        lender = self.processes.spawn(sys.executable, str(HERE / "old_client.py"))
        worker = self.processes.worker(APP)
        said = eventually(lambda: re.search(r'{"url".*}', lender.log()) or lender.poll())
        assert lender.poll() is None, lender.log()
        said = json.loads(said[0])
        assert Path(said["code"]).is_relative_to(self.old_code)
        self.old_url = said["url"]
        return worker

    async def run(self, plots):
        worker = await asyncio.to_thread(self.start_old_release)
        stories = {name: Story(self, name) for name in plots}
        tasks = {name: asyncio.create_task(stories[name].play(plots[name])) for name in plots}

        async def reach(stage):
            while any(stories[name].stage < stage and not tasks[name].done() for name in plots):
                await asyncio.sleep(0.02)

        await reach(SETTLED)
        self.passed[SETTLED].set()
        await reach(IN_FLIGHT)
        worker.kill()
        await asyncio.to_thread(worker.wait)
        self.passed[IN_FLIGHT].set()
        await reach(KILLED)
        self.processes.env["PYTHONPATH"] = str(ROOT)
        await asyncio.to_thread(self.processes.worker, APP)
        self.passed[KILLED].set()
        ends = await asyncio.gather(*tasks.values(), return_exceptions=True)
        return dict(zip(plots, ends, strict=True))


class Story:
    """One conversation. Its methods use the old client until `upgrade`, and this one after."""

    def __init__(self, world, name):
        self.world, self.client, self.id = world, world.client, name
        self.run, self.raw = self.client.get(name), self.client.temporal.get_workflow_handle(name)
        self.stage, self.upgraded, self.was_reset = -1, False, False
        self.said, self.old_audit, self.old_messages = [], [], []

    async def play(self, plot):
        await plot(self)
        assert self.upgraded
        await self.check_the_record()

    async def reach(self, stage):
        if self.stage < SETTLED and self.said:
            self.old_audit = await self.ask("audit")
        self.stage = stage
        await self.world.passed[stage].wait()

    async def last_moment(self):
        """The other runs are in place, so what starts now is still in flight at the kill."""
        await self.reach(SETTLED)

    async def no_worker(self):
        await self.reach(IN_FLIGHT)

    async def upgrade(self):
        await self.no_worker()
        self.old_messages = self.messages
        await self.reach(KILLED)
        self.upgraded = True
        await until(self.run.status, "the new worker answers")

    async def ask(self, method, *args, **options):
        """Calls a method of `Run`."""
        if self.upgraded:
            return await getattr(self.run, method)(*args, **options)
        return await self.world.old(self.id, method, *args, **options)

    async def tell(self, method, *args, **options):
        """Calls a method of `Client`."""
        if self.upgraded:
            return await getattr(self.client, method)(*args, **options)
        return await self.world.old(None, method, *args, **options)

    async def cli(self, *arguments):
        done = await asyncio.to_thread(self.world.processes.cli, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def script(self, replies):
        text = f"Message {len(self.world.scripts)}, for {self.id}."
        self.world.scripts[text] = replies
        return text

    async def start(self, *replies, **options):
        self.said.append(self.script(replies))
        await self.tell("start", self.said[-1], id=self.id, **options)

    async def send(self, *replies, **options):
        self.said.append(self.script(replies))
        sent = await self.ask("send", self.said[-1], **options)
        if self.upgraded:
            self.run = sent

    async def status(self, check):
        async def look():
            status = await self.ask("status")
            return status if check(status) else None

        return await until(look, "a status")

    async def idle(self):
        return await self.status(lambda status: status["state"] == "idle")

    async def pending(self, count=1):
        return (await self.status(lambda status: len(status["pending"]) == count))["pending"]

    async def listed(self, count=1):
        """What the inbox shows for this run and its sub-agents."""

        async def look():
            calls = await self.tell("approvals")
            mine = [call for call in calls if call["run"].split("/")[0] == self.id]
            return len(mine) == count and sorted(mine, key=lambda call: call["arguments"]["item"])

        return await until(look, "the inbox lists the calls")

    async def reset(self, task):
        self.was_reset = True
        await reset(self.client.temporal, self.id, lambda tasks: tasks[task])
        self.run = self.client.get(self.id)

    async def finish(self, answer="Done.", unknown=()):
        result = await asyncio.wait_for(self.run.result(), PATIENCE)
        assert (result.status, result.answer) == ("answered", answer)
        if unknown is not None:
            assert result.unknown_effects == [self.effect(item) for item in unknown]
        return result

    @contextlib.asynccontextmanager
    async def approver(self, careful):
        """Approves everything, or, if careful, whatever does not say that it may duplicate."""

        async def decide():
            while True:
                with contextlib.suppress(OncewardError):  # The call has just stopped waiting.
                    for call in (await self.run.status())["pending"]:
                        refuse = careful and "may duplicate" in call["reason"]
                        await self.tell("reject" if refuse else "approve", call["id"])
                await asyncio.sleep(0.3)

        task = asyncio.create_task(decide())
        try:
            yield
        finally:
            task.cancel()

    def item(self, name, trouble=None):
        item = f"{self.id}/{name}"
        if trouble:
            self.world.ledger.troubles[item] = trouble
        return item

    async def held(self, name):
        await asyncio.wait_for(self.world.ledger.held[self.item(name)].wait(), PATIENCE)

    def deliveries(self, name=None):
        mine = [d for d in self.world.ledger.deliveries if d["item"].startswith(self.item(""))]
        return [d for d in mine if name is None or d["item"] == self.item(name)]

    def keys(self, name):
        return [delivery["key"] for delivery in self.deliveries(name)]

    def effect(self, name):
        first = self.deliveries(name)[0]
        arguments = {"item": first["item"]}
        return {"tool": first["tool"], "arguments": arguments, "idempotency_key": first["key"]}

    def landed(self):
        """For each item, the release that made each delivery."""
        releases, found = {self.world.old_code: "old", str(ROOT): "new"}, defaultdict(list)
        for delivery in self.deliveries():
            found[delivery["item"].removeprefix(self.item(""))].append(releases[delivery["code"]])
        return {name: " ".join(made) for name, made in found.items()}

    @property
    def messages(self):
        """The last request to the model."""
        return [[], *self.world.requests[self.said[0]]][-1]

    @property
    def observations(self):
        return [m["content"] for m in self.messages if m["role"] == "tool"]

    async def check_the_record(self):
        """What must hold for every conversation: a whole transcript, and a whole audit."""
        messages, audit = self.messages, await self.run.audit()
        assert [m["content"] for m in messages if m["role"] == "user"] == self.said
        asked = [call["id"] for m in messages for call in m.get("tool_calls", [])]
        assert [m["tool_call_id"] for m in messages if m["role"] == "tool"] == asked
        own = [entry for entry in audit if entry["run"] == self.id]
        assert [entry["text"] for entry in own if entry["type"] == "message"] == self.said
        assert sum(entry["type"] == "tool" for entry in own) == len(asked)
        if self.was_reset:  # The old branch is gone, by design.
            return
        assert messages[: len(self.old_messages)] == self.old_messages
        calls = {(e["run"], e["call"]): e for e in audit if e["type"] == "tool"}
        assert {d["key"] for d in self.deliveries()} <= {e["key"] for e in calls.values()}
        for old in self.old_audit:
            if old["type"] == "tool" and old["outcome"] in ("ok", "unknown", "rejected"):
                now = calls[old["run"], old["call"]]
                for field in ("tool", "arguments", "key", "outcome", "result", "decisions"):
                    assert now[field] == old[field]


async def upgrade(old_code, folder, plots):
    """Returns each story's error, or None."""
    async with contextlib.AsyncExitStack() as stack:
        config = [f"limit.historyCount.suggestContinueAsNew={LONG_HISTORY}"]
        server = await stack.enter_async_context(DevServer(config=config))
        ledger = await stack.enter_async_context(TroubledLedger(str(old_code)))
        http = await stack.enter_async_context(
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PATIENCE))
        )
        processes = stack.enter_context(Processes(server.address, folder))
        client = Client(await TemporalClient.connect(server.address), processes.task_queue)
        world = Upgrade(str(old_code), processes, client, ledger, http)
        model = await stack.enter_async_context(ScriptedModel(world.reply))
        processes.env |= {"OPENAI_BASE_URL": model.url, "LEDGER_URL": ledger.url}
        processes.env["XDG_DATA_HOME"] = str(folder / "data")
        return await world.run(plots)
