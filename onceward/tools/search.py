"""`web_search`: keyless through ddgs, or through a SearXNG server."""

from typing import Annotated

import httpx2
from pydantic import Field

from onceward.core.errors import RetryableError, ToolError
from onceward.core.text import Json, clip
from onceward.runtime import settings
from onceward.toolkit.definition import Tool, call, tool

RESULTS = 8
SECONDS = 15

Query = Annotated[str, Field(min_length=1, max_length=500)]


def _hit(title: object, url: object, snippet: object) -> Json:
    return {
        "title": clip(str(title or ""), 200),
        "url": url,
        "snippet": clip(str(snippet or ""), 500),
    }


async def _ask_searxng(url: str, query: str) -> list[Json]:
    async with httpx2.AsyncClient(timeout=SECONDS) as client:
        endpoint = f"{url.rstrip('/').removesuffix('/search')}/search"
        response = await client.get(endpoint, params={"q": query, "format": "json"})
    if response.status_code == 429 or response.is_server_error:
        raise RetryableError(f"SearXNG answered {response.status_code}.")
    if not response.is_success:
        raise ToolError(f"SearXNG answered {response.status_code}. Is its JSON format on?")
    found = response.json()["results"][:RESULTS]
    return [_hit(item.get("title"), item.get("url"), item.get("content")) for item in found]


def searxng(url: str) -> Tool:
    """`web_search` through your own SearXNG server, which must allow the JSON format."""

    @tool(effect="read", untrusted=True)
    async def web_search(query: Query) -> list[Json]:
        """Search the web. Each result has a title, a URL and a snippet."""
        return await _ask_searxng(url, query)

    return web_search


@tool(effect="read", untrusted=True)
async def web_search(query: Query) -> list[Json]:
    """Search the web. Each result has a title, a URL and a snippet."""
    # Read at each call: importing a tool must not load `.env`, which the worker does later.
    if url := settings.Settings().searxng_url:
        return await _ask_searxng(url, query)
    ddgs = await call(settings.require, "ddgs", "web", "web_search")
    try:
        found = await call(lambda: ddgs.DDGS(timeout=SECONDS).text(query, max_results=RESULTS))
    except ddgs.exceptions.DDGSException as error:
        if "No results" in str(error):
            return []
        raise RetryableError(f"The search failed: {error}") from None
    return [_hit(item.get("title"), item.get("href"), item.get("body")) for item in found]
