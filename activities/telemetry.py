"""One log line, one span and one latency sample for each attempt at a call."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from temporalio import activity
from temporalio.common import MetricMeter

from onceward.core.payloads import Caller
from onceward.core.text import Json, clip
from onceward.runtime import redaction

if TYPE_CHECKING:
    from onceward.activities.tracing import Tracing

calls_logger = logging.getLogger("onceward.calls")

MAX_RESULT = 200
MAX_ARGUMENTS = 2000
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Telemetry:
    def __init__(self) -> None:
        self.tracing: Tracing | None = None
        self._metered = False

    def measure_with(self, meter: MetricMeter) -> None:
        self._metered = True
        self._latency = meter.create_histogram_float("onceward_call_seconds", "Time per attempt")
        self._model_calls = meter.create_counter("onceward_model_calls", "Model requests")
        self._tokens = meter.create_counter("onceward_tokens", "Tokens")
        self._cost = meter.create_counter("onceward_cost_microdollars", "Cost of model calls")

    def turn(
        self, caller: Caller, agent: str, first: bool
    ) -> contextlib.AbstractContextManager[None]:
        """The first model call of a turn opens the span that the turn's calls hang on."""
        if first and self.tracing:
            return self.tracing.turn(caller, agent)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def call(self, kind: str, name: str, caller: Caller) -> Iterator[Json]:
        """The caller adds the outcome and what else it knows to the record."""
        record: Json = {"event": f"{kind}_call", "name": name}
        began = time.time()
        try:
            yield record
        except BaseException as error:
            record["outcome"] = "failed" if isinstance(error, Exception) else "cancelled"
            record["result"] = redaction.describe(error)
            raise
        finally:
            self._report(kind, record, caller, began)

    def _report(self, kind: str, record: Json, caller: Caller, began: float) -> None:
        seconds, info = time.time() - began, activity.info()
        record["latency_ms"] = round(seconds * 1000, 1)
        if self.tracing:
            self.tracing.call(kind, record, caller, began)
        if self._metered:
            self._latency.record(seconds, {"kind": kind, "name": record["name"]})
            if kind == "model":
                self._count_model_call(record)
        if calls_logger.isEnabledFor(logging.INFO):
            if len(arguments := _encode(record.get("arguments"))) > MAX_ARGUMENTS:
                record["arguments"] = clip(arguments, MAX_ARGUMENTS)
            record.update(
                result=clip(record["result"], MAX_RESULT),
                time=round(began, 3),
                attempt=info.attempt,
                workflow_id=info.workflow_id,
                run_id=info.workflow_run_id,
                # The second field of a W3C traceparent.
                trace_id=caller["trace"][3:35]
                if "trace" in caller
                else caller["scope"].replace("-", ""),
            )
            calls_logger.info(_encode(record))

    def _count_model_call(self, record: Json) -> None:
        model = {"model": record["name"]}
        self._model_calls.add(1, {**model, "outcome": record["outcome"]})
        for direction in ("input", "output"):
            self._tokens.add(record.get(f"{direction}_tokens", 0), {**model, "type": direction})
        if record.get("cost_usd"):
            self._cost.add(round(record["cost_usd"] * 1e6), model)
