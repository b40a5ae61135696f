"""A model that follows a script, served over real HTTP in OpenAI's Chat Completions format."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from aiohttp import web

from onceward.core.text import Json
from onceward.models.model import Model


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Json | str  # A string is sent as it is.


def call(name: str, /, **arguments: Any) -> Call:
    return Call(name, arguments)


@dataclass(frozen=True)
class Raw:
    """Any HTTP response. A list is sent as server-sent events; a number in it is a pause."""

    body: Json | str | list[Json | str | float]
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


Reply = str | Call | Sequence[Call] | Raw
Script = Sequence[Reply] | Callable[[Json], Any]


class ScriptedModel:
    """A script is a list of replies, one per step, or a function from a request to a reply.

    A list is indexed by the replies in the request, so a retried step gets the same one.
    """

    def __init__(self, script: Script) -> None:
        self.script = script
        self.requests: list[Json] = []
        self.headers: list[dict[str, str]] = []
        self.keep_requests = True

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    def model(self, name: str = "scripted", **options: Any) -> Model:
        return Model(name, base_url=self.url, **options)

    async def _reply_to(self, body: Json) -> Reply:
        if callable(self.script):
            given = self.script(body)
            reply: Reply = await given if inspect.isawaitable(given) else given
            return reply
        step = sum(message["role"] == "assistant" for message in body["messages"])
        if step < len(self.script):
            return self.script[step]
        return Raw({"error": {"message": f"the script has no reply for step {step + 1}"}}, 400)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        if self.keep_requests:
            self.requests.append(body)
            self.headers.append(dict(request.headers))
        reply = await self._reply_to(body)
        if not isinstance(reply, Raw):
            reply = _completion(reply, body, request.content_length or 0)
        if not isinstance(reply.body, list):
            text = reply.body if isinstance(reply.body, str) else json.dumps(reply.body)
            headers = {"Content-Type": "application/json", **reply.headers}
            return web.Response(body=text.encode(), status=reply.status, headers=headers)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in reply.body:
            if isinstance(event, int | float):
                await asyncio.sleep(event)
            else:
                data = event if isinstance(event, str) else json.dumps(event)
                await response.write(f"data: {data}\n\n".encode())
        return response


def _completion(reply: str | Call | Sequence[Call], request: Json, request_bytes: int) -> Raw:
    text = reply if isinstance(reply, str) else None
    planned = [] if isinstance(reply, str) else [reply] if isinstance(reply, Call) else reply
    calls = [
        {
            "index": index,
            "id": f"call_{len(request['messages'])}_{index}",
            "type": "function",
            "function": {
                "name": item.name,
                "arguments": item.arguments
                if isinstance(item.arguments, str)
                else json.dumps(item.arguments, default=str),
            },
        }
        for index, item in enumerate(planned)
    ]
    usage = {"prompt_tokens": request_bytes // 4, "completion_tokens": 10}
    ending = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    if not request.get("stream"):
        message = {"role": "assistant", "content": text, "tool_calls": calls or None}
        return Raw({"choices": [{**ending, "message": message}], "usage": usage})
    deltas: list[Json] = [{"content": word} for word in re.findall(r"\S+\s*|\s+", text or "")]
    deltas += [{"tool_calls": [item]} for item in calls]
    events: list[Json | str | float] = [{"choices": [{"delta": delta}]} for delta in deltas]
    return Raw([*events, {"choices": [{**ending, "delta": {}}], "usage": usage}, "[DONE]"])
