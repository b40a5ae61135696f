"""Temporal's real dev server, on loopback, for as long as the process that started it."""

import asyncio
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import platformdirs
from temporalio.client import Client
from temporalio.testing import WorkflowEnvironment

from onceward.core.errors import OncewardError
from onceward.runtime.connection import UI_PORT_OFFSET

TUNING = [
    "history.transferProcessorMaxPollRPS=10000",
    "system.enableActivityEagerExecution=true",
]
STARTUP_SECONDS = 60
# The server gets its own session, or Ctrl-C would stop it before writes in flight could report.
# This ends it when our end of the pipe closes, however our process ends.
WATCHDOG = """
import subprocess, sys, threading
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
def stop():
    import os, time
    os.read(0, 1); server.terminate(); time.sleep(3); server.kill()
threading.Thread(target=stop, daemon=True).start()
sys.exit(server.wait())
"""


async def find_binary() -> str:
    """`temporal` on PATH, else conda-forge's build, else the SDK's download."""
    if found := shutil.which("temporal"):
        return found
    try:  # This refuses a folder in which another user could swap the binary.
        cache = platformdirs.user_cache_path("onceward", ensure_exists=True)
    except OSError as error:
        raise OncewardError(
            f"No cache folder for the Temporal CLI ({error}). Put it on PATH."
        ) from None
    binary = cache / "temporal" / "bin" / "temporal"
    if not binary.exists() and shutil.which("micromamba"):
        print("Fetching the Temporal CLI from conda-forge, once.", file=sys.stderr)
        command = ["micromamba", "create", "-y", "-q", "-p", str(cache / "temporal")]
        command += ["--override-channels", "-c", "conda-forge", "temporalio-cli"]
        await asyncio.to_thread(subprocess.run, command, capture_output=True)
    if binary.exists():
        return str(binary)
    if not any(cache.glob("temporal-sdk-*")):
        try:
            await (await WorkflowEnvironment.start_local(download_dest_dir=str(cache))).shutdown()
        except RuntimeError:
            raise OncewardError(
                "The Temporal CLI could not be downloaded. Put `temporal` on PATH, "
                "or set TEMPORAL_ADDRESS to a running server."
            ) from None
    return str(max(cache.glob("temporal-sdk-*")))


def free_port() -> int:
    """A free port whose UI port is free too."""
    while True:
        with socket.socket() as grpc, socket.socket() as ui:
            grpc.bind(("127.0.0.1", 0))
            port: int = grpc.getsockname()[1]
            try:
                ui.bind(("127.0.0.1", port + UI_PORT_OFFSET))
            except (OSError, OverflowError):
                continue
            return port


class DevServer:
    def __init__(
        self, port: int | None = None, database: Path | None = None, config: Sequence[str] = ()
    ) -> None:
        self.config = [*TUNING, *config]
        self.port, self.database = port or free_port(), database
        self.address = f"127.0.0.1:{self.port}"
        self.ui_url = f"http://localhost:{self.port + UI_PORT_OFFSET}"

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        command = [await find_binary(), "server", "start-dev", "--ip", "127.0.0.1"]
        command += ["--port", str(self.port), "--log-level", "error"]
        command += [f"--dynamic-config-value={setting}" for setting in self.config]
        if self.database:
            self.database.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            command += ["--db-filename", str(self.database), "--sqlite-pragma", "journal_mode=WAL"]
        with tempfile.TemporaryFile("w+") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-ISc", WATCHDOG, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
            )
            for _ in range(STARTUP_SECONDS * 20):
                if self.process.poll() is not None:
                    break
                if await self._answers():
                    return
                await asyncio.sleep(0.05)
            await self.stop()
            log.seek(0)
            last_line = (log.read().strip().splitlines() or ["it did not answer"])[-1]
        raise OncewardError(f"The embedded Temporal server did not start: {last_line}")

    async def _answers(self) -> bool:
        try:
            await (await Client.connect(self.address)).count_workflows()
        except Exception:
            return False
        return True

    async def stop(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        await asyncio.to_thread(self.process.wait)
