"""`sql_query(url)` and `sql_execute(url)`."""

from pathlib import Path
from typing import Unpack

from onceward.core.errors import RetryableError, ToolError, UsageError
from onceward.core.text import Json
from onceward.toolkit.definition import Options, Tool
from onceward.tools.databases import Bounds, PostgreSQL, SQLite, open_database

MAX_SCHEMA = 12_000
SCHEMA_BOUNDS = Bounds(rows=2000, seconds=10)


def _schema(database: SQLite | PostgreSQL) -> str:
    try:
        text = "\n".join(database.schema(SCHEMA_BOUNDS))
    except (ToolError, RetryableError) as error:
        raise UsageError(f"The {database.dialect} database cannot be read: {error}") from None
    if len(text) > MAX_SCHEMA:
        text = text[:MAX_SCHEMA].rpartition("\n")[0] + "\n(Query the catalog for more tables.)"
    return f"Schema:\n{text}"


def sql_query(
    url: str | Path,
    *,
    name: str = "sql_query",
    max_rows: int = 200,
    seconds: float = 10,
    **options: Unpack[Options],
) -> Tool:
    """A tool that reads the database, and cannot change it."""
    database, bounds = open_database(str(url)), Bounds(max_rows, seconds)

    def query(sql: str) -> Json:
        return database.read(sql, bounds)

    defaults: Options = {
        "effect": "read",
        "timeout": seconds + 10,
        "health": lambda: query("SELECT 1"),
    }
    description = (
        f"Run one read-only {database.dialect} statement; at most {max_rows} rows come back."
    )
    return Tool.from_function(
        query, name=name, description=f"{description} {_schema(database)}", **(defaults | options)
    )


def sql_execute(
    url: str | Path, *, name: str = "sql_execute", seconds: float = 10, **options: Unpack[Options]
) -> Tool:
    """A tool that changes the database: a `once` write, behind approval."""
    database, bounds = open_database(str(url)), Bounds(0, seconds)

    def execute(sql: str) -> Json:
        return database.write(sql, bounds)

    defaults: Options = {"effect": "once", "timeout": seconds + 10}
    description = f"Run one {database.dialect} statement that changes data."
    return Tool.from_function(
        execute, name=name, description=f"{description} {_schema(database)}", **(defaults | options)
    )
