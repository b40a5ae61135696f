"""Taking input raw. Left to the SDK, a bad input hangs the run and a bad signal vanishes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from onceward.core import names, starts
from onceward.core.errors import UsageError
from onceward.core.starts import Execution
from onceward.core.state import FORMAT, State
from onceward.workflows import format1

Method = TypeVar("Method", bound=Callable[..., Any])

NO_INPUT = RawValue(Payload())


class Unreadable(Exception):
    """Fails the workflow task, which leaves the run as it is for a worker that can read it."""


def takes_any_input(method: Method) -> Method:
    """Hide the method's `*more`: the SDK passes raw values only to a fixed list of parameters."""
    signature = inspect.signature(method)
    vars(method)["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values()][:-1]
    )
    return method


def decoded(values: Sequence[Any], is_signal: bool = False) -> list[Any]:
    return [_decode(value, is_signal) for value in values if value is not NO_INPUT]


def _decode(value: Any, is_signal: bool) -> Any:
    if not isinstance(value, RawValue):
        return value
    is_encrypted = value.payload.metadata.get("encoding") == names.ENCRYPTED
    if is_encrypted and (not is_signal or format1.is_past()):
        raise Unreadable("This worker's ONCEWARD_ENCRYPTION_KEYS do not open the run's data.")
    try:
        return workflow.payload_converter().from_payload(value.payload)
    except Exception:
        raise UsageError("the input is not JSON") from None


def this_execution() -> Execution:
    # No decision may rest on `info.run_id`: a reset replays the run under another one.
    info = workflow.info()
    is_repeated = bool(info.attempt > 1 or (info.cron_schedule and info.continued_run_id))
    is_repeated = is_repeated and format1.is_past()
    return Execution(
        info.workflow_id,
        info.original_execution_run_id,
        info.original_execution_run_id if is_repeated else info.first_execution_run_id,
        info.continued_run_id,
        is_retry=is_repeated and info.attempt > 1,
    )


def initial_state(raw: Sequence[Any]) -> tuple[State, bool, str | None]:
    """With whether format 1 may have begun this execution, and what is wrong with its input."""
    execution, saved = this_execution(), None
    try:
        given = decoded(raw)
        saved = starts.saved_in(given)
        state = starts.initial_state(given, execution)
    except UsageError as error:
        written_in = saved.get("format") if isinstance(saved, dict) else None
        if (saved and execution.previous) or (isinstance(written_in, int) and written_in > FORMAT):
            raise Unreadable(str(error)) from None
        return starts.empty(execution), False, str(error)
    if state.gap or (saved and saved["format"] == FORMAT):
        return state, False, None
    if saved and not execution.previous and (parent := workflow.info().parent):
        state.must_survey |= parent.run_id != saved["run"]
    return state, True, None
