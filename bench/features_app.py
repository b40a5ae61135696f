"""The agents that `bench.features` times."""

import os
import time

from onceward import Agent, Limits, Tool, tool


async def step(n: int, size: int = 0) -> str:
    return f"{n} at {time.time()} {os.urandom(size // 2).hex()}"


def one_of_many(number: int) -> Tool:
    schema = {"type": "object", "properties": {"n": {"type": "integer"}, "q": {"type": "string"}}}
    if number % 2:
        return tool(name=f"tool{number}", effect="read")(step)
    return Tool.from_schema(name=f"tool{number}", parameters=schema, handler=print, effect="read")


LIMITS = Limits(max_steps=10_000, user_calls_per_minute=100_000)
ONCE = tool(name="once", approval=False)(step)

agent = Agent(
    "features",
    limits=LIMITS,
    tools=[
        Agent("clerk", limits=LIMITS, tools=[ONCE]).as_tool(),
        tool(name="read", effect="read")(step),
        tool(name="idempotent", effect="idempotent", approval=False)(step),
        ONCE,
        tool(name="gated")(step),
        *map(one_of_many, range(int(os.environ.get("EXTRA_TOOLS", "0")))),
    ],
)
