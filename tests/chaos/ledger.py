"""The refund service. It records every request, and answers some late or never."""

import asyncio

from aiohttp import web

from tests.support import Site

TOOL_TIMEOUT = 3


class UnreliableLedger(Site):
    def __init__(self, chance, counts, pulse):
        super().__init__(self.serve)
        self.chance, self.counts, self.pulse = chance, counts, pulse
        self.deliveries = []

    async def serve(self, request):
        body = await request.json()
        if request.path == "/find":
            self.counts["look-ups"] += 1
            return web.json_response(any(d["key"] == body["key"] for d in self.deliveries))
        self.deliveries.append(body)
        self.pulse.beat(body["order"], "write")
        luck = self.chance.random()
        if luck < 0.03:
            self.counts["lost replies"] += 1
            request.transport and request.transport.abort()
        elif luck < 0.05:
            self.counts["timeouts"] += 1
            await asyncio.sleep(TOOL_TIMEOUT + 1)
        await asyncio.sleep(luck / 5)  # Time for a fault to fall between effect and report.
        return web.json_response(True)
