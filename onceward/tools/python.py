"""`run_python`: a subset of Python in pydantic-monty, which has no way to reach the host."""

import ast

import pydantic_monty as monty

from onceward.core.errors import ToolError
from onceward.toolkit.definition import tool

SECONDS = 10
MEMORY_BYTES = 256_000_000
OUTPUT_BYTES = 100_000


def _printing_its_value(code: str) -> str:
    """Printed in the sandbox, where the limits hold: a small value can have a huge text."""
    try:
        last = ast.parse(code).body[-1]
    except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
        return code
    if not isinstance(last, ast.Expr):
        return code
    *before, line = code.encode().splitlines(keepends=True)[: last.lineno]
    start = b"".join([*before, line[: last.col_offset]]).decode()
    expression = ast.get_source_segment(code, last)
    return f"{start}_value = ({expression})\nif _value is not None:\n    print(_value)"


@tool(effect="read", timeout=SECONDS + 10)
async def run_python(code: str) -> str:
    """Run Python in a sandbox, and get what it prints and the value of its last expression.

    It is a subset of Python: no `yield`, no third-party packages, and only a few modules, such
    as math, json, re and datetime. There is no network and no files, and nothing is kept
    between calls. It may run for 10 seconds.
    """
    printed = monty.CollectString(OUTPUT_BYTES)
    limits: monty.ResourceLimits = {
        "max_feed_duration_secs": SECONDS,
        "max_total_sleep_secs": SECONDS / 2,
        "max_memory": MEMORY_BYTES,
    }
    try:
        async with (
            monty.AsyncMonty(max_processes=1) as pool,
            pool.checkout(limits=limits) as session,
        ):
            await session.feed_run(_printing_its_value(code), print_callback=printed)
    except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
        raise ToolError(f"{printed.output[-2000:]}{error.display()[-2000:]}") from None
    except monty.MontyError as error:
        raise ToolError(f"{printed.output[-2000:]}{error}") from None
    return printed.output.rstrip("\n") or "(The code printed nothing.)"
