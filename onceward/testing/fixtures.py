"""The pytest plugin: the `onceward` fixture, on one dev server for the whole session."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal

    from onceward.testing.kit import Kit


@pytest.fixture(scope="session")
def onceward_portal() -> Iterator["BlockingPortal"]:
    """An event loop in a thread, so that tests need no async plugin."""
    from anyio.from_thread import start_blocking_portal

    with start_blocking_portal() as portal:
        yield portal


@pytest.fixture(scope="session")
def onceward_address(onceward_portal: "BlockingPortal") -> Iterator[str]:
    """Override this to use another server."""
    from onceward.runtime.devserver import DevServer

    with onceward_portal.wrap_async_context_manager(DevServer()) as server:
        yield server.address


@pytest.fixture
def onceward(
    onceward_portal: "BlockingPortal",
    onceward_address: str,
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
) -> Iterator["Kit"]:
    from onceward.testing.kit import Kit

    monkeypatch.setenv("ONCEWARD_STORE", str(tmp_path / "results"))
    with Kit(onceward_portal, onceward_address) as kit:
        yield kit
