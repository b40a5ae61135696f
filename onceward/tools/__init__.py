"""Built-in tools. Each is loaded on first use, with the libraries that it needs."""

from typing import TYPE_CHECKING

from onceward.core import lazy

if TYPE_CHECKING:
    from onceward.tools.arithmetic import calculator as calculator
    from onceward.tools.cpython import run_cpython as run_cpython
    from onceward.tools.fetch import fetch_url as fetch_url
    from onceward.tools.mcp import MCP as MCP
    from onceward.tools.python import run_python as run_python
    from onceward.tools.search import searxng as searxng
    from onceward.tools.search import web_search as web_search
    from onceward.tools.sql import sql_execute as sql_execute
    from onceward.tools.sql import sql_query as sql_query

_HOMES = {
    "calculator": "arithmetic",
    "run_cpython": "cpython",
    "fetch_url": "fetch",
    "MCP": "mcp",
    "run_python": "python",
    "searxng": "search",
    "web_search": "search",
    "sql_execute": "sql",
    "sql_query": "sql",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:
    __getattr__ = lazy.exports(__name__, _HOMES)
