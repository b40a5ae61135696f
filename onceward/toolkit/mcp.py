"""Tools from an MCP server, over stdio or streamable HTTP."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import httpx2

from onceward.core.durations import seconds
from onceward.core.errors import OncewardError, RetryableError, ToolError, UsageError
from onceward.core.plans import DEFAULT_TIMEOUT
from onceward.core.text import Json
from onceward.runtime import redaction
from onceward.runtime.settings import require
from onceward.toolkit.definition import Options, Tool, ToolContext, Toolset

require("mcp", "mcp", "MCP")

import mcp  # noqa: E402
from mcp.client.streamable_http import streamable_http_client  # noqa: E402

KEY_IN_META = "idempotency_key"
CONNECT_SECONDS = 20
PROBE_SECONDS = 5
MAX_PAGES = 100
MAX_EVENT_BYTES = 64_000_000


class MCP(Toolset):
    """A server's own hints are not trusted: each tool is `once`, gated and untrusted, unless
    `options` says otherwise for it by name."""

    def __init__(
        self,
        server: str | Sequence[str],
        *,
        options: Mapping[str, Options] | None = None,
        only: Sequence[str] | None = None,
        prefix: str = "",
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if not server or (
            isinstance(server, str) and not server.startswith(("http://", "https://"))
        ):
            raise UsageError("MCP takes an http(s) URL, or a command as a list of words.")
        self.server, self.env, self.headers = server, dict(env or {}), dict(headers or {})
        self.options, self.only, self.prefix = options or {}, only, prefix
        self.label = redaction.redact(server if isinstance(server, str) else " ".join(server[:2]))
        timeouts = [seconds(item.get("timeout", DEFAULT_TIMEOUT)) for item in self.options.values()]
        self.timeout_seconds = max([DEFAULT_TIMEOUT, *timeouts])
        redaction.remember_named(self.env | self.headers)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[list[Tool]]:
        link = _Link(self)
        try:
            yield self._tools(link, await link.list_tools())
        finally:
            await link.close()

    def _tools(self, link: "_Link", listed: list[mcp.types.Tool]) -> list[Tool]:
        offered = {item.name for item in listed}
        if missing := {*self.options, *(self.only or ())} - offered:
            known = ", ".join(sorted(offered))
            raise UsageError(
                f"MCP server {self.label} has no tool {min(missing)}. It has: {known}."
            )
        tools = []
        for item in listed:
            if self.only is None or item.name in self.only:
                options: Options = {"untrusted": True, "health": link.connected}
                options |= self.options.get(item.name, {})
                is_read = options.get("effect") == "read"
                tools.append(
                    Tool.from_schema(
                        name=self.prefix + item.name,
                        description=item.description or "",
                        parameters=item.input_schema,
                        handler=partial(link.call, item.name, is_read),
                        **options,
                    )
                )
        return tools


class _Link:
    """One connection at a time, each held by a task of its own, as anyio demands."""

    def __init__(self, toolset: MCP) -> None:
        self._toolset = toolset
        self._client: mcp.Client | None = None
        self._holders: set[asyncio.Task[None]] = set()
        self._lock = asyncio.Lock()
        self._calls = 0

    async def _hold(self, opened: asyncio.Future[mcp.Client]) -> None:
        toolset, server = self._toolset, self._toolset.server
        try:
            async with contextlib.AsyncExitStack() as stack:
                target: Any
                if isinstance(server, str):
                    timeout = httpx2.Timeout(None, connect=PROBE_SECONDS)
                    http = httpx2.AsyncClient(headers=toolset.headers, timeout=timeout)
                    await stack.enter_async_context(http)
                    target = streamable_http_client(
                        server, http_client=http, max_sse_event_size=MAX_EVENT_BYTES
                    )
                else:
                    target = mcp.StdioServerParameters(
                        command=server[0], args=list(server[1:]), env=toolset.env
                    )
                opened.set_result(await stack.enter_async_context(mcp.Client(target)))
                await asyncio.Future()
        except Exception as error:
            if not opened.done():
                opened.set_exception(error)

    async def connected(self) -> mcp.Client:
        """A connection that has just answered, so that no write is sent into a dead one."""
        async with self._lock:
            if self._client:
                try:
                    async with asyncio.timeout(PROBE_SECONDS):
                        await self._client.list_tools(cache_mode="bypass")
                    return self._client
                except TimeoutError:
                    if self._calls:  # It may only be busy, and closing would cut a write off.
                        return self._client
                except Exception:
                    pass
                await self.close()
            opened: asyncio.Future[mcp.Client] = asyncio.Future()
            self._holders.add(asyncio.create_task(self._hold(opened)))
            try:
                self._client = await asyncio.wait_for(opened, CONNECT_SECONDS)
            except Exception as error:
                await self.close()
                cause = redaction.describe(error)
                raise RetryableError(f"MCP server {self._toolset.label} is down: {cause}") from None
            return self._client

    async def close(self) -> None:
        holders, self._holders, self._client = self._holders, set(), None
        for holder in holders:
            holder.cancel()
        await asyncio.gather(*holders, return_exceptions=True)

    async def list_tools(self) -> list[mcp.types.Tool]:
        try:
            client = await self.connected()
        except RetryableError as error:
            raise OncewardError(str(error)) from None
        tools: list[mcp.types.Tool] = []
        cursor = None
        for _ in range(MAX_PAGES):
            page = await asyncio.wait_for(client.list_tools(cursor=cursor), CONNECT_SECONDS)
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools
        raise OncewardError(
            f"MCP server {self._toolset.label} lists over {MAX_PAGES} pages of tools."
        )

    async def call(self, name: str, is_read: bool, ctx: ToolContext, arguments: Json) -> Any:
        client = await self.connected()
        meta = cast(Any, {KEY_IN_META: ctx.idempotency_key})
        self._calls += 1
        try:
            # Not `Client.call_tool`, which can send a call again by itself.
            result = await client.session.call_tool(name, arguments, meta=meta)
        finally:
            self._calls -= 1
        parts = [
            getattr(part, "text", None)
            or getattr(getattr(part, "resource", None), "text", None)
            or f"[{part.type} {getattr(part, 'uri', 'content, not shown')}]"
            for part in result.content
        ]
        if result.is_error:
            # MCP reports a crash after the effect in the same way as a refusal before it.
            raise (ToolError if is_read else RuntimeError)("\n".join(parts))
        return "\n".join(parts) if parts else result.structured_content
