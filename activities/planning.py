"""Deciding all about a call that needs user code, so that none runs in the workflow."""

import asyncio
import contextlib

from onceward.agent import Subagent
from onceward.core import names
from onceward.core.payloads import DEFAULT_TIMEOUT, DEFAULT_VERSION, Plan
from onceward.core.text import Json, clip, digest, explain, size_of
from onceward.runtime import redaction
from onceward.runtime.store import UNTRUSTED_SUFFIX
from onceward.toolkit.definition import Tool, call
from onceward.toolkit.signatures import Arguments

PREDICATE_TIMEOUT = 5
MAX_ARGUMENTS = 400_000


def fingerprint(tool: Tool, arguments: Arguments) -> str:
    return digest(tool.name, arguments.identity, length=16)


def refused(name: str, problem: str, written: object) -> Plan:
    return {
        "tool": clip(name, 200),
        "arguments": {},
        "effect": "read",
        "fingerprint": digest(name, written, length=16),
        "problem": clip(problem, 700),
    }


async def plan_call(tool: Tool, raw: Json) -> Plan:
    try:
        arguments = tool.signature.validate(raw)
        if size_of(arguments.shown) > MAX_ARGUMENTS:
            raise ValueError(f"they take over {MAX_ARGUMENTS:,} bytes")
    except Exception as error:  # A user's validator may raise anything.
        problem = redaction.redact(explain(error))
        return refused(tool.name, f"invalid arguments for {tool.name}: {problem}", raw)
    plan: Plan = {
        "tool": tool.name,
        "arguments": arguments.shown,
        "effect": tool.effect,
        "fingerprint": fingerprint(tool, arguments),
    }
    if arguments.shown != raw and not _round_trips(tool, arguments):
        plan["raw"] = arguments.shown | raw
    if reason := await _approval(tool, arguments):
        plan["approval"] = reason
    if str(tool.version) != DEFAULT_VERSION:
        plan["version"] = str(tool.version)
    if tool.timeout_seconds != DEFAULT_TIMEOUT:
        plan["timeout"] = tool.timeout_seconds
    if retry := tool.retry:
        plan["retry"] = {
            "initial": retry.initial_interval.total_seconds(),
            "backoff": retry.backoff_coefficient,
            "longest": retry.maximum_interval.total_seconds() if retry.maximum_interval else None,
            "attempts": retry.maximum_attempts,
            "never": list(retry.non_retryable_error_types or []),
        }
    if tool.reconcile:
        plan["reconcile"] = True
    if tool.local:
        plan["local"] = True
    if tool.untrusted or (tool.name == names.READ_RESULT and raw["id"].endswith(UNTRUSTED_SUFFIX)):
        plan["untrusted"] = True
    if isinstance(tool, Subagent):
        plan["subagent"] = tool.agent.name
    return plan


def _round_trips(tool: Tool, arguments: Arguments) -> bool:
    """Not so for a masked secret, or for a validator that would change a value a second time."""
    with contextlib.suppress(Exception):
        again = tool.signature.validate(arguments.shown)
        return bool(again.identity == arguments.identity and again.value == arguments.value)
    return False


async def _approval(tool: Tool, arguments: Arguments) -> str:
    if not callable(tool.approval):
        return "This tool always needs approval." if tool.approval else ""
    try:
        async with asyncio.timeout(PREDICATE_TIMEOUT):
            verdict = await call(tool.approval, arguments.value)
        # None is most likely a forgotten `return`.
        return "The tool's approval rule matched." if verdict is None or verdict else ""
    except Exception as error:
        return f"The tool's approval rule failed ({type(error).__name__})."
