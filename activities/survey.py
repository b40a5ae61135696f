"""Telling a run what happened on its abandoned branches, once nothing works on them any more."""

import contextlib
from functools import partial
from typing import cast

from temporalio.client import Client

from onceward.client import rpc
from onceward.client.branches import Branches
from onceward.client.calls import CallRecord, seconds_of
from onceward.core import effects, entries, sizes
from onceward.core.abandoned import fitted
from onceward.core.entries import Entry, Stage
from onceward.core.messages import Outcome, observation
from onceward.core.payloads import Survey
from onceward.core.plans import Write
from onceward.core.text import digest, size_of

_STAGES: dict[str, Stage] = {"ok": "done", "error": "failed", "unknown": "unknown"}


async def survey(
    client: Client, workflow_id: str, current: str, scope: str, since: float
) -> Survey:
    branches = Branches(client, workflow_id, scope, since, partial(_stop, client, current))
    await branches.read(current)
    found = [_entry(record) for record in branches.writes()]
    kept, messages, space = fitted(found), [], sizes.INBOX
    for sent in (sent_there := branches.messages()):
        if (space := space - size_of(sent.text) - sizes.PER_QUEUED) >= 0:
            messages.append(sent)
    return Survey(
        current,
        branches.until,
        tuple(kept),
        tuple(messages),
        tuple(branches.dropped),
        len(sent_there) - len(messages),
        branches.cancelled,
        branches.complete and len(kept) == len(found),
    )


async def _stop(client: Client, current: str, child: str) -> None:
    """A sub-agent cannot write without its top run, unless it is of format 1."""
    with contextlib.suppress(rpc.NoRun), rpc.about(child):
        handle = client.get_workflow_handle(child)
        if (await handle.describe()).parent_run_id == current:  # The old one never started.
            return
        await handle.terminate(reason="A reset abandoned the call that started it.")


def _entry(record: CallRecord) -> Entry:
    plan, shown, outcome = record.plan, record.entry, cast(Outcome, record.entry["outcome"])
    assert isinstance(plan, Write) and record.last
    time = seconds_of(record.last)
    result = record.result if outcome == "ok" else None
    return Entry(
        id="w" + digest(shown["run"], shown["call"], time, length=11),
        agent=record.dispatched.caller["agent"] if record.dispatched else "",
        stage=_STAGES.get(outcome, "not_run"),
        key=shown["key"] or "",
        result=result or observation(outcome, ""),
        request=record.request,
        tainted=record.tainted,
        settles_at=time + effects.attempt_timeout(plan) + effects.SETTLING_DELAY,
        workers=tuple(record.workers),
        **entries.describing(plan),
    )
