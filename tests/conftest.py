import asyncio
import os

import pytest

from onceward.runtime.devserver import DevServer
from tests.support import Ledger, Processes

SHARED_SERVER = "TEST_TEMPORAL_ADDRESS"
# No test may reach the developer's own server, model or collector.
for name in list(os.environ):
    if name.startswith(("ONCEWARD_", "OPENAI_", "TEMPORAL_", "OTEL_")):
        del os.environ[name]
os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull


def pytest_configure(config):
    """One dev server for all of pytest's worker processes."""
    if SHARED_SERVER not in os.environ:
        server = DevServer()
        asyncio.run(server.start())
        os.environ[SHARED_SERVER] = server.address
        config.add_cleanup(lambda: asyncio.run(server.stop()))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def onceward_address():
    return os.environ[SHARED_SERVER]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Away from any `.env`, and with an environment that the test may change."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def ledger(onceward):
    return onceward.enter(Ledger())


@pytest.fixture
def processes(onceward, tmp_path):
    with Processes(onceward.address, tmp_path) as started:
        yield started
