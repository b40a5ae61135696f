"""`onceward worker`."""

import asyncio
import contextlib
import gc
import logging
import signal
from argparse import Namespace

from temporalio.runtime import PrometheusConfig, Runtime, TelemetryConfig

from onceward.cli import app, hosting
from onceward.core.errors import UsageError
from onceward.runtime.settings import Settings
from onceward.runtime.worker import serving

logger = logging.getLogger("onceward")

LATENCY_BUCKETS = [0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 600]
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


def _runtime(settings: Settings) -> Runtime | None:
    if not settings.metrics:
        return None
    prometheus = PrometheusConfig(
        settings.metrics,
        counters_total_suffix=True,
        histogram_bucket_overrides={"onceward_call_seconds": LATENCY_BUCKETS},
    )
    try:
        return Runtime(telemetry=TelemetryConfig(metrics=prometheus))
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"ONCEWARD_METRICS cannot be served at {settings.metrics}: {error}"
        ) from None


def _log_to_stderr(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logger.setLevel(level)
    calls = logging.getLogger("onceward.calls")  # Bare JSON lines.
    calls.addHandler(logging.StreamHandler())
    calls.propagate = False


def _spare_the_collector() -> None:
    """What start-up loaded stays for good, so it need not be walked again and again."""
    gc.freeze()
    gc.set_threshold(20_000, 5, 2)


async def worker_command(args: Namespace, settings: Settings) -> None:
    _log_to_stderr(settings.log_level)
    agents = app.load(args.app or settings.app)
    stop = asyncio.get_running_loop().create_future()

    def on_signal(number: int) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.
        if not stop.done():
            stop.set_result(None)

    async with (
        hosting.server(settings, _runtime(settings)) as (client, _),
        serving(client, agents, settings.task_queue, on_ready=_spare_the_collector) as running,
    ):
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:  # nohup
                with contextlib.suppress(NotImplementedError):
                    asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        served = ", ".join(agent.name for agent in agents)
        level = max(logging.INFO, logger.level)
        logger.log(
            level, "worker ready: serving %s on the task queue %s", served, settings.task_queue
        )
        await asyncio.wait([stop, running], return_when=asyncio.FIRST_COMPLETED)
        logger.info("worker stopping, after the calls in flight")
