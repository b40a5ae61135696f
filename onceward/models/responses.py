"""The Responses format, used statelessly: every output item goes back with the next request."""

from onceward.core.messages import Call, Message
from onceward.core.text import Json
from onceward.models.completion import Completion, arguments_text
from onceward.models.errors import ModelError, classify

PATH = "/responses"
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")


def describe_tool(name: str, description: str, parameters: Json) -> Json:
    tool = {"name": name, "description": description, "parameters": parameters, "strict": False}
    return {"type": "function", **tool}


def request(instructions: str, messages: list[Message], origin: str | None, stream: bool) -> Json:
    items: list[Json] = []
    calls = iter(list[Call]())
    for message in messages:
        content = message["content"]
        if message["role"] == "tool":
            call_id = next(calls)["id"]
            items.append({"type": "function_call_output", "call_id": call_id, "output": content})
            continue
        made = message.get("calls", []) if message["role"] == "assistant" else []
        calls = iter(made)
        ours = [
            {
                "type": "function_call",
                "call_id": call["id"],
                "name": call["name"],
                "arguments": call["arguments"],
            }
            for call in made
        ]
        if "extra" in message and message["origin"] == origin:
            # Each call goes back under the id and the valid arguments that we settled on.
            for item in message["extra"]["items"]:
                if item.get("type") != "function_call":
                    items.append(item)
                elif ours:
                    items.append(item | ours.pop(0))
        else:
            items += [{"role": message["role"], "content": content}] if content else []
            items += ours
    body: Json = {"input": items, "store": False, "include": ["reasoning.encrypted_content"]}
    if instructions:
        body["instructions"] = instructions
    if stream:
        body["stream"] = True
    return body


class Reader:
    """Collects a reply from stream events, or from a whole body."""

    def __init__(self) -> None:
        self._items: list[Json] = []
        self._response: Json | None = None

    def feed(self, event: Json) -> str:
        """Returns the text that the event adds."""
        kind = event.get("type")
        if kind == "error" or event.get("error"):
            raise classify(200, event)
        if kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in _LAST_EVENTS:
            self._response = event["response"]
        return str(event["delta"]) if kind == "response.output_text.delta" else ""

    def finish(self, ended: bool) -> Completion:
        if self._response is None:
            raise ModelError("unavailable", "the stream ended before the reply did")
        return self.read_body(
            {**self._response, "output": self._response.get("output") or self._items}
        )

    def read_body(self, body: Json) -> Completion:
        items = body.get("output")
        if body.get("error") or items is None or body.get("status") in ("failed", "cancelled"):
            raise classify(200, body)
        reply = Completion()
        reply.count(body.get("usage"), "input_tokens", "output_tokens")
        messages = [item for item in items if item.get("type") == "message"]
        answers = [item for item in messages if item.get("phase") != "commentary"] or messages
        for item in answers:
            for part in item.get("content") or []:
                reply.text += (part.get("text") or "") if part.get("type") == "output_text" else ""
                reply.refusal += part.get("refusal") or ""
        reply.calls = [
            {
                "id": str(item.get("call_id") or ""),
                "name": item.get("name") or "",
                "arguments": arguments_text(item.get("arguments")),
            }
            for item in items
            if item.get("type") == "function_call"
        ]
        if (body.get("incomplete_details") or {}).get("reason") == "content_filter":
            reply.refusal = reply.refusal or "The provider's content filter stopped the reply."
        reply.cut = any(part.get("status") == "incomplete" for part in [body, *items])
        reply.extra = {"items": _resendable(items)}
        return reply


def _resendable(items: list[Json]) -> list[Json]:
    """Reasoning that is only an id cannot be looked up, nor can the items tied to it."""
    kept = [
        # Calls are stored once, in the message.
        {key: value for key, value in item.items() if key != "arguments"}
        if item.get("type") == "function_call"
        else item
        for item in items
        if item.get("type") != "reasoning" or item.get("encrypted_content") or item.get("content")
    ]
    if len(kept) == len(items):
        return kept
    return [{key: value for key, value in item.items() if key != "id"} for item in kept]
