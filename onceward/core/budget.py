"""Limits on one turn: a user message and all that the agent does to answer it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from onceward.core.messages import Message, current_request, with_calls
from onceward.core.payloads import Policy, Spend
from onceward.core.plans import Plan
from onceward.core.text import clip, digest, size_of

MAX_CORRECTIONS = 2
MAX_OVERFLOWS = 4
MAX_REPEATS = 3
REMEMBERED_STEPS = 8


@dataclass
class Usage:
    steps: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0

    def add(self, spend: Spend, steps: int) -> None:
        self.steps += steps
        self.input_tokens += spend["input_tokens"]
        self.output_tokens += spend["output_tokens"]
        cost = spend["cost_usd"]
        self.cost_usd = None if cost is None or self.cost_usd is None else self.cost_usd + cost


@dataclass
class Allowance:
    """What a parent has left for a sub-agent."""

    tokens: int | None = None
    cost_usd: float | None = None


@dataclass
class Turn:
    message_id: str | None = None
    since_turn: int = 1  # The turns from this one on overlap it.
    usage: Usage = field(default_factory=Usage)
    steps: int = 0  # The agent's own model calls, without those of its sub-agents.
    corrections: int = 0
    overflows: int = 0
    repeats: int = 0
    recent_steps: list[str] = field(default_factory=list)
    model: int = 0
    has_policy: bool = False

    def observe(self, plans: Sequence[Plan], results: Sequence[Message]) -> None:
        """Count the steps in a row that brought nothing new."""
        step = digest(
            [plan.fingerprint for plan in plans],
            [result["content"] for result in results],
            length=12,
        )
        self.repeats = self.repeats + 1 if step in self.recent_steps else 0
        self.recent_steps = [*self.recent_steps, step][-REMEMBERED_STEPS:]


def left(turn: Turn, policy: Policy | None, allowance: Allowance, shares: int = 1) -> Allowance:
    usage = turn.usage
    tokens = [allowance.tokens, policy.max_tokens if policy else None]
    costs = [allowance.cost_usd, policy.max_cost_usd if policy else None]
    token_limit = min((limit for limit in tokens if limit is not None), default=None)
    cost_limit = min((limit for limit in costs if limit is not None), default=None)
    rest = Allowance()
    if token_limit is not None:
        rest.tokens = (token_limit - usage.input_tokens - usage.output_tokens) // shares
    if cost_limit is not None:
        # Spending that cannot be priced uses the budget up, rather than switching it off.
        rest.cost_usd = 0 if usage.cost_usd is None else (cost_limit - usage.cost_usd) / shares
    return rest


def spent(rest: Allowance) -> str | None:
    """Why no further call of any kind may start."""
    if rest.tokens is not None and rest.tokens <= 0:
        return "the token budget is spent"
    if rest.cost_usd is not None and rest.cost_usd <= 0:
        return "the cost limit is reached"
    return None


def must_close(turn: Turn, policy: Policy | None) -> str | None:
    """Why the next model call is the last, and gets no tools."""
    if policy and turn.steps >= policy.max_steps:
        return f"the limit of {policy.max_steps} steps is reached"
    if turn.repeats >= MAX_REPEATS:
        return "the model kept repeating the same call"
    return None


def partial(reason: str, text: str, transcript: list[Message]) -> str:
    """An answer marked as partial: the model's own if it gave one, else what was done."""
    if not text.strip():
        paired = with_calls(transcript[current_request(transcript) :])
        lines = [
            line for message in transcript[:2] if "writes" in message for line in message["writes"]
        ]
        for index, (message, call) in enumerate(paired):
            if call and ("write" in message or index >= len(paired) - 20):
                lines.append(describe(call["name"], call["arguments"], message))
        while size_of(lines) > 50_000:
            lines = lines[len(lines) // 4 + 1 :]
        text = "\n".join(["Done so far:", *lines]) if lines else "No tool was called."
    return f"[Partial answer: {reason}.]\n{text}"


def describe(tool: str, arguments: str, result: Message) -> str:
    outcome = result["outcome"] if result["role"] == "tool" else "ok"
    return f"- {clip(tool, 80)} {clip(arguments, 200)}: {outcome}: {clip(result['content'], 160)}"
