"""OpenTelemetry spans under the GenAI conventions. They hold no prompt, argument or result."""

import contextlib
import os
from collections.abc import Iterator

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from temporalio import activity

from onceward.core.payloads import Caller
from onceward.core.text import Json
from onceward.runtime.settings import require

_W3C = TraceContextTextMapPropagator()


def _exporter() -> SpanExporter:
    if os.environ.get("OTEL_TRACES_EXPORTER") == "console":
        return ConsoleSpanExporter()
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    transport = "grpc" if protocol == "grpc" else "http"
    module = require(
        f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter", "otel", "Tracing"
    )
    exporter: SpanExporter = module.OTLPSpanExporter()
    return exporter


class Tracing:
    def __init__(self) -> None:
        provider = trace.get_tracer_provider()
        self._own: TracerProvider | None = None
        if not isinstance(provider, TracerProvider):  # The application has not set one up.
            resource = Resource.create()
            if str(resource.attributes["service.name"]).startswith("unknown_service"):
                resource = resource.merge(Resource({"service.name": "onceward"}))
            provider = self._own = TracerProvider(resource=resource)
            provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = provider.get_tracer("onceward")

    def close(self) -> None:
        if self._own:
            self._own.shutdown()

    @contextlib.contextmanager
    def turn(self, caller: Caller, agent: str) -> Iterator[None]:
        span = self._tracer.start_span(
            f"invoke_agent {agent}",
            _W3C.extract({"traceparent": caller["trace"]}) if "trace" in caller else None,
            attributes={**_common("invoke_agent", caller), "gen_ai.agent.name": agent},
        )
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, trace.set_span_in_context(span))
        caller["trace"] = carrier["traceparent"]
        try:
            yield
        finally:
            span.end()

    def call(self, kind: str, record: Json, caller: Caller, began: float) -> None:
        operation, name = "chat" if kind == "model" else "execute_tool", record["name"]
        attributes: Json = _common(operation, caller)
        if kind == "model":
            attributes |= {"gen_ai.provider.name": "openai", "gen_ai.request.model": name}
            if "server" in record:
                attributes["server.address"] = record["server"]
                attributes["gen_ai.usage.input_tokens"] = record["input_tokens"]
                attributes["gen_ai.usage.output_tokens"] = record["output_tokens"]
        else:
            attributes |= {"gen_ai.tool.name": name, "gen_ai.tool.type": "function"}
            attributes["gen_ai.tool.call.id"] = record["key"]
        span = self._tracer.start_span(
            f"{operation} {name}",
            _W3C.extract({"traceparent": caller.get("trace", "")}),
            trace.SpanKind.CLIENT if kind == "model" else trace.SpanKind.INTERNAL,
            attributes,
            start_time=int(began * 1e9),
        )
        if record["outcome"] not in ("ok", "not_found"):
            span.set_attribute("error.type", record["outcome"])
            span.set_status(trace.StatusCode.ERROR)
        span.end()


def _common(operation: str, caller: Caller) -> dict[str, str]:
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.conversation.id": caller["scope"],
        "temporal.workflow.id": activity.info().workflow_id or "",
    }
