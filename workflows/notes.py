"""Facts put in the history, where clients and the audit read them without a worker."""

from temporalio import workflow

from onceward.core import names
from onceward.core.text import Json


def record(note: Json, keep: bool = True) -> None:
    workflow.upsert_memo({names.NOTE_MEMO: note})
    if not keep:  # It may be large, and every listing of runs fetches the memo.
        workflow.upsert_memo({names.NOTE_MEMO: None})


def count_call(tool: str, outcome: str) -> None:
    meter = workflow.metric_meter()
    meter.create_counter("onceward_tool_calls", "Tool calls").add(
        1, {"tool": tool, "outcome": outcome}
    )
    count_unknown(outcome == "unknown")


def count_unknown(effects: int) -> None:
    if effects:
        workflow.metric_meter().create_counter("onceward_unknown_effects").add(int(effects))
