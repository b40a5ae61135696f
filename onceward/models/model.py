"""`Model`: where a model is served, and how to talk to it."""

from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Literal

from onceward.core.durations import Duration, seconds
from onceward.core.errors import UsageError
from onceward.core.payloads import DEFAULT_MODEL_TIMEOUT
from onceward.core.text import Json

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_OURS = {"model", "messages", "input", "instructions", "tools", "stream", "previous_response_id"}


@dataclass(frozen=True)
class Model:
    name: str
    _: KW_ONLY
    api: Literal["chat", "responses"] | None = None
    base_url: str | None = field(default=None, repr=False)
    api_key_env: str | None = None
    client: "AsyncOpenAI | None" = None
    settings: Json = field(default_factory=dict)
    max_output_tokens: int | None = None
    context_window: int | None = None
    price: tuple[float, float] | None = None  # US dollars per million input and output tokens.
    timeout: Duration = DEFAULT_MODEL_TIMEOUT
    echo_reasoning: bool = True
    fallback: "Model | str | None" = None

    def __post_init__(self) -> None:
        if self.api not in (None, "chat", "responses"):
            raise UsageError(f"Model {self.name}: api must be chat or responses, not {self.api!r}.")
        if self.api_key_env and not self.api_key_env.isidentifier():
            raise UsageError(f"Model {self.name}: api_key_env is a variable's name, not the key.")
        if taken := _OURS & self.settings.keys():
            raise UsageError(f"Model {self.name}: Onceward sets {min(taken)} itself.")
        seconds(self.timeout, f"Model {self.name}: timeout")

    def chain(self) -> list["Model"]:
        """This model, then its fallbacks."""
        fallback = Model(self.fallback) if isinstance(self.fallback, str) else self.fallback
        return [self, *(fallback.chain() if fallback else [])]
