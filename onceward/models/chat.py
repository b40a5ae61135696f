"""The Chat Completions format, as servers really speak it."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from onceward.core.messages import Call, Message
from onceward.core.text import Json
from onceward.models.completion import Completion, arguments_text
from onceward.models.errors import ModelError, classify

PATH = "/chat/completions"
# Fields that a provider may demand back. Others, such as `channel`, are refused on the way in.
_ECHOED = re.compile(r"reasoning|think|thought|signature|extra_content|provider_specific")
_CALL_FIELDS = {"index", "id", "type", "function"}


def describe_tool(name: str, description: str, parameters: Json) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": False}
    return {"type": "function", "function": function}


def request(instructions: str, messages: list[Message], origin: str | None, stream: bool) -> Json:
    rendered: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    calls = iter(list[Call]())
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            rendered.append({"role": role, "tool_call_id": next(calls)["id"], "content": content})
            continue
        echo = "origin" in message and message["origin"] == origin
        item: Json = {"role": role, "content": content}
        if "calls" in message:
            calls = iter(message["calls"])
            item["content"] = content or None
            item["tool_calls"] = [_render_call(call, echo) for call in message["calls"]]
        rendered.append(item | message["extra"] if echo and "extra" in message else item)
    if stream:
        return {"messages": rendered, "stream": True, "stream_options": {"include_usage": True}}
    return {"messages": rendered}


def _render_call(call: Call, echo: bool) -> Json:
    function = {"name": call["name"], "arguments": call["arguments"]}
    rendered = {"id": call["id"], "type": "function", "function": function}
    return call["extra"] | rendered if echo and "extra" in call else rendered


@dataclass
class _PartialCall:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: Json = field(default_factory=dict)

    def is_followed_by(self, call_id: str, name: str, arguments: str) -> bool:
        """Indexes go missing or repeat, so a new call is told by its name and id."""
        if not (name and self.name):
            return False
        if call_id and self.id and call_id != self.id:
            return True
        if name == self.name and not arguments.lstrip().startswith("{"):
            return False
        try:
            json.loads("".join(self.pieces) or ("" if name == self.name else "{}"))
        except ValueError:
            return False
        return True


class Reader:
    """Collects a reply from stream chunks, or from a whole body."""

    def __init__(self) -> None:
        self._reply = Completion()
        self._text: list[str] = []
        self._extra_text: dict[str, list[str]] = {}
        self._calls: list[_PartialCall] = []
        self._by_index: dict[Any, _PartialCall] = {}
        self._finish = ""

    def read_body(self, body: Json) -> Completion:
        if not (body.get("choices") or body.get("error")):
            raise classify(200, body)
        self.feed(body, whole=True)
        return self.finish(ended=True)

    def feed(self, chunk: Json, whole: bool = False) -> str:
        """Returns the text that the chunk adds."""
        choice = (chunk.get("choices") or [None])[0] or {}
        if chunk.get("error") or choice.get("error") or chunk.get("object") == "error":
            raise classify(200, choice if choice.get("error") else chunk)
        usage = chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage")
        self._reply.count(usage, "prompt_tokens", "completion_tokens")
        self._finish = choice.get("finish_reason") or self._finish
        delta = choice.get("message" if whole else "delta") or {}
        for name, value in delta.items():
            if value is not None and name not in ("role", "content") and _ECHOED.search(name):
                self._keep(name, value)
        self._reply.refusal += delta.get("refusal") or ""
        for call in delta.get("tool_calls") or []:
            self._add_call(call, whole)
        text = delta.get("content") or ""
        if isinstance(text, list):
            text = "".join(part.get("text", "") for part in text if part.get("type") == "text")
        self._text.append(text)
        return text

    def _keep(self, name: str, value: Any) -> None:
        extra = self._reply.extra
        if isinstance(value, str) and "signature" not in name:
            self._extra_text.setdefault(name, []).append(value)
        elif isinstance(value, list):
            for part in value:
                _join_part(extra.setdefault(name, []), part)
        elif value:
            extra[name] = value

    def _add_call(self, delta: Json, whole: bool) -> None:
        function, index = delta.get("function") or {}, delta.get("index")
        call_id, name = str(delta.get("id") or ""), function.get("name") or ""
        arguments = arguments_text(function.get("arguments"))
        call = self._by_index.get(index)
        if index is None and self._calls:
            same_id = [known for known in self._calls if call_id and known.id == call_id]
            call = (same_id or self._calls)[-1]
        if whole or call is None or call.is_followed_by(call_id, name, arguments):
            call = self._by_index[index] = _PartialCall()
            self._calls.append(call)
        call.id = call.id or call_id
        call.name += name if name != call.name else ""
        if arguments.strip() and call.pieces == ["{}"]:  # That was only a placeholder.
            call.pieces.clear()
        call.pieces.append(arguments)
        call.extra |= {
            key: value for key, value in delta.items() if key not in _CALL_FIELDS and value
        }

    def finish(self, ended: bool) -> Completion:
        if not (ended or self._finish):
            raise ModelError("unavailable", "the stream ended before the reply did")
        if "malformed" in self._finish.lower():
            raise ModelError("malformed", "the tool call was malformed")
        if self._finish in ("error", "abort", "network_error", "insufficient_system_resource"):
            raise ModelError("unavailable", f"the reply ended with {self._finish}")
        reply = self._reply
        reply.text = "".join(self._text)
        reply.extra |= {name: "".join(pieces) for name, pieces in self._extra_text.items()}
        reply.cut = self._finish in ("length", "model_length", "max_tokens")
        if self._finish.startswith("content_filter"):
            reply.refusal = reply.refusal or "The provider's content filter stopped the reply."
        for partial in self._calls:
            call: Call = {
                "id": partial.id,
                "name": partial.name,
                "arguments": "".join(partial.pieces),
            }
            if partial.extra:
                call["extra"] = partial.extra
            reply.calls.append(call)
        return reply


def _join_part(parts: list[Any], part: Any) -> None:
    """Streamed reasoning comes in fragments, and its signature covers the whole."""
    last = parts[-1] if parts else None
    if not (isinstance(part, dict) and isinstance(last, dict)) or (
        "data" in part
        or last.get("signature")
        or any(part.get(key) != last.get(key) for key in ("type", "index"))
    ):
        parts.append(part)
        return
    for key, value in part.items():
        if value:
            last[key] = (last.get(key) or "") + value if key in ("text", "summary") else value
