"""A tool-using LLM agent on Temporal: runs survive crashes, and no effect happens twice."""

from typing import TYPE_CHECKING

from onceward.core import lazy

if TYPE_CHECKING:
    from onceward.agent import Agent as Agent
    from onceward.agent import Limits as Limits
    from onceward.client import Client as Client
    from onceward.core.errors import OncewardError as OncewardError
    from onceward.core.errors import RetryableError as RetryableError
    from onceward.core.errors import RunCancelled as RunCancelled
    from onceward.core.errors import RunFailed as RunFailed
    from onceward.core.errors import ToolError as ToolError
    from onceward.models.model import Model as Model
    from onceward.notify import webhook as webhook
    from onceward.plugin import OncewardPlugin as OncewardPlugin
    from onceward.tools.definition import Tool as Tool
    from onceward.tools.definition import ToolContext as ToolContext
    from onceward.tools.definition import tool as tool

# Loaded on first use: the workflow sandbox runs this file for every run, and so does `--help`.
_HOMES = {
    "Agent": "agent",
    "Limits": "agent",
    "Client": "client",
    "OncewardError": "core.errors",
    "RetryableError": "core.errors",
    "RunCancelled": "core.errors",
    "RunFailed": "core.errors",
    "ToolError": "core.errors",
    "Model": "models.model",
    "webhook": "notify",
    "OncewardPlugin": "plugin",
    "Tool": "tools.definition",
    "ToolContext": "tools.definition",
    "tool": "tools.definition",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:
    __getattr__ = lazy.exports(__name__, _HOMES)
