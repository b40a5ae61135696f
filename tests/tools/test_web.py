import asyncio

import ddgs
import pytest
from aiohttp import web

from onceward import ToolError
from onceward.tools import fetch, fetch_url, searxng, web_search
from tests.support import Site

PAGE = """<html><head><title>Tea</title><script>secret()</script></head><body><article><h1>Tea</h1>
<p>Caf\xe9s serve tea, which is made by pouring hot water over the cured leaves of a shrub that is
native to East Asia. See <a href="/more">more about it</a> on the next page.</p>
</article></body></html>"""


@pytest.fixture
def site(onceward):
    async def serve(request):
        site.paths.append(request.path)
        match request.path:
            case "/":
                return web.Response(text=PAGE, content_type="text/html", charset="latin-1")
            case "/go":
                raise web.HTTPFound(request.query.get("to", "/go"))
            case "/image":
                return web.Response(body=b"\x89PNG", content_type="image/png")
            case "/huge":
                response = web.Response(text="x" * 30_000_000)
                response.enable_compression()
                return response
            case "/slow":
                await asyncio.sleep(30)
            case "/search":
                hit = {"title": request.query["q"], "url": "https://a.test", "content": "text"}
                return web.json_response({"results": [hit] * 30})
        raise web.HTTPNotFound

    site = onceward.enter(Site(serve))
    site.paths = []
    return site


local_fetch = fetch.fetcher(lambda address: address == "127.0.0.1", seconds=2)


def test_a_page_becomes_text_with_its_links(onceward, site):
    text = onceward.wait(local_fetch(f"{site.url}/go?to=/"))
    assert "Caf\xe9s serve tea" in text and f"{site.url}/more" in text
    assert "secret" not in text and "<p>" not in text


def test_size_is_capped_after_decompression(onceward, site):
    text = onceward.wait(local_fetch(f"{site.url}/huge"))
    assert len(text) < fetch.MAX_BYTES + 100 and "Only the first" in text


@pytest.mark.parametrize(
    "path, cause",
    {"/gone": "404", "/go": "too often", "/image": "not text", "/slow": "seconds"}.items(),
)
def test_failures_are_for_the_model(onceward, site, path, cause):
    with pytest.raises(ToolError, match=cause):
        onceward.wait(local_fetch(site.url + path))


def test_the_address_connected_to_is_checked(onceward, site):
    for host in ["127.0.0.1", "localhost", "2130706433", "127.1", "[::ffff:127.0.0.1]"]:
        with pytest.raises(ToolError, match=r"not public|InvalidUrl"):
            onceward.wait(fetch_url(site.url.replace("127.0.0.1", host)))
    with pytest.raises(ToolError, match="Only http"):
        onceward.wait(fetch_url("file:///notes.txt"))
    assert site.paths == []


def test_each_redirect_is_checked(onceward, site):
    inner = onceward.enter(Site(site.handler, "127.0.0.2"))
    with pytest.raises(ToolError, match="not public"):
        onceward.wait(local_fetch(f"{site.url}/go?to={inner.url}/"))
    assert site.paths == ["/go"]


def test_searxng(onceward, site):
    found = onceward.wait(searxng(site.url)("a&format=x #b"))
    assert found == [{"title": "a&format=x #b", "url": "https://a.test", "snippet": "text"}] * 8


def test_keyless_search_reads_the_results_of_ddgs(monkeypatch):
    hit = {"title": "T", "href": "https://a.test", "body": "B"}
    monkeypatch.setattr(type(ddgs.DDGS()), "text", lambda *_, **__: [hit])
    assert asyncio.run(web_search("q")) == [{"title": "T", "url": "https://a.test", "snippet": "B"}]
    assert web_search.untrusted and fetch_url.untrusted
