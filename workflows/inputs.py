"""Taking input raw. Left to the SDK, a bad input hangs the run and a bad signal vanishes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from onceward.core import wire
from onceward.core.errors import UsageError
from onceward.core.state import State

Method = TypeVar("Method", bound=Callable[..., Any])

NO_INPUT = RawValue(Payload())


def takes_any_input(method: Method) -> Method:
    """Hide the method's `*more`: the SDK passes raw values only to a fixed list of parameters."""
    signature = inspect.signature(method)
    vars(method)["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values()][:-1]
    )
    return method


def decoded(values: Sequence[Any]) -> list[Any]:
    decode = workflow.payload_converter().from_payload
    values = [value for value in values if value is not NO_INPUT]
    try:
        return [decode(value.payload) if isinstance(value, RawValue) else value for value in values]
    except Exception:
        raise UsageError("the input is not JSON, or the worker lacks its encryption key") from None


def initial_state(raw: Sequence[Any]) -> State:
    given = decoded(raw)
    # No decision may rest on `info.run_id`: a reset replays the run under another one.
    info = workflow.info()
    run = info.original_execution_run_id
    if not (len(given) == 1 and isinstance(given[0], dict) and "resume" in given[0]):
        return State.begin(wire.parse(wire.Start, *given), info.first_execution_run_id, run)
    state = State.load(given[0]["resume"])
    if not (state.inbox or state.turn):
        raise UsageError("the saved conversation has no message to answer")
    # The server records which run handed the state over. If the state says another, that run
    # was reset after it last ran an activity.
    handed_over_by = info.continued_run_id or (info.parent.run_id if info.parent else state.run)
    state.seen_in(handed_over_by, workflow.time())
    state.run = run
    state.receipts = [(message, taken_in or run) for message, taken_in in state.receipts]
    return state
