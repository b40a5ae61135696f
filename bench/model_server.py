"""A scripted OpenAI-compatible chat server, with a ledger of side effects.

The first user message is a JSON script::

    {"run": "r1", "steps": 10, "width": 1, "result_bytes": 1000, "tool": "lookup"}

A reply depends only on its request: `width` calls to `tool` until the request holds
`steps` assistant turns, then "done <number of tool results seen>".
"""

from __future__ import annotations

import argparse
import json
from collections import Counter
from typing import Any

from aiohttp import web

Json = dict[str, Any]
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}


def read_script(messages: list[Json]) -> Json:
    content = next(m["content"] for m in messages if m["role"] == "user")
    if not isinstance(content, str):
        content = "".join(part.get("text", "") for part in content)
    script: Json = json.loads(content)
    return script


def next_message(script: Json, turn: int, results_seen: int) -> Json:
    if turn >= script["steps"]:
        return {"role": "assistant", "content": f"done {results_seen}"}
    run, size = script["run"], script["result_bytes"]
    calls = [
        {
            "id": f"call_{run}_{turn}_{slot}",
            "type": "function",
            "function": {
                "name": script["tool"],
                "arguments": json.dumps({"run": run, "step": turn, "slot": slot, "size": size}),
            },
        }
        for slot in range(script["width"])
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def event_stream(head: Json, message: Json, finish_reason: str) -> str:
    deltas = [{"role": "assistant", "content": message["content"]}]
    deltas += [
        {"tool_calls": [{"index": index, **call}]}
        for index, call in enumerate(message.get("tool_calls", []))
    ]
    chunks: list[Json] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas
    ]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]})
    chunks.append({"choices": [], "usage": USAGE})
    lines = [json.dumps({**head, "object": "chat.completion.chunk", **c}) for c in chunks]
    return "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"])


class ModelServer:
    """Counts every delivery; nothing is deduplicated."""

    def __init__(self) -> None:
        self.requests: Counter[tuple[str, int]] = Counter()
        self.effects: Counter[tuple[str, int, int]] = Counter()

    async def complete(self, request: web.Request) -> web.Response:
        body = await request.json()
        script = read_script(body["messages"])
        roles = Counter(m["role"] for m in body["messages"])
        turn = roles["assistant"]
        self.requests[script["run"], turn] += 1
        message = next_message(script, turn, roles["tool"])
        finish_reason = "tool_calls" if "tool_calls" in message else "stop"
        head = {"id": f"chatcmpl-{script['run']}-{turn}", "created": 1, "model": body["model"]}
        if body.get("stream"):
            text = event_stream(head, message, finish_reason)
            return web.Response(text=text, content_type="text/event-stream")
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        return web.json_response(
            {**head, "object": "chat.completion", "choices": [choice], "usage": USAGE}
        )

    async def effect(self, request: web.Request) -> web.Response:
        body = await request.json()
        self.effects[body["run"], body["step"], body["slot"]] += 1
        return web.json_response({"ok": True})

    async def landed(self, request: web.Request) -> web.Response:
        body = await request.json()
        return web.Response(
            status=200 if self.effects[body["run"], body["step"], body["slot"]] else 404
        )

    async def ledger(self, _: web.Request) -> web.Response:
        return web.json_response(
            {
                "effects": self.effects.total(),
                "distinct_effects": len(self.effects),
                "model_requests": self.requests.total(),
                "distinct_model_requests": len(self.requests),
                "furthest_turn": max((turn for _, turn in self.requests), default=0),
            }
        )

    async def reset(self, _: web.Request) -> web.Response:
        self.requests.clear()
        self.effects.clear()
        return web.json_response({"ok": True})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=9400)
    server = ModelServer()
    app = web.Application(client_max_size=256 * 2**20)
    app.router.add_post("/v1/chat/completions", server.complete)
    app.router.add_post("/effect", server.effect)
    app.router.add_post("/landed", server.landed)
    app.router.add_get("/ledger", server.ledger)
    app.router.add_delete("/ledger", server.reset)
    web.run_app(app, host="127.0.0.1", port=parser.parse_args().port, access_log=None)


if __name__ == "__main__":
    main()
