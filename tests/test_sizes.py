"""Large results, odd results, and transcripts that outgrow the model."""

import json
import re
import shutil
from datetime import date
from decimal import Decimal
from itertools import pairwise

import pytest
from aiohttp import web
from pydantic import BaseModel, SecretStr

from onceward import Agent, Limits, RunFailed, tool
from onceward.runtime.store import Store
from onceward.testing import Scenario, ScriptedModel, call
from tests.models.wire import error
from tests.support import Site, history, observations, outcomes


def stored_id(text):
    return re.search(r'id="(\w+)"', text)[1]


def test_a_50_mb_result_runs_once_and_can_be_paged_and_searched(onceward, tmp_path):
    runs = []

    @tool(approval=False)
    def export() -> str:
        runs.append(1)
        return "a" * 30_000_000 + "Needle" + "b" * 20_000_000

    def script(request):
        results = [m["content"] for m in request["messages"] if m["role"] == "tool"]
        if not results:
            return call("export")
        if len(results) == 3:
            shutil.rmtree(tmp_path / "results")
        steps = [{"search": "needle"}, {"offset": 29_999_998}, {}]
        return (
            call("read_result", id=stored_id(results[0]), **steps[len(results) - 1])
            if len(results) < 4
            else "."
        )

    run = onceward.start(Agent("a", tools=[export]), "Go.", script)
    run.result()
    preview, found, page, missing = observations(run)
    assert runs == [1] and "50,000,006 characters" in preview and "[offset 30000000]" in found
    assert page.startswith("aaNeedleb") and "Go on with offset=" in page and "removed" in missing
    assert ["read_result" in str(request["tools"]) for request in run.requests[:2]] == [False, True]
    assert len(history(run).to_json()) < 150_000


def test_a_broken_store_does_not_run_the_tool_again(onceward, tmp_path):
    (tmp_path / "results").write_text("a file in the way")
    runs = []

    @tool(effect="idempotent", approval=False)
    def export() -> str:
        runs.append(1)
        return "\u8a9e" * 1_000_000

    run = onceward.start(Agent("a", tools=[export]), "Go.", [call("export"), "."])
    run.result()
    assert runs == [1] and "could not be stored" in observations(run)[0]


def test_the_store_speaks_s3_and_keeps_conversations_apart(onceward, monkeypatch):
    objects = {}

    async def s3(request):
        headers = {"ETag": '"1"', "Last-Modified": "Fri, 01 Jan 2027 00:00:00 GMT"}
        if request.method == "PUT":
            objects[request.path] = await request.read()
            return web.Response(headers=headers)
        found = request.path in objects
        return web.Response(
            body=objects.get(request.path), status=200 if found else 404, headers=headers
        )

    settings = {"ENDPOINT_URL": onceward.enter(Site(s3)).url, "ALLOW_HTTP": "true"}
    for name, value in (settings | {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    store = Store("s3://bucket/prefix", None)
    name = onceward.wait(store.put("c1", "text"))
    assert onceward.wait(store.get("c1", name)) == "text" and list(objects) == [
        f"/bucket/prefix/c1/{name}"
    ]
    with pytest.raises(FileNotFoundError):
        onceward.wait(store.get("c2", name))


def test_odd_results_are_sensible(onceward):
    class Login(BaseModel):
        name: str
        password: SecretStr

    loop = []
    loop.append(loop)
    cases = [
        (b"text", "text"),
        (b"\xff\x00", '"_wA="'),
        ({"on": date(2027, 1, 2), "sum": Decimal("1.10")}, '{"on":"2027-01-02","sum":"1.10"}'),
        (Login(name="n", password="p"), '{"name":"n","password":"**********"}'),
        (None, "null"),
        ([float("nan"), 2**70], f'["NaN",{2**70}]'),
        ("a\ud800b\x00", "a\ufffdb\x00"),
        ({"a": "\ud800"}, "{'a': '\\ud800'}"),
        (loop, "[[...]]"),
    ]

    @tool(effect="read")
    def give(n: int) -> object:
        return cases[n][0]

    run = onceward.start(
        Agent("a", tools=[give]), "Go.", [[call("give", n=n) for n in range(len(cases))], "."]
    )
    run.result()
    assert observations(run) == [text for _, text in cases]


@pytest.mark.parametrize("local", [False, True])
def test_200_calls_in_one_reply(onceward, local):
    @tool(effect="read", local=local)
    async def page(n: int) -> str:
        return f"{n}:" + "x" * 19_000

    run = onceward.start(
        Agent("a", tools=[page]), "Go.", [[call("page", n=n) for n in range(200)], "."]
    )
    onceward.wait(run.run.result(), 120)
    assert [text.partition(":")[0] for text in observations(run)] == [str(n) for n in range(200)]


@tool(effect="read")
async def page(n: int) -> str:
    return f"page {n} " + "x" * 1500


@tool(approval=False)
async def pay(n: int) -> str:
    return "receipt-77"


def long_task(steps, limit=None):
    def script(request):
        messages = request["messages"]
        if limit and len(json.dumps(request)) > limit:
            return error(400, "the request exceeds the available context size")
        if "tools" not in request:
            return "A summary."
        calls = [item for message in messages for item in message.get("tool_calls", [])]
        done = json.loads(calls[-1]["function"]["arguments"])["n"] + 1 if calls else 0
        return call("page" if done else "pay", n=done) if done < steps else "Done."

    return script


@pytest.mark.parametrize("window, limit", [(6000, None), (None, 16_000)], ids=["known", "told"])
def test_a_transcript_is_shrunk_rarely_and_keeps_what_matters(onceward, window, limit):
    server = onceward.enter(ScriptedModel(long_task(70, limit)))
    model, limits = server.model(context_window=window), Limits(max_steps=100)
    client = onceward.serve(
        Agent("a", instructions="Be good.", tools=[page, pay], model=model, limits=limits)
    )
    run = Scenario(onceward, client, onceward.wait(client.start("The request.")), server)
    assert onceward.wait(run.run.result(), 120).answer == "Done."
    assert outcomes(run) == ["ok"] * 70
    last = run.requests[-1]["messages"]
    assert last[0]["content"] == "Be good." and {"role": "user", "content": "The request."} in last
    assert "A summary." in last[2]["content"] and "receipt-77" in last[2]["content"]
    assert not any(
        "receipt-77" in m["content"]
        for r in run.requests
        for m in r["messages"]
        if m["role"] == "user"
    )
    assert sum(len(json.dumps(request)) > 18_000 for request in run.requests) <= 1
    steps = [request["messages"] for request in run.requests if "tools" in request]
    rewrites = sum(after[: len(before)] != before for before, after in pairwise(steps))
    assert 1 < rewrites < 25
    stub = next(
        m["content"] for r in steps for m in r if (m["content"] or "").startswith("[Stored")
    )
    scope = (
        history(run).events[0].workflow_execution_started_event_attributes.first_execution_run_id
    )
    assert onceward.wait(Store("results", None).get(scope, stored_id(stub))).startswith("page 1 x")


def test_shrinking_goes_on_without_a_store(onceward, tmp_path):
    (tmp_path / "results").write_text("a file in the way")
    agent = Agent("a", tools=[page, pay], limits=Limits(max_steps=100))
    run = onceward.start(agent, "Go.", long_task(12, limit=9000))
    assert run.result().answer == "Done." and "[The rest is lost.]" in observations(run)


def test_a_request_that_can_never_fit_fails_with_the_cause(onceward):
    run = onceward.start(Agent("a"), "x" * 5000, long_task(1, limit=1000))
    with pytest.raises(RunFailed, match="does not fit the model"):
        run.result()
    assert len(run.requests) <= 5
