"""Replies as providers really send them, over real HTTP through the `openai` SDK."""

import json

import openai
import pytest

from onceward import Model
from onceward.core.errors import UsageError
from onceward.models.endpoint import Endpoint, connection_pool
from onceward.models.errors import ModelError
from onceward.testing import Raw, ScriptedModel
from tests.models.wire import chat, delta, error, function, said
from tests.support import shared_records

HELLO = [{"role": "user", "content": "Hello."}]


@pytest.fixture
def server(onceward):
    return onceward.enter(ScriptedModel([]))


@pytest.fixture
def complete(onceward, server):
    pool = onceward.enter(connection_pool())

    def complete(reply, model=None, **options):
        endpoint = Endpoint(model or server.model(**options), pool)
        streamed = isinstance(reply.body, list) or "event-stream" in str(reply.headers)
        server.script = lambda _: reply
        return onceward.wait(endpoint.complete("", HELLO, [], "key", print if streamed else None))

    return complete


def piece(arguments, name=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


STREAMS = {
    "no index": [piece('{"a"', "f", id="1"), piece(":1}"), piece("{}", "g", id="2")],
    "no index or id": [piece('{"a":1}', "f"), piece("{}", "g")],
    "repeated index": [piece('{"a":1}', "f", index=0, id="1"), piece("{}", "g", index=0, id="2")],
    "repeated name": [
        piece('{"a"', "f", index=0),
        piece(":1}", "f", index=0),
        piece("{}", "g", index=1),
    ],
    "interleaved": [piece('{"a"', "f", index=0), piece("{}", "g", index=1), piece(":1}", index=0)],
    "placeholder": [piece({}, "f", index=0), piece('{"a":1}', index=0), piece("{}", "g", index=1)],
    "filter chunks": [{"choices": []}, piece({"a": 1}, "f"), {"choices": [{}]}, piece({}, "g")],
}


@pytest.mark.parametrize("ending", [[delta("stop")], ["[DONE]"]])
@pytest.mark.parametrize("chunks", STREAMS.values(), ids=STREAMS)
def test_streamed_calls_are_put_together(complete, chunks, ending):
    calls = complete(Raw(chunks + ending)).calls
    assert [(c["name"], json.loads(c["arguments"])) for c in calls] == [("f", {"a": 1}), ("g", {})]


def test_streamed_signatures_and_reasoning_are_kept(complete):
    signature = {"google": {"thought_signature": "s"}}
    details = [
        {"type": "t", "index": 0, **part}
        for part in ({"text": "a"}, {"text": "b"}, {"signature": "s"})
    ]
    chunks = [
        delta(reasoning="x", channel="analysis", reasoning_details=[part]) for part in details
    ]
    chunks += [piece("{}", "f"), delta(tool_calls=[{"extra_content": signature}]), "[DONE]"]
    reply = complete(Raw(chunks))
    assert reply.calls[0]["extra"] == {"extra_content": signature}
    whole = {"type": "t", "index": 0, "text": "ab", "signature": "s"}
    assert reply.extra == {"reasoning": "xxx", "reasoning_details": [whole]}


def test_a_line_separator_in_streamed_text_is_text(complete):
    event = json.dumps(delta("stop", content="a\u2028b"), ensure_ascii=False)
    assert complete(Raw([event])).text == "a\u2028b"


@pytest.mark.parametrize(
    "reply, kind",
    [
        *[(error(status, "busy"), "unavailable") for status in (408, 409, 429, 500, 503, 529)],
        (
            error(429, "You exceeded your current quota", status_="RESOURCE_EXHAUSTED"),
            "unavailable",
        ),
        (error(200, "upstream", code=429), "unavailable"),
        (Raw({"choices": None}), "unavailable"),
        (Raw("<html>Sign in</html>"), "unavailable"),
        (Raw([delta(content="cut")]), "unavailable"),
        (Raw([delta(content="a"), {"error": {"type": "overloaded_error"}}]), "unavailable"),
        (chat("The total is 12", finish="abort"), "unavailable"),
        (error(401, "bad key"), "fatal"),
        (error(429, "no money", code="insufficient_quota"), "fatal"),
        (error(200, "no money", code=402), "fatal"),
        (error(404, "no model", code="model_not_found"), "fatal"),
        (error(400, "too long", code="context_length_exceeded"), "overflow"),
        (error(400, "request (9000 tokens) exceeds the available context size"), "overflow"),
        (error(500, "Context size has been exceeded."), "overflow"),
        (error(400, "This model's maximum context length is 4096 tokens"), "overflow"),
        (
            Raw('[{"error": {"message": "The input token count (9) exceeds the maximum"}}]', 400),
            "overflow",
        ),
        (error(400, "bad call", code="tool_use_failed"), "malformed"),
        (error(500, "error parsing tool call: raw='{'"), "malformed"),
        (error(400, "filtered", code="content_filter"), "refused"),
    ],
)
def test_errors_are_classed_after_one_request(complete, server, reply, kind):
    with pytest.raises(ModelError) as caught:
        complete(reply)
    assert caught.value.kind == kind and len(server.requests) == 1


def test_a_client_of_the_user_s_does_not_retry_either(complete, server):
    model = Model("m", client=openai.AsyncOpenAI(base_url=server.url, api_key="k"))
    with pytest.raises(ModelError) as caught:
        complete(error(500, "down", {"Retry-After": "7"}), model)
    assert len(server.requests) == 1 and caught.value.retry_after == 7


def test_output_at_the_cap_counts_as_cut(complete, server):
    reply = chat(calls=[function()], finish="tool_calls", usage={"completion_tokens": 10})
    assert complete(reply, max_output_tokens=10).cut and server.requests[0]["max_tokens"] == 10
    assert not complete(reply, max_output_tokens=11).cut
    assert complete(Raw({"status": "incomplete", "output": [said("a")]}), api="responses").cut


@pytest.mark.parametrize(
    "url, api, chosen, cap",
    [
        ("https://api.openai.com/v1", None, "responses", "max_output_tokens"),
        ("https://x.openai.azure.com/openai/v1", None, "responses", "max_output_tokens"),
        ("https://api.openai.com/v1", "chat", "chat", "max_completion_tokens"),
        ("https://api.openai.com.proxy.test/v1", None, "chat", "max_tokens"),
    ],
)
def test_the_api_and_the_cap_s_name_follow_the_host(monkeypatch, url, api, chosen, cap):
    monkeypatch.setenv("KEY", "k")
    endpoint = Endpoint(
        Model("m", api=api, base_url=url, api_key_env="KEY", max_output_tokens=5), None
    )
    assert (endpoint.api, endpoint._settings) == (chosen, {cap: 5})


def test_a_key_goes_only_to_its_own_server(complete, server, monkeypatch):
    with pytest.raises(UsageError, match="Set OPENAI_API_KEY"):
        Endpoint(Model("m"), None)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai")
    monkeypatch.setenv("OTHER", "for-the-other")
    complete(chat("a"))
    with pytest.raises(ModelError) as caught:
        complete(error(401, "for-the-other is wrong"), api_key_env="OTHER")
    assert [h["Authorization"] for h in server.headers] == ["Bearer none", "Bearer for-the-other"]
    assert "for-the-other" not in str(caught.value)


def test_missing_usage_is_estimated_and_a_low_count_is_warned_of(complete, caplog):
    reply = complete(chat("word " * 300))
    assert reply.input_tokens > 0 and 300 < reply.output_tokens < 700
    complete(chat("a", usage={"prompt_tokens": 9}), settings={"padding": "x" * 50_000})
    assert "may be dropping the start" in caplog.text


def test_recorded_replies_of_real_providers(complete):
    kinds = {"tool_use_failed": "malformed", '"code": 429': "unavailable"}
    records = shared_records("recorded_replies.jsonl")
    for record in records:
        kind = "text/event-stream" if record["stream"] else "application/json"
        raw, expect = (
            Raw(record["body"], record["status"], {"Content-Type": kind}),
            record["expect"],
        )
        try:
            reply = complete(raw, api=record["api"])
        except ModelError as failure:
            expected = next((kinds[sign] for sign in kinds if sign in record["body"]), "fatal")
            assert not any(expect.values()) and failure.kind == expected, record["id"]
            continue
        calls = [{"name": call["name"], "arguments": call["arguments"]} for call in reply.calls]
        assert any(expect.values()), record["id"]
        assert (calls, reply.text) == (expect["tool_calls"], expect["text"] or ""), record["id"]
    assert len(records) >= 100
