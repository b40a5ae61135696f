"""What a user defines: an agent and its limits."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Annotated, Any

from pydantic import BaseModel, Field

from onceward.core.durations import Duration, seconds
from onceward.core.errors import UsageError
from onceward.core.wire import Text, Waiting
from onceward.models.model import Model
from onceward.toolkit.definition import Tool, ToolContext, Toolset


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Steps, tokens and cost are counted per user message."""

    max_steps: int = 15
    max_tokens: int | None = None
    max_cost_usd: float | None = None
    approval_timeout: Duration = timedelta(days=3)
    user_calls_per_minute: int | None = 50
    idle_timeout: Duration = timedelta(days=1)

    def __post_init__(self) -> None:
        for name in ("max_steps", "max_tokens", "user_calls_per_minute"):
            value = getattr(self, name)
            optional = value is None and name != "max_steps"
            if not (optional or (type(value) is int and value > 0)):
                raise UsageError(f"Limits: {name} must be a positive integer, not {value!r}.")
        if self.max_cost_usd is not None and not float(self.max_cost_usd) > 0:
            raise UsageError(f"Limits: max_cost_usd must be positive, not {self.max_cost_usd!r}.")
        seconds(self.approval_timeout, "Limits: approval_timeout")
        seconds(self.idle_timeout, "Limits: idle_timeout")


@dataclass(frozen=True, eq=False)
class Agent:
    name: str
    _: KW_ONLY
    instructions: str = ""
    tools: Sequence[Tool | Toolset] = ()
    model: Model | str | None = None
    limits: Limits = field(default_factory=Limits)
    output: type[BaseModel] | None = None
    notify: Callable[[Waiting], Any] | None = None
    guard_untrusted: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and 0 < len(self.name) <= 200):
            raise UsageError(f"An agent needs a name of 1 to 200 characters, not {self.name!r}.")
        object.__setattr__(self, "tools", list(self.tools))  # It may be a generator.
        for item in self.tools:
            if not isinstance(item, Tool | Toolset):
                name = getattr(item, "__name__", item)
                raise UsageError(
                    f"Agent {self.name}: {name} is not a tool. Decorate it with @tool."
                )
        counts = Counter(item.name for item in self.tools if isinstance(item, Tool))
        if twice := [name for name, count in counts.items() if count > 1]:
            raise UsageError(f"Agent {self.name} has a duplicate tool name: {twice[0]}.")
        if self.output and not (
            isinstance(self.output, type) and issubclass(self.output, BaseModel)
        ):
            raise UsageError(f"Agent {self.name}: output must be a pydantic model class.")

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        approval: bool | Callable[[Any], Any] = False,
        allow: Callable[[ToolContext], Any] | None = None,
    ) -> "Subagent":
        """A tool that hands a request to this agent, which runs as a child workflow."""

        def signature(request: Annotated[Text, Field(description="The whole task.")]) -> str:
            raise UsageError("A sub-agent runs only inside a run.")

        only_reads = all(isinstance(item, Tool) and item.effect == "read" for item in self.tools)
        subagent = Subagent.from_function(
            signature,
            name=name or self.name,
            description=description or f"Ask the {self.name} agent. It sees only your request.",
            effect="read" if only_reads else "once",
            approval=approval,
            allow=allow,
        )
        subagent.agent = self
        return subagent


class Subagent(Tool):
    agent: Agent
