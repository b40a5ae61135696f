"""`fetch_url`: a public web page as readable text."""

import asyncio
import socket
import warnings
from collections.abc import Callable

import aiohttp
from aiohttp import AddrInfoType
from yarl import URL

from onceward.core.errors import RetryableError, ToolError
from onceward.core.urls import is_public
from onceward.runtime.settings import require
from onceward.toolkit.definition import Tool, call, tool

with warnings.catch_warnings(action="ignore"):  # About SOCKS support, which is not used.
    trafilatura = require("trafilatura", "web", "fetch_url")

MAX_BYTES = 2_000_000
MAX_HEADER = 65_536
SECONDS = 20
MAX_REDIRECTS = 5


class _NotPublic(Exception):
    pass


def _readable(body: bytes, response: aiohttp.ClientResponse) -> str:
    kind = response.content_type
    try:
        decoded = body.decode(response.charset or "utf-8", "replace")
    except LookupError:
        decoded = body.decode(errors="replace")
    if "html" in kind:
        page = decoded if response.charset else body  # It may name its own.
        text = trafilatura.extract(
            page,
            url=str(response.url),
            include_links=True,
            favor_recall=True,
            output_format="markdown",
        )
        return str(text or trafilatura.html2txt(page) or decoded[:1000])
    if kind.startswith("text/") or kind.endswith(("json", "xml")):
        return decoded
    raise ToolError(f"The page is {kind}, not text.")


def fetcher(may_connect: Callable[[str], bool], seconds: float = SECONDS) -> Tool:
    """`fetch_url`, for the IP addresses that `may_connect` accepts."""

    def open_socket(address: AddrInfoType) -> socket.socket:
        # Called for each connection, after DNS, so neither a name nor a redirect gets around it.
        family, kind, protocol, _, target = address
        if not may_connect(str(target[0])):
            raise _NotPublic
        return socket.socket(family, kind, protocol)

    @tool(effect="read", untrusted=True, url_argument="url", timeout=seconds + 15)
    async def fetch_url(url: str) -> str:
        """Fetch a public web page, as readable text."""
        # One address at a time: a race between addresses would swallow the refusal.
        connector = aiohttp.TCPConnector(socket_factory=open_socket, happy_eyeballs_delay=None)
        body = bytearray()
        try:
            async with (
                aiohttp.ClientSession(
                    connector=connector, max_field_size=MAX_HEADER, max_line_size=MAX_HEADER
                ) as session,
                asyncio.timeout(seconds),
            ):
                if URL(url).scheme not in ("http", "https"):
                    raise ToolError("Only http and https URLs can be fetched.")
                async with session.get(url, max_redirects=MAX_REDIRECTS + 1) as response:
                    if response.status in (429, 502, 503, 504):
                        raise RetryableError(f"The server answered {response.status}.")
                    if not response.ok:
                        raise ToolError(f"The server answered {response.status}.")
                    while len(body) <= MAX_BYTES and (chunk := await response.content.read(65536)):
                        body += chunk
        except _NotPublic:
            raise ToolError("Refused: that leads to an address that is not public.") from None
        except TimeoutError:
            raise ToolError(f"The page took over {seconds:g} seconds.") from None
        except aiohttp.TooManyRedirects:
            raise ToolError("The page redirects too often.") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise ToolError(
                f"The page cannot be fetched: {type(error).__name__}: {error}"
            ) from None
        text: str = await call(_readable, bytes(body[:MAX_BYTES]), response)
        return text + f"\n[Only the first {MAX_BYTES:,} bytes were read.]" * (len(body) > MAX_BYTES)

    return fetch_url


fetch_url = fetcher(is_public)
