"""Deciding all about a call that needs user code, so that none runs in the workflow."""

import asyncio
import contextlib

from onceward.agent import Subagent
from onceward.core import names
from onceward.core.plans import Delegation, Invalid, Plan, Read, Retry, Write
from onceward.core.risks import Risk
from onceward.core.text import Json, clip, digest, explain, size_of
from onceward.runtime import redaction
from onceward.runtime.store import UNTRUSTED_SUFFIX
from onceward.toolkit.definition import Tool, call
from onceward.toolkit.signatures import Arguments

PREDICATE_TIMEOUT = 5
MAX_ARGUMENTS = 400_000


def fingerprint(tool: Tool, arguments: Arguments) -> str:
    return digest(tool.name, arguments.identity, length=16)


def refused(name: str, problem: str, written: object) -> Invalid:
    identity = digest(name, written, length=16)
    return Invalid(tool=clip(name, 200), fingerprint=identity, problem=clip(problem, 700))


async def plan_call(tool: Tool, raw: Json) -> Plan:
    try:
        arguments = tool.signature.validate(raw)
        if size_of(arguments.shown) > MAX_ARGUMENTS:
            raise ValueError(f"they take over {MAX_ARGUMENTS:,} bytes")
    except Exception as error:  # A user's validator may raise anything.
        problem = redaction.redact(explain(error))
        return refused(tool.name, f"invalid arguments for {tool.name}: {problem}", raw)
    is_stored_untrusted = tool.name == names.READ_RESULT and raw["id"].endswith(UNTRUSTED_SUFFIX)
    common: Json = {
        "tool": tool.name,
        "arguments": arguments.shown,
        "fingerprint": fingerprint(tool, arguments),
        "raw": _to_validate_again(tool, arguments, raw),
        "approval": await _approval(tool, arguments),
        "version": str(tool.version),
        "timeout": tool.timeout_seconds,
        "retry": _retry(tool),
        "untrusted": bool(tool.untrusted or is_stored_untrusted),
    }
    if isinstance(tool, Subagent):
        return Delegation(agent=tool.agent.name, writes=tool.effect != "read", **common)
    if tool.effect == "read":
        return Read(local=bool(tool.local), **common)
    return Write(
        idempotent=tool.effect == "idempotent",
        reconciles=tool.reconcile is not None,
        repeatable=bool(tool.repeatable),
        **common,
    )


def _retry(tool: Tool) -> Retry:
    if not (retry := tool.retry):
        return Retry()
    return Retry(
        retry.initial_interval.total_seconds(),
        retry.backoff_coefficient,
        retry.maximum_interval.total_seconds() if retry.maximum_interval else None,
        retry.maximum_attempts,
        tuple(retry.non_retryable_error_types or ()),
    )


def _to_validate_again(tool: Tool, arguments: Arguments, raw: Json) -> Json | None:
    """What gives the same value when the call runs, if what is shown does not.

    That is so for a masked secret, or a validator that would change a value a second time.
    Defaults are pinned where they can be, because one may differ each time.
    """

    def gives_the_same(candidate: Json, exactly: bool = False) -> bool:
        with contextlib.suppress(Exception):
            again = tool.signature.validate(candidate)
            is_equal = not exactly or again.value == arguments.value
            return bool(again.identity == arguments.identity and is_equal)
        return False

    def can_be_pinned(name: str) -> bool:
        with contextlib.suppress(Exception):
            again = tool.signature.validate(raw | {name: arguments.shown[name]})
            return bool(again.identity[name] == arguments.identity[name])
        return False

    if arguments.shown == raw or gives_the_same(arguments.shown, exactly=True):
        return None
    if gives_the_same(arguments.shown | raw):
        return arguments.shown | raw
    return {name: arguments.shown[name] for name in filter(can_be_pinned, arguments.shown)} | raw


async def _approval(tool: Tool, arguments: Arguments) -> Risk | None:
    if not callable(tool.approval):
        return Risk("always") if tool.approval else None
    try:
        async with asyncio.timeout(PREDICATE_TIMEOUT):
            verdict = await call(tool.approval, arguments.value)
        # None is most likely a forgotten `return`.
        return Risk("rule") if verdict is None or verdict else None
    except Exception as error:
        return Risk("broken_rule", detail=type(error).__name__)
