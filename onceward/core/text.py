"""Measuring, hashing and quoting text that came from a user, a model or a tool."""

import hashlib
import json
import re
import shlex
import unicodedata
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from onceward.core import sizes

Json = dict[str, Any]

_encode = json.JSONEncoder(separators=(",", ":")).encode
_canonical = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode
_NOT_PLAIN = re.compile(r"[^\n\t -~]")
# Format characters (Cf) that scripts and emoji need. The others reorder or hide text.
_JOINERS = "\u200c\u200d"


def size_of(value: object) -> int:
    """Bytes in a payload, under the most wasteful converter that a worker may use."""
    return len(_encode(value))


def digest(*parts: object, length: int = 32) -> str:
    return hashlib.sha256(_canonical(parts).encode()).hexdigest()[:length]


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def head(text: str, limit: int) -> str:
    """A start of `text` that takes at most `limit` bytes in a payload."""
    text = text[:limit]
    while text and (size := size_of(text)) > limit:
        text = text[: len(text) * limit // size]
    return text


def wellformed(text: str) -> str:
    """Replace lone surrogates, which no encoder accepts."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def parse_object(text: str) -> Json:
    """Strict JSON: an object, of finite numbers and valid Unicode, not too deeply nested."""
    value = from_json(text, allow_inf_nan=False)
    if not isinstance(value, dict):
        raise ValueError("expected a JSON object")
    level: list[Any] = [value]
    for _ in range(sizes.NESTING):
        if any(isinstance(item, float) and item - item != 0 for item in level):
            raise ValueError("a number is too large")
        level = [
            child
            for item in level
            if isinstance(item, dict | list)
            for child in (item.values() if isinstance(item, dict) else item)
        ]
        if not level:
            return value
    raise ValueError(f"nested more than {sizes.NESTING} levels deep")


def explain(error: Exception) -> str:
    """Say what is wrong without repeating the input, which may be secret or huge."""
    if not isinstance(error, ValidationError):
        return clip(wellformed(str(error)), 600)
    problems = (
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
        for problem in error.errors(include_input=False, include_url=False)[:8]
    )
    return clip(wellformed("; ".join(problems)), 600).replace("Value error, ", "")


def _escape(character: str) -> str:
    return json.dumps(character)[1:-1] if character != "\x7f" else "\\u007f"


def printable(text: str) -> str:
    """Prose for a terminal: control and direction characters are spelled out."""

    def spell(match: re.Match[str]) -> str:
        risky = unicodedata.category(match[0]) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        return _escape(match[0]) if risky and match[0] not in _JOINERS else match[0]

    return _NOT_PLAIN.sub(spell, text)


def show(value: object) -> str:
    """One line of JSON that parses back to `value` and has no invisible character."""
    return _NOT_PLAIN.sub(
        lambda match: match[0] if match[0].isprintable() else _escape(match[0]),
        json.dumps(value, ensure_ascii=False),
    )


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def code_span(text: str, limit: int | None = None) -> str:
    """Markdown that renders `text` as it is, within `limit` bytes."""
    line = printable(text[:limit]).replace("\n", "\\n").replace("`", "\\u0060")
    if limit and len(line.encode()) > limit - 5:
        line = line.encode()[: limit - 5].decode(errors="ignore") + "..."
    return f"`{line}`"


def shell_word(text: str) -> str:
    return printable(shlex.quote(text))
