"""Everything that makes a Temporal `Worker` serve agents."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.client import Client
from temporalio.common import MetricMeter, RawValue
from temporalio.plugin import SimplePlugin
from temporalio.runtime import Runtime
from temporalio.service import RPCError
from temporalio.worker import Worker, WorkerConfig

from onceward.activities import executions
from onceward.activities.catalog import Catalog, with_subagents
from onceward.activities.helpers import HelperActivities
from onceward.activities.model import ModelActivities
from onceward.activities.telemetry import Telemetry
from onceward.activities.tool import ToolActivities
from onceward.activities.transcripts import Transcripts
from onceward.agent import Agent
from onceward.client import inbox
from onceward.core import names
from onceward.core.errors import UsageError
from onceward.runtime import settings
from onceward.runtime.sandbox import sharing_our_modules
from onceward.runtime.store import Store
from onceward.toolkit.definition import Tool
from onceward.workflows.agent import AgentWorkflow
from onceward.workflows.limiter import RateLimiter

logger = logging.getLogger("onceward")

SHUTDOWN_MARGIN = 5
STREAM_THROTTLE = timedelta(milliseconds=50)
INBOX_GAUGE_INTERVAL = 15
RPC_TIMEOUT = timedelta(seconds=5)


class OncewardPlugin(SimplePlugin):
    """`Worker(client, task_queue=..., plugins=[OncewardPlugin(agent)])`. Also fits a `Replayer`."""

    def __init__(self, *agents: Agent) -> None:
        self.agents = agents
        self.ready = asyncio.Event()
        self._catalog, self._telemetry = Catalog(), Telemetry()
        transcripts = Transcripts()
        model = ModelActivities(self._catalog, transcripts, self._telemetry)
        tools = ToolActivities(self._catalog, transcripts, self._telemetry)
        self._tools = tools
        helpers = HelperActivities(self._catalog)
        super().__init__(
            "onceward",
            workflows=[AgentWorkflow, RateLimiter],
            activities=[
                *(model.ask, model.shrink, tools.run, tools.reconcile),
                *(executions.read_branches, executions.predecessor),
                *(
                    helpers.replan,
                    helpers.check_deadline,
                    helpers.notify,
                    helpers.reserve,
                    helpers.store,
                ),
            ],
            workflow_runner=sharing_our_modules,
        )

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        if not self.agents:
            raise UsageError("A worker needs at least one agent.")
        tools = [item for agent in with_subagents(self.agents) for item in agent.tools]
        if config["activities"]:
            # A call is an activity named after its tool. The worker refuses a name that it has
            # twice, so none of the host's activities can be taken for a tool.
            named = {item.name for item in tools if isinstance(item, Tool)}
            config["activities"] = [*config["activities"], *map(self._tool_activity, named)]
        writes = [item for item in tools if not isinstance(item, Tool) or item.effect != "read"]
        longest = max((item.timeout_seconds for item in writes), default=0)
        config["graceful_shutdown_timeout"] = max(
            config["graceful_shutdown_timeout"], timedelta(seconds=longest + SHUTDOWN_MARGIN)
        )
        # Streamed text travels in heartbeats.
        config["max_heartbeat_throttle_interval"] = min(
            config["max_heartbeat_throttle_interval"], STREAM_THROTTLE
        )
        return super().configure_worker(config)

    def _tool_activity(self, name: str) -> Callable[[RawValue], Awaitable[Any]]:
        @activity.defn(name=name)
        async def run(given: RawValue) -> Any:
            return await self._tools.run([given])

        return run

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        client, configured = worker.client, settings.load()
        async with contextlib.AsyncExitStack() as stack:
            store = Store(configured.store, client.data_converter.payload_codec)
            await self._catalog.open(self.agents, configured.model, store, stack)
            self._catalog.indexed = await _register_search_attribute(client)
            meter = (client.service_client.config.runtime or Runtime.default()).metric_meter
            if meter is not MetricMeter.noop:
                self._catalog.metered = True
                self._telemetry.measure_with(meter)
                stack.callback(asyncio.create_task(_gauge_inbox(client, meter)).cancel)
            if _tracing_is_on():
                settings.require("opentelemetry.sdk", "otel", "Tracing")
                from onceward.activities.tracing import Tracing

                self._telemetry.tracing = Tracing()
                stack.callback(self._telemetry.tracing.close)
            self.ready.set()
            await next(worker)


def _tracing_is_on() -> bool:
    get = os.environ.get
    if get("OTEL_SDK_DISABLED", "").lower() == "true" or get("OTEL_TRACES_EXPORTER") == "none":
        return False
    switches = ("TRACES_EXPORTER", "EXPORTER_OTLP_ENDPOINT", "EXPORTER_OTLP_TRACES_ENDPOINT")
    return any(get(f"OTEL_{name}") for name in switches)


async def _register_search_attribute(client: Client) -> bool:
    """Whether runs may set it. Setting one that is not registered leaves a run stuck."""
    keyword_list = IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD_LIST
    request = AddSearchAttributesRequest(
        namespace=client.namespace, search_attributes={names.SEARCH_ATTRIBUTE: keyword_list}
    )
    if await inbox.is_indexed(client):
        return True
    try:
        await client.operator_service.add_search_attributes(request, timeout=RPC_TIMEOUT)
    except RPCError as error:  # Another worker may have been first.
        logger.debug("%s was not registered: %s", names.SEARCH_ATTRIBUTE, error)
    return await inbox.is_indexed(client)


async def _gauge_inbox(client: Client, meter: MetricMeter) -> None:
    count = meter.create_gauge("onceward_waiting_approvals", "Calls waiting in the namespace")
    oldest = meter.create_gauge(
        "onceward_oldest_approval_seconds", "How long the oldest has waited"
    )
    while True:
        try:
            since = [call["since"] for call in await inbox.scan(client)]
        except Exception as error:
            logger.warning("Waiting approvals could not be counted: %s", error)
        else:
            count.set(len(since))
            oldest.set(max(0, int(time.time() - min(since))) if since else 0)
        await asyncio.sleep(INBOX_GAUGE_INTERVAL)
