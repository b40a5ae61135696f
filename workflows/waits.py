"""Parking calls on waits, and showing those in the inbox, in listings and in the web UI."""

from collections.abc import Callable

from temporalio import workflow
from temporalio.common import SearchAttributeKey

from onceward.core import approvals, names, wire
from onceward.core.state import State
from onceward.core.text import Json
from onceward.core.waits import Wait
from onceward.workflows.format1 import Format1

INDEX = SearchAttributeKey.for_keyword_list(names.SEARCH_ATTRIBUTE)
MAX_INDEXED = 20


class Waits:
    def __init__(self, state: State, format1: Format1) -> None:
        self._state, self._format1 = state, format1
        self._heading = ""
        self._shown: dict[str, str] = {}
        self._indexed: list[str] = []

    def pending(self) -> list[wire.Pending]:
        own = [wait.pending() for wait in self._state.waits.values()]
        return own + [pending for _, pending in self._format1.relayed.values()]

    def describe(self, heading: str) -> None:
        self._heading = heading
        workflow.set_current_details(approvals.details(heading, self._shown.values()))

    def open(self, wait: Wait) -> wire.Waiting:
        run, pending = workflow.info().workflow_id, wait.pending()
        waiting: wire.Waiting = {**pending, "run": run, "user": self._state.caller.get("user")}
        self._state.waits[wait.id], self._shown[wait.id] = wait, approvals.markdown(pending, run)
        memo = {**waiting, "call": wait.call, "since": workflow.time()}
        workflow.upsert_memo({names.PENDING_MEMO + wait.id: memo})
        self._publish(wait.id, pending)
        return waiting

    async def until(self, wait: Wait, condition: Callable[[], bool], summary: str) -> None:
        """Raises TimeoutError at the wait's deadline."""
        seconds = max(0.001, wait.deadline - workflow.time())
        await workflow.wait_condition(condition, timeout=seconds, timeout_summary=summary)

    def close(self, wait: Wait, note: Json) -> None:
        del self._state.waits[wait.id], self._shown[wait.id]
        note = {**note, "call": wait.call}
        workflow.upsert_memo({names.PENDING_MEMO + wait.id: None, names.NOTE_MEMO: note})
        self._publish(wait.id, None)

    def _publish(self, wait_id: str, pending: wire.Pending | None) -> None:
        self.describe(self._heading)
        indexed = list(self._state.waits)[:MAX_INDEXED]
        if self._state.policy and self._state.policy.indexed and indexed != self._indexed:
            self._indexed = indexed
            update = INDEX.value_set(indexed) if indexed else INDEX.value_unset()
            workflow.upsert_search_attributes([update])
        self._format1.relay_upwards(wait_id, pending)
