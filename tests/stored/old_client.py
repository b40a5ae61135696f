"""Run with an old release on the path: lends that release's `Client` to a test, over loopback."""

import asyncio
import dataclasses
import json

from aiohttp import web

import onceward


async def main():
    client = await onceward.Client.connect()

    async def handle(request):
        given = await request.json()
        target = client.get(given["run"]) if given["run"] else client
        try:
            value = await getattr(target, given["method"])(*given["args"], **given["options"])
        except onceward.OncewardError as error:
            return web.json_response({"error": str(error)})
        if given["method"] in ("start", "send"):
            value = value.id
        return web.json_response(
            {"value": dataclasses.asdict(value) if dataclasses.is_dataclass(value) else value}
        )

    app = web.Application()
    app.router.add_post("/", handle)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/"
    print(json.dumps({"url": url, "code": onceward.__file__}), flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main())
