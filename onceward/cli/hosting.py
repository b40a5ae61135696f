"""Finding a Temporal server, or starting the embedded one."""

import contextlib
from collections.abc import AsyncIterator

from temporalio.client import Client
from temporalio.runtime import Runtime

from onceward.cli.output import say
from onceward.runtime import connection
from onceward.runtime.settings import Settings, data_folder


@contextlib.asynccontextmanager
async def server(
    settings: Settings, runtime: Runtime | None = None
) -> AsyncIterator[tuple[Client, bool]]:
    """A client, and whether this process owns the server."""
    try:
        client = await connection.connect(settings, runtime=runtime)
    except connection.NoServer:
        if connection.configuration().get("target_host"):
            raise
    else:
        yield client, False
        return
    from onceward.runtime.devserver import DevServer

    database = data_folder() / "temporal.sqlite"
    async with DevServer(connection.USUAL_PORT, database) as embedded:
        say(
            f"Started an embedded Temporal server, which stops with this command. "
            f"UI: {embedded.ui_url}  Data: {database}"
        )
        yield await connection.connect(settings, runtime=runtime), True
