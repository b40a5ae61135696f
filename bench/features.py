"""Time each feature through the interfaces that users call, on a small and a large input.

python -m bench.features [NAME ...]
"""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from temporalio.client import Client as TemporalClient

from bench.stack import peak_rss_mb
from onceward import Client
from onceward.runtime.devserver import DevServer
from onceward.testing import Raw, ScriptedModel, call
from onceward.testing.resets import reset
from tests.support import Processes

APP = "bench.features_app:agent"


class Waits:
    now = most = 0


async def script(request):
    """The prompt says what to do. The last call says how far it is, also after a summary."""
    if "tools" not in request:
        return "A summary."
    messages = request["messages"]
    job = next(json.loads(m["content"]) for m in messages if (m["content"] or "")[:1] == "{")
    if "clerk" in job:
        is_done = messages[-1]["role"] == "tool"
        return "Done." if is_done else call("clerk", request=json.dumps(job["clerk"]))
    calls = next((m["tool_calls"] for m in reversed(messages) if "tool_calls" in m), None)
    done = json.loads(calls[0]["function"]["arguments"])["n"] + 1 if calls else 0
    Waits.now += 1
    Waits.most = max(Waits.most, Waits.now)
    await asyncio.sleep(job.get("delay", 0))
    Waits.now -= 1
    if job.get("ticks"):
        now, events = time.time(), []
        for tick in range(job["ticks"]):
            events += [{"choices": [{"delta": {"content": f"{now + tick * 0.1} "}}]}, 0.099]
        return Raw([*events, "[DONE]"])
    if done < job["steps"]:
        return call(job.get("tool", "read"), n=done, size=job.get("size", 0))
    return messages[-1]["content"]


def report(name, value, unit="s"):
    print(f"| {name} | {value:.4g} {unit} |", flush=True)


async def timed(work):
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


class Bench:
    def __init__(self, client, processes):
        self.client, self.processes = client, processes

    async def worker(self):
        return await asyncio.to_thread(self.processes.worker, APP)

    async def cli(self, *arguments):
        done = await asyncio.to_thread(self.processes.cli, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    async def command(self, *arguments, repeats=5):
        return statistics.median([await timed(self.cli(*arguments)) for _ in range(repeats)])

    async def per_step(self, name, steps=50, user=None, **job):
        prompt = json.dumps({"steps": steps, **job})
        runs = [await timed(self.client.run(prompt, user=user)) for _ in range(3)]
        report(name, statistics.median(runs) / steps * 1000, "ms per step")

    async def waiting(self, **job):
        run = await self.client.start(json.dumps({"steps": 1, "tool": "gated", **job}))
        while not (pending := (await run.status())["pending"]):
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.3)
        return run, pending[0]["id"]

    async def commands(self):
        await self.worker()
        run, _ = await self.waiting()
        report("`onceward --help`", await self.command("--help"))
        report("`onceward status`", await self.command("status", run.id))
        report("`onceward run`, worker up", await self.command("run", '{"steps": 1}'))
        del self.processes.env["TEMPORAL_ADDRESS"]
        self.processes.env["XDG_DATA_HOME"] = str(self.processes.folder)
        report("`onceward run`, cold", await self.command("run", "--app", APP, '{"steps": 1}'))

    async def approval(self):
        await self.worker()
        raw = self.client.temporal.get_workflow_handle
        ways = {
            "signal": lambda run, name: raw(run.id).signal("approve", name),
            "`Client.approve`": lambda run, name: self.client.approve(name),
            "`onceward approve`": lambda run, name: self.cli("approve", name),
        }
        for way, approve in ways.items():
            lags = []
            for _ in range(5):
                run, name = await self.waiting()
                began = time.time()
                await approve(run, name)
                lags.append(float((await run.result()).answer.split()[2]) - began)
            report(f"approval to effect, by {way}", statistics.median(lags) * 1000, "ms")

    async def inbox(self):
        worker, started = await self.worker(), 0
        for size in (1000, 10_000):
            for _ in range((size - started) // 100):
                job = '{"steps": 1, "tool": "gated"}'
                runs = await asyncio.gather(*(self.client.start(job) for _ in range(100)))
                while not (await runs[-1].status())["pending"]:
                    await asyncio.sleep(0.1)
            while len(calls := await self.client.approvals()) < size:
                await asyncio.sleep(1)
            report(f"`onceward approvals`, {size} waiting", await self.command("approvals"))
            report(
                "`onceward approve` among them",
                await self.command("approve", calls[9]["id"], repeats=1),
            )
            report("worker's peak memory", peak_rss_mb(worker), "MB")
            await self.client.start(job)
            started = size

    async def steps(self):
        await self.worker()
        for steps in (10, 100):
            for name in ("read", "idempotent", "once"):
                await self.per_step(f"{name}, {steps} steps", steps, tool=name)
            await self.per_step(f"read, rate-limited, {steps} steps", steps, user="u")
        await self.worker()
        await self.per_step("read, two workers", 100, size=4000)

    async def rewinds(self):
        await self.worker()
        for writes in (10, 300):
            job = {"steps": writes, "tool": "once"}
            took = await timed(self.client.run(json.dumps({"clerk": job})))
            report(f"once, in a sub-agent, {writes} steps", took / writes * 1000, "ms per step")
            run = await self.client.start(json.dumps(job))
            first = (await self.client.temporal.get_workflow_handle(run.id).describe()).run_id
            report(f"{writes} writes", await timed(run.result()))
            await reset(self.client.temporal, run.id, lambda tasks: tasks[0], first)
            report("the same again, after a reset", await timed(run.result()))
            assert sum("recorded" in entry for entry in await run.audit()) == writes
            report("`onceward audit` of that", await self.command("audit", run.id, repeats=3))

    async def reopening(self):
        await self.worker()
        run, times = await self.client.start('{"steps": 0}'), []

        async def turn():
            await (await run.send("More.")).answer()

        for _ in range(300):
            await run.result()
            times.append(await timed(turn()))
        for name, some in (("first", times[:10]), ("last", times[-10:])):
            report(f"send to a closed run, {name} 10 of 300", statistics.median(some) * 1000, "ms")
        report("`onceward audit` of that", await self.command("audit", run.id, repeats=1))

    async def cache_misses(self):
        """With eager dispatch off, activities alternate between the workers."""
        await self.worker()
        await self.per_step("no eager dispatch, one worker", 100, size=4000)
        await self.worker()
        await self.per_step("no eager dispatch, two workers", 100, size=4000)

    async def tools(self):
        for count in (50, 500):
            self.processes.env["EXTRA_TOOLS"] = str(count)
            report(f"worker start, {count} tools", await timed(self.worker()))
            await self.per_step(f"read, {count} tools")
            self.processes.started[-1].terminate()
            await asyncio.to_thread(self.processes.started[-1].wait)

    async def streaming(self):
        await self.worker()
        run, lags = await self.client.start('{"ticks": 30}', stream=True), []
        async for event in run.events():
            if event.kind == "text":
                lags += [time.time() - float(sent) for sent in event.data["text"].split()]
        report("streamed text, median lag", statistics.median(lags) * 1000, "ms")
        report("streamed text, worst lag", max(lags) * 1000, "ms")

    async def long_runs(self):
        for steps in (500, 5000):
            worker, began = await self.worker(), time.perf_counter()
            run = await self.client.start(json.dumps({"steps": steps, "size": 4000}))
            while (await run.status())["usage"]["steps"] < steps // 2:
                await asyncio.sleep(0.5)
            worker.kill()
            killed, worker = time.perf_counter(), await self.worker()
            while '"tool_call"' not in worker.log():
                await asyncio.sleep(0.1)
            report(f"{steps} steps of 4 KB: kill to going on", time.perf_counter() - killed)
            assert (await run.result()).usage.steps == steps + 1
            report("the whole run", time.perf_counter() - began)
            report("worker's peak memory", peak_rss_mb(worker), "MB")
            runs = self.client.temporal.list_workflows(f"WorkflowId = '{run.id}'")
            await asyncio.sleep(1)
            report("history", sum([r.raw_info.history_size_bytes async for r in runs]) / 1e6, "MB")
            report("`onceward audit`", await self.command("audit", run.id, repeats=1))
            worker.terminate()
            await asyncio.to_thread(worker.wait)

    async def concurrency(self):
        worker = await self.worker()
        for count, delay in ((100, 2), (1000, 2), (1000, 20)):
            Waits.most = 0
            job = json.dumps({"steps": 1 if delay == 2 else 0, "delay": delay})
            runs = [self.client.run(job) for _ in range(count)]
            report(
                f"{count} runs at once, on a model that takes {delay} s",
                await timed(asyncio.gather(*runs)),
            )
            report("most requests open at the model", Waits.most, "")
            lines = [json.loads(line) for line in worker.log().splitlines() if line[:1] == "{"]
            report("attempts that were retries", sum(line["attempt"] > 1 for line in lines), "")
            report("worker's peak memory", peak_rss_mb(worker), "MB")


NAMES = ["commands", "approval", "steps", "cache_misses", "tools", "streaming"]
NAMES += ["rewinds", "reopening", "concurrency", "long_runs", "inbox"]


async def main(names):
    for name in names:
        config = ["system.enableActivityEagerExecution=false"] * (name == "cache_misses")
        async with DevServer(config=config) as server, ScriptedModel(script) as model:
            with (
                tempfile.TemporaryDirectory() as folder,
                Processes(server.address, Path(folder)) as processes,
            ):
                model.keep_requests, processes.env["OPENAI_BASE_URL"] = False, model.url
                client = Client(await TemporalClient.connect(server.address), processes.task_queue)
                await getattr(Bench(client, processes), name)()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or NAMES))
