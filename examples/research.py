"""A research agent on the built-in tools. It needs the `web` extra.

onceward run --app examples.research:agent "How much taller is K2 than Mont Blanc?"
"""

from onceward import Agent, Limits
from onceward.tools import calculator, fetch_url, run_python, web_search

agent = Agent(
    "research",
    instructions="Search, read the best pages, and work figures out with tools. Cite your URLs.",
    tools=[web_search, fetch_url, calculator, run_python],
    limits=Limits(max_steps=25),
)
