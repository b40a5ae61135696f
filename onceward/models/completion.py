"""A model's reply, whichever format it came in."""

import json
from dataclasses import dataclass, field
from typing import Any

from onceward.core.messages import Call
from onceward.core.text import Json


@dataclass
class Completion:
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    extra: Json = field(default_factory=dict)
    refusal: str = ""
    cut: bool = False
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def count(self, usage: Any, read: str, written: str) -> None:
        if not isinstance(usage, dict):
            return
        self.input_tokens = int(usage.get(read) or self.input_tokens)
        # Some servers count reasoning in the total only.
        rest = int(usage.get("total_tokens") or 0) - self.input_tokens
        self.output_tokens = max(int(usage.get(written) or 0), rest, self.output_tokens)
        cached = (usage.get(f"{read}_details") or {}).get("cached_tokens")
        self.cached_tokens = min(int(cached or self.cached_tokens), self.input_tokens)


def arguments_text(arguments: Any) -> str:
    """Servers send arguments as a string, as an object, or not at all."""
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments)
