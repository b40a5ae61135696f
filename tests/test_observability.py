import json
import logging
import re

import httpx2
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from pydantic import BaseModel, SecretStr

from onceward import Agent, tool
from onceward.runtime.devserver import free_port
from onceward.testing import call
from tests.support import QUICK, ROOT, Site, eventually, history, observations, program


def test_logs_spans_and_metrics_of_a_real_worker(onceward, processes, ledger):
    spans, metrics, prometheus = [], f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"

    async def collect(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return web.Response()

    scrape = [
        {"job_name": "w", "scrape_interval": "1s", "static_configs": [{"targets": [metrics]}]}
    ]
    (processes.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": scrape}))
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    processes.spawn(program("prometheus"), *options, f"--web.listen-address={prometheus}")
    script = [call("echo", text="ab", times=500), call("gated_mail", item="x"), "Done."]
    processes.model(onceward, script)
    processes.env |= {
        "LEDGER_URL": f"http://127.0.0.1:{free_port()}",  # Nothing listens, so the mail is unknown.
        "OTEL_EXPORTER_OTLP_ENDPOINT": onceward.enter(Site(collect)).url,
        "ONCEWARD_METRICS": metrics,
        "ONCEWARD_MODEL": "gpt-4o-mini",
    }
    first = processes.worker()
    run = processes.start(onceward)
    run.pending()
    first.terminate()
    first.wait()
    lines = [json.loads(line) for line in first.log().splitlines() if line.startswith("{")]
    assert [line["event"] for line in lines] == ["model_call", "tool_call", "model_call"]
    assert lines[1]["arguments"] == {"text": "ab", "times": 500} and len(lines[1]["result"]) == 200
    assert (
        lines[1]["workflow_id"] == run.run.id and lines[1]["run_id"] and lines[1]["latency_ms"] >= 0
    )
    names = ["chat gpt-4o-mini", "chat gpt-4o-mini", "execute_tool echo", "invoke_agent tester"]
    assert sorted(span.name for span in spans) == names
    assert {span.trace_id.hex() for span in spans} == {line["trace_id"] for line in lines}
    assert {"gen_ai.operation.name", "gen_ai.usage.input_tokens"} <= {
        a.key for a in spans[0].attributes
    }

    def value(query):
        try:
            found = httpx2.get(f"http://{prometheus}/api/v1/query", params={"query": query}).json()
            return float(found["data"]["result"][0]["value"][1])
        except (httpx2.HTTPError, ValueError, LookupError):
            return None

    processes.worker()  # It replays the run, which must count nothing again.
    eventually(lambda: value("onceward_waiting_approvals"))
    run.approve()
    run.result()
    eventually(
        lambda: (
            value('onceward_tokens_total{type="output"}') == 10
            and value("onceward_unknown_effects_total")
        )
    )
    assert (
        value("sum(onceward_tool_calls_total)")
        == value('onceward_tool_calls_total{outcome="unknown"}')
        == 1
    )
    assert (
        value("onceward_cost_microdollars_total") > 0
        and value("sum(onceward_call_seconds_count)") == 2
    )
    for name in set(
        re.findall(r"onceward_\w+", (ROOT / "deploy/prometheus/alerts.yml").read_text())
    ):
        assert value(name) is not None, name


def test_secrets_stay_out_of_logs_and_errors(onceward, caplog, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "tok-from-the-env")

    class Login(BaseModel):
        password: SecretStr

    @tool(effect="read")
    def login(given: Login) -> Login:
        return given

    @tool(effect="read", retry=QUICK)
    def fail() -> None:
        raise OSError("tok-from-the-env https://me:" + "in-the-url@host/ Bearer " + "in-a-header")

    calls = [
        call("login", given={"password": "typed-secret"}),
        call("login", given="typed-secret"),
        call("fail"),
    ]
    with caplog.at_level(logging.INFO, "onceward"):
        run = onceward.start(Agent("a", tools=[login, fail]), "Go.", [calls, "Done."])
        run.result()
    assert "tool_call" in caplog.text and "typed-secret" not in caplog.text
    stored = b"".join(event.SerializeToString() for event in history(run).events).decode("latin-1")
    for secret in ("tok-from-the-env", "in-the-url", "in-a-header"):
        assert secret not in stored + str(observations(run)) + "".join(
            r.message for r in caplog.records if r.name == "onceward.calls"
        )
