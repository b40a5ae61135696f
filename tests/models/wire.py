"""Small builders for what providers send."""

from onceward.testing import Raw


def function(name="add", arguments='{"a": 1, "b": 2}', id="c1", **extra):
    return {
        "id": id,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
        **extra,
    }


def chat(content=None, calls=None, finish="stop", usage=None, **fields):
    message = {"role": "assistant", "content": content, "tool_calls": calls, **fields}
    return Raw({"choices": [{"message": message, "finish_reason": finish}], "usage": usage})


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def error(status, message, headers=None, **fields):
    return Raw({"error": {"message": message, **fields}}, status, headers or {})


def said(text, **fields):
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "role": "assistant", "content": content, **fields}


def in_turn(*replies):
    """A script by request, not by step, so that a retry gets the next reply."""
    remaining = list(replies)
    return lambda _: remaining.pop(0) if len(remaining) > 1 else remaining[0]
