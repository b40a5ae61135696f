"""Loading the agents named by `--app`."""

import contextlib
import importlib
import importlib.util
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from onceward import tools
from onceward.agent import Agent
from onceward.core.errors import UsageError
from onceward.runtime import redaction


def default_assistant() -> Agent:
    offered = [tools.calculator, tools.run_python]
    with contextlib.suppress(UsageError):  # The `web` extra may not be installed.
        offered += [tools.web_search, tools.fetch_url]
    instructions = "You are a helpful assistant. Use the calculator for arithmetic."
    return Agent("assistant", instructions=instructions, tools=offered)


def _import(source: str) -> ModuleType:
    path = Path(source).resolve()
    sys.path.insert(0, str(path.parent if source.endswith(".py") else Path.cwd()))
    if not source.endswith(".py"):
        return importlib.import_module(source)
    # By path, because a module of that name may be loaded already.
    name = f"{path.stem}_app" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def load(app: str | None) -> list[Agent]:
    if not app:
        return [default_assistant()]
    source, _, name = app.rpartition(":")
    if not (source and name):
        raise UsageError(f"--app must be MODULE:NAME, such as myapp:agent, not {app}.")
    try:
        module = _import(source)
    except UsageError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if frame.name == "<module>"]
        place = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        raise UsageError(
            f"--app {app} cannot be loaded: {redaction.describe(error)}{place}"
        ) from None
    found = getattr(module, name, None)
    agents: list[Any] = list(found) if isinstance(found, list | tuple) else [found]
    if not (agents and all(isinstance(agent, Agent) for agent in agents)):
        known = [key for key, value in vars(module).items() if isinstance(value, Agent)]
        hint = f" Try --app {source}:{known[0]}." if known else ""
        raise UsageError(
            f"--app {app}: {source} has no Agent, or list of them, named {name}.{hint}"
        )
    return agents
