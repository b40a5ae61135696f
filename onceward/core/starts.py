"""What an execution's input means: a new conversation, or one that goes on."""

from collections.abc import Sequence
from typing import Any, cast

from onceward.core import wire
from onceward.core.errors import UsageError
from onceward.core.journal import Journal
from onceward.core.payloads import Caller, Sent
from onceward.core.records import Record
from onceward.core.state import Gap, Queued, State


class Execution(Record):
    """What the server says of an execution. A reset changes none of it."""

    workflow_id: str
    id: str
    scope: str  # For the keys of a conversation that begins here.
    previous: str | None  # The execution that continued as this one, or that this one retries.
    is_retry: bool


def saved_in(given: Sequence[Any]) -> Any:
    """The saved state that an input holds, if it holds one."""
    return _field(given, "resume")


def reopening_in(given: Sequence[Any]) -> wire.Reopen | None:
    reopening = _field(given, "reopen")
    return None if reopening is None else wire.parse(wire.Reopen, reopening)


def _field(given: Sequence[Any], name: str) -> Any:
    return given[0].get(name) if len(given) == 1 and isinstance(given[0], dict) else None


def empty(execution: Execution) -> State:
    scope = execution.scope
    return State({"scope": scope}, Journal(scope), execution.workflow_id, execution.id)


def initial_state(given: Sequence[Any], execution: Execution) -> State:
    state = empty(execution)
    if execution.is_retry and execution.previous:  # The input is that of the first attempt.
        state.gap = Gap(execution.id, execution.previous, is_retry=True, is_certain=True)
    elif reopening := reopening_in(given):
        state.gap = Gap(execution.id, reopening.after)
        state.enqueue(Sent(reopening.text, reopening.id))
    elif (saved := saved_in(given)) is not None:
        state = State.load(saved, execution.workflow_id)
        if not (state.inbox or state.turn):
            raise UsageError("the saved conversation has no message to answer")
        # If the state names another execution than the server does, that one was reset unnoticed.
        state.must_survey |= execution.previous not in (None, state.execution)
        state.execution = execution.id
    else:
        start = wire.parse(wire.Start, *given)
        named = start.model_dump(include={"agent", "user", "context"}, exclude_none=True)
        state.caller = cast(Caller, {**state.caller, **named})
        state.chat, state.stream, state.inbox = start.chat, start.stream, [Queued(start.prompt)]
    return state
