"""Continue-as-new, forced by a server that suggests it early."""

import asyncio
import json
from collections import defaultdict

import pytest
from aiohttp import web

from onceward import Agent, Client, Limits, ToolContext, tool
from onceward.runtime.devserver import DevServer
from onceward.testing import Kit, ScriptedModel, call
from tests.models.wire import chat, function
from tests.support import QUICK, Processes, Site, eventually, handle, reset_scenario, signal


@pytest.fixture(scope="module")
def eager_server(onceward_portal):
    server = DevServer(config=["limit.historyCount.suggestContinueAsNew=60"])
    with onceward_portal.wrap_async_context_manager(server):
        yield server


@pytest.fixture
def kit(onceward_portal, eager_server):
    with Kit(onceward_portal, eager_server.address) as kit:
        yield kit


def has_continued(run):
    first = run.kit.wait(anext(handle(run).fetch_history_events()))
    return bool(first.workflow_execution_started_event_attributes.continued_execution_run_id)


@tool(effect="read")
async def idle(n: int) -> int:
    return n


FILLER = [call("idle", n=n) for n in range(12)]


def test_everything_is_carried_across(kit):
    keys = []

    @tool(effect="idempotent", approval=False, retry=QUICK)
    async def pay(ctx: ToolContext, fail: bool) -> None:
        keys.append((fail, ctx.idempotency_key))
        if fail:
            raise OSError

    @tool(effect="read", untrusted=True)
    async def browse() -> str:
        return "a page"

    first = chat(calls=[function("browse", "{}")], reasoning_content="Kept.")
    pays = [call("pay", fail=False), call("pay", fail=True)]
    agent = Agent("a", tools=[idle, pay, browse], limits=Limits(max_steps=99))
    run = kit.start(agent, "Go.", [*pays, first, *FILLER, *pays, "First.", "Second."])
    signal(run, "message", {"text": "Queued.", "id": "m"})
    assert "untrusted" in run.pending()["reason"] and has_continued(run)
    signal(run, "message", {"text": "Queued.", "id": "m"})
    assert "unknown outcome" in run.approve()["reason"]
    run.approve()
    result = kit.wait(run.run.result())
    assert (result.answer, result.usage.steps, len(result.unknown_effects)) == ("Second.", 19, 1)
    assert [len({key for failed, key in keys if failed == fail}) for fail in (False, True)] == [
        2,
        1,
    ]
    assert run.requests[-1]["messages"][5]["reasoning_content"] == "Kept."
    assert len(run.calls) == 17


@pytest.mark.parametrize("execution", ["first", "last"])
def test_a_rewind_is_carried_across(kit, execution):
    sent = []

    @tool(approval=False)
    async def mail(to: str) -> None:
        sent.append(to)

    script = [call("mail", to="a"), *FILLER, call("mail", to="b"), "."]
    run = kit.start(Agent("a", tools=[idle, mail], limits=Limits(max_steps=99)), "Go.", script)
    first = kit.wait(handle(run).describe()).run_id
    kit.wait(run.run.result())
    run = reset_scenario(run, 0, first if execution == "first" else None)
    assert run.result().unknown_effects == [] and has_continued(run) and sent == ["a", "b"]
    assert [c["outcome"] for c in run.calls if c["tool"] == "mail"] == ["ok", "ok"]


def test_a_long_cron_firing_does_not_end_its_schedule(kit):
    firings = []

    def script(request):
        step = sum(message["role"] == "assistant" for message in request["messages"])
        firings.extend([1] * (step == 0))
        return FILLER[step] if step < len(FILLER) else "."

    model = kit.enter(ScriptedModel(script)).model()
    name = kit.serve(Agent("a", tools=[idle], model=model)).task_queue
    options = {"id": name, "task_queue": name, "cron_schedule": "@every 1s"}
    kit.wait(kit.temporal.start_workflow("AgentWorkflow", "Go.", **options))
    eventually(lambda: len(firings) > 1)
    kit.wait(kit.temporal.get_workflow_handle(name).terminate())


class Airline(Site):
    """The recorded model, and the recorded back end with a log of what reached it."""

    def __init__(self):
        from tests import airline

        super().__init__(self.serve)
        self.records, self.log = airline.RECORDS, defaultdict(list)
        self.calls = {
            name: airline.recorded_calls(messages) for name, messages in self.records.items()
        }
        self.writes, self.step = airline.WRITES, {}

    def reply(self, request):
        name = request["messages"][0]["content"].partition("\n")[0]
        replies = [m for m in self.records[name] if m["role"] == "assistant"]
        step = sum(m["role"] == "assistant" for m in request["messages"])
        self.step[name] = sum(m["role"] == "tool" for m in request["messages"])
        reply = replies[step] if step < len(replies) else {"content": "Goodbye."}
        return chat(reply["content"], reply.get("tool_calls"))

    async def serve(self, request):
        body = await request.json()
        position = self.step[body["record"]]
        self.log[body["record"]].append((position, *body["call"]))
        await asyncio.sleep(0.02)
        return web.json_response(self.calls[body["record"]][position][2])

    async def converse(self, client, name):
        first, *rest = [m["content"] for m in self.records[name] if m["role"] == "user"]
        run = await client.start(f"{name}\n{first}", chat=True, context={"record": name})
        raw = client.temporal.get_workflow_handle(run.id)
        for text in rest:
            await raw.signal("message", text)
        await run.end()
        async for event in run.events():
            if event.kind == "approval":
                await raw.signal("approve", event.data["id"])
        return await run.result()


@pytest.mark.parametrize("kills", [0, 3])
def test_recorded_conversations(onceward, kit, tmp_path, kills):
    kit = kit if kills else onceward
    airline = kit.enter(Airline())
    with Processes(kit.address, tmp_path) as processes:
        processes.model(kit, airline.reply).keep_requests = False
        processes.env["LEDGER_URL"] = airline.url
        workers = [processes.worker("tests.airline:agent") for _ in range(2 if kills else 1)]
        client, slots = Client(kit.temporal, processes.task_queue), asyncio.Semaphore(12)

        async def one(name):
            async with slots:
                return await airline.converse(client, name)

        async def kill():
            for number in range(kills):
                while sum(map(len, airline.log.values())) < 60 * (number + 1):
                    await asyncio.sleep(0.01)
                workers[number].kill()
                workers.append(await asyncio.to_thread(processes.worker, "tests.airline:agent"))

        async def everything():
            return await asyncio.gather(kill(), *map(one, airline.records))

        results = kit.wait(everything(), 220)[1:]
    assert len(results) >= 50 and {result.status for result in results} == {"answered"}
    for (name, recorded), result in zip(airline.calls.items(), results, strict=True):
        made = airline.log[name]
        if kills:  # A read may be retried. A write may not.
            made = [
                c
                for n, c in enumerate(made)
                if c[1].startswith(airline.writes) or c not in made[:n]
            ]
        expected = [
            (position, tool, arguments) for position, (tool, arguments, _) in enumerate(recorded)
        ]
        # A kill between a write's claim and its delivery loses it, and the result must say so.
        unknown = [(effect["tool"], effect["arguments"]) for effect in result.unknown_effects]
        expected = [call for call in expected if call in made or call[1:] not in unknown]
        assert kills or not unknown
        assert json.dumps(made, sort_keys=True) == json.dumps(expected, sort_keys=True), name
