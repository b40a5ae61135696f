"""What a run makes of a provider's quirks and failures."""

import asyncio
import json
import threading
from datetime import datetime

import pytest
from pydantic import BaseModel

from onceward import Agent, Limits, OncewardError, RunFailed, Tool, tool
from onceward.testing import Raw, Scenario, ScriptedModel, call
from onceward.testing.scripted import Call
from onceward.workflows.model import OUTAGE
from tests.models.wire import chat, delta, error, function, in_turn, said
from tests.support import handle, history, observations, outcomes, shared_records


@tool(effect="read")
async def add(a: int = 0, b: int = 0) -> int:
    return a + b


@pytest.fixture
def start(onceward):
    def start(*replies, stream=False, agent=None, **options):
        server = onceward.enter(ScriptedModel(in_turn(*replies)))
        client = onceward.serve(
            Agent("a", tools=[add], model=server.model(**options), **agent or {})
        )
        return Scenario(onceward, client, onceward.wait(client.start("Go.", stream=stream)), server)

    return start


def test_odd_ids_and_arguments_are_repaired_for_the_next_request(start):
    first = [
        function(id="", arguments=""),
        function(id="x", arguments=None),
        function(id="x", arguments={"a": 5}),
    ]
    second = [function(id="x"), function(id=None, name="no such.tool", arguments="{oops")]
    run = start(chat(calls=first), chat(calls=second), "Done.")
    run.result()
    messages = run.requests[-1]["messages"]
    sent = [item for message in messages for item in message.get("tool_calls", [])]
    ids = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    assert [item["id"] for item in sent] == ids and len(set(ids)) == 5 and all(ids)
    assert all(isinstance(json.loads(item["function"]["arguments"]), dict) for item in sent)
    assert (
        observations(run)[:4] == ["0", "0", "5", "3"]
        and sent[4]["function"]["name"] == "no_such_tool"
    )


@pytest.mark.parametrize("echo", [True, False])
@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_goes_back_under_the_name_received(start, name, echo):
    reply = chat(calls=[function(extra_content={"sig": "s"})], **{name: "Hmm."})
    run = start(reply, "Done.", echo_reasoning=echo)
    run.result()
    sent = run.requests[1]["messages"][1]
    assert {key: sent[key] for key in sent if "reason" in key} == ({name: "Hmm."} if echo else {})
    assert ("extra_content" in sent["tool_calls"][0]) == echo


@pytest.mark.parametrize("stream", [False, True])
def test_responses_items_go_back_whole_and_in_order(start, stream):
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"},
        said("Adding.", id="msg_1", phase="commentary"),
        {
            "type": "function_call",
            "id": "fc_1",
            "call_id": "c1",
            "name": "add",
            "arguments": '{"a": 4}',
        },
    ]
    bodies = [{"status": "completed", "output": output} for output in (items, [said("Four.")])]
    replies = [
        Raw([{"type": "response.completed", "response": b}] if stream else b) for b in bodies
    ]
    run = start(*replies, api="responses", stream=stream)
    assert run.result().answer == "Four."
    request = run.requests[1]
    output = {"type": "function_call_output", "call_id": "c1", "output": "4"}
    assert request["input"] == [{"role": "user", "content": "Go."}, *items, output]
    assert request["store"] is False and request["tools"][0]["strict"] is False


def test_a_cut_off_call_never_runs_and_text_is_never_executed(start):
    text = '{"name": "add", "arguments": {}}'
    run = start(chat(calls=[function()], finish="length"), text)
    assert run.result().answer == text
    assert outcomes(run) == ["invalid"] and "cut off" in observations(run)[0]


@pytest.mark.parametrize(
    "reply, status, answer, requests",
    [
        (chat(refusal="I cannot."), "refused", "I cannot.", 1),
        (chat("", finish="content_filter"), "refused", "content filter", 1),
        (chat("Half an", finish="length"), "limit_reached", "Half an", 1),
        (chat("", finish="length"), "limit_reached", "empty and used up its output limit", 3),
        (error(400, "bad call", code="tool_use_failed"), "limit_reached", "rejected", 3),
        (chat("x" * 3_000_000), "limit_reached", "too large", 3),
        (chat("a\ud800b"), "answered", "a\ufffdb", 1),
    ],
    ids=lambda value: str(value)[:12],
)
def test_how_a_run_ends(start, reply, status, answer, requests):
    run = start(reply)
    result = run.result()
    assert (result.status, len(run.requests)) == (status, requests) and answer in result.answer


def test_a_rejected_call_goes_back_to_the_model(start):
    run = start(error(400, "missing property b", code="tool_use_failed"), "Fixed.")
    assert run.result().answer == "Fixed."
    assert "missing property b" in run.requests[1]["messages"][-1]["content"]


def test_a_bad_key_fails_at_once_and_stays_out_of_the_history(start, monkeypatch):
    monkeypatch.setenv("MINE", "sk-very-private")
    run = start(error(401, "Incorrect key sk-very-private"), api_key_env="MINE")
    with pytest.raises(RunFailed, match="API key was refused"):
        run.result()
    assert len(run.requests) == 1 and "very-private" not in history(run).to_json()


def test_an_outage_is_ridden_out_and_shown(onceward, start):
    run = start(
        *[error(503, "overloaded")] * 3, error(429, "slow down", {"Retry-After": "3"}), "Back."
    )
    assert "overloaded" in run.until(lambda status: "retrying" in status)["retrying"]
    run.until(lambda status: "slow down" in status.get("retrying", ""))
    assert "overloaded" in onceward.wait(handle(run).query("status"))["retrying"]
    assert run.result().answer == "Back." and len(run.requests) == 5
    last = onceward.wait(run.run.audit())[-1]
    assert last["latency_ms"] >= 3000 and datetime.fromisoformat(last["time"]).tzinfo
    assert (OUTAGE.maximum_attempts - 5) * OUTAGE.maximum_interval.total_seconds() > 600


def test_a_fallback_takes_over_and_gets_no_foreign_reasoning(onceward, start):
    spare = onceward.enter(ScriptedModel(in_turn(call("add", a=7), "From the spare.")))
    run = start(
        chat(calls=[function()], reasoning="Private."), error(503, "down"), fallback=spare.model()
    )
    assert run.result().answer == "From the spare."
    assert (len(run.requests), len(spare.requests)) == (4, 2)
    assert "Private." not in json.dumps(spare.requests)


def test_streamed_text_arrives_early_and_is_dropped_after_a_retry(onceward, start):
    broken = Raw([delta(content="Wro"), 0.7, delta(content="ng"), 0.7])
    whole = Raw([delta(content="Ri"), 0.7, delta("stop", content="ght"), "[DONE]"])
    run = start(broken, whole, stream=True)

    async def read():
        return [
            (e.kind, e.data.get("text"))
            async for e in run.run.events()
            if e.kind in ("text", "discard")
        ]

    events = onceward.wait(read())
    cut = events.index(("discard", None))
    assert "Wrong".startswith("".join(text for _, text in events[:cut])) and cut > 0
    assert "".join(text for _, text in events[cut + 1 :]) == "Right"
    plain = start("Right")
    plain.result()
    assert (
        len(history(run).events) == len(history(plain).events) and "stream" not in plain.requests[0]
    )


def test_cancel_closes_the_request_to_the_model(onceward):
    asked, closed = threading.Event(), threading.Event()

    async def script(request):
        asked.set()
        try:
            await asyncio.sleep(60)
        finally:
            closed.set()

    run = onceward.start(Agent("a"), "Go.", script)
    assert asked.wait(30)
    assert "cancelled" in onceward.wait(run.run.cancel())["error"] and closed.wait(30)


class City(BaseModel):
    name: str
    people: int


def test_a_structured_answer_is_corrected_and_comes_back_typed(onceward):
    agent = Agent("a", output=City)
    run = onceward.start(
        agent, "Go.", ['{"name": "Oslo"}', 'Here:\n```json\n{"name": "Oslo", "people": 7}\n```']
    )
    assert run.result().output == City(name="Oslo", people=7)
    assert "people: Field required" in run.requests[1]["messages"][-1]["content"]
    assert onceward.wait(run.client.run("Go.", agent=agent)).output.people == 7
    hopeless = onceward.start(agent, "Go.", lambda _: "Oslo").result()
    assert (hopeless.status, hopeless.output, hopeless.usage.steps) == ("limit_reached", None, 3)


def test_cost_comes_from_the_price_list_and_is_limited(start):
    usage = {"prompt_tokens": 100_000, "completion_tokens": 10_000}
    replies = [chat(calls=[function(arguments=f'{{"a": {n}}}')], usage=usage) for n in range(9)]
    result = start(
        *replies, name="gpt-4o-mini", agent={"limits": Limits(max_cost_usd=0.05)}
    ).result()
    assert (result.status, result.usage.steps) == ("limit_reached", 3)
    assert result.usage.cost_usd == pytest.approx(3 * (0.1 * 0.15 + 0.01 * 0.6))
    assert start("Hi.").result().usage.cost_usd is None
    with pytest.raises(OncewardError, match="no price is known for scripted"):
        start("Hi.", agent={"limits": Limits(max_cost_usd=1)})


def test_real_schemas_register_and_their_calls_arrive_unchanged(onceward):
    records, received = shared_records("bfcl_sample.jsonl"), {}

    def stub(function):
        async def handler(ctx, arguments):
            call = {"name": function["name"], "arguments": arguments}
            received.setdefault(ctx.context["record"], []).append(call)

        return Tool.from_schema(**function, handler=handler, effect="read")

    def script(request):
        record = records[int(request["messages"][0]["content"])]
        offered = zip(record["functions"], request["tools"], strict=True)
        alias = {ours["name"]: theirs["function"]["name"] for ours, theirs in offered}
        assert all(len(name) <= 64 and "." not in name for name in alias.values())
        calls = [Call(alias[item["name"]], item["arguments"]) for item in record["calls"]]
        return calls if len(request["messages"]) == 1 else "Done."

    model = onceward.enter(ScriptedModel(script)).model()
    agents = [Agent(r["id"], tools=[*map(stub, r["functions"])], model=model) for r in records]
    client = onceward.serve(*agents)

    async def run_all():
        runs = [
            client.run(str(n), agent=r["id"], context={"record": n}) for n, r in enumerate(records)
        ]
        await asyncio.gather(*runs)

    onceward.wait(run_all(), 200)
    for number, record in enumerate(records):
        ours, theirs = (
            [json.dumps(c, sort_keys=True) for c in calls]
            for calls in (received[number], record["calls"])
        )
        assert sorted(ours) == sorted(theirs), record["id"]
    assert len(records) >= 200
