"""Calls that wait for approval, across all runs. They are read from memos, without a worker."""

import asyncio
import re
from typing import Any

from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from onceward.client import rpc
from onceward.core import approvals, names, wire
from onceward.core.errors import OncewardError

RUNNING = f"WorkflowType = '{names.WORKFLOW}' AND ExecutionStatus = 'Running'"
PAGE = 1000
# Listings trail the runs by a moment.
LOOKUP_DELAYS = (0, 0.1, 0.3, 0.6, 1.0)
CONFIRM_SECONDS = 60


async def is_indexed(client: Client) -> bool:
    try:
        await client.count_workflows(f"{names.SEARCH_ATTRIBUTE} IN ('a')")
    except RPCError:
        return False
    return True


async def scan(client: Client, query: str = RUNNING) -> list[Any]:
    request = ListWorkflowExecutionsRequest(namespace=client.namespace, query=query, page_size=PAGE)
    found = {}
    while True:
        page = await client.workflow_service.list_workflow_executions(request, retry=True)
        for execution in page.executions:
            for key, payload in execution.memo.fields.items():
                if key.startswith(names.PENDING_MEMO) and (
                    call := await rpc.decode(client, [payload])
                ):
                    found[key] = call
        if not page.next_page_token:
            return sorted(found.values(), key=lambda call: call["since"])
        request.next_page_token = page.next_page_token


async def locate(client: Client, approval_id: str) -> str:
    """The run in which the call waits."""
    queries = [RUNNING] if re.fullmatch(r"a[0-9a-f]{11}", approval_id) else []
    if queries and await is_indexed(client):
        # The attribute holds only a run's first few ids, so a scan still follows.
        queries.insert(0, f"{RUNNING} AND {names.SEARCH_ATTRIBUTE} = '{approval_id}'")
    for delay in LOOKUP_DELAYS if queries else ():
        await asyncio.sleep(delay)
        for query in queries if delay or len(queries) == 1 else queries[:1]:
            for call in await scan(client, query):
                if call["id"] == approval_id:
                    return str(call["run"])
    raise OncewardError(
        f"No call is waiting under the id {approval_id}: it is unknown, already decided or "
        "expired. `onceward approvals` lists what is waiting."
    )


async def decide(client: Client, run_id: str, answer: wire.Approve | wire.Reject) -> None:
    """Send the signal, and raise unless this very decision took effect."""
    with rpc.about(run_id):
        described = await client.get_workflow_handle(run_id).describe()
    # The run may continue as new right after, and only this execution knows the ruling.
    handle = client.get_workflow_handle(run_id, run_id=described.run_id)
    memo = described.raw_info.memo.fields
    if names.PENDING_MEMO + answer.id not in memo:
        raise OncewardError(f"No effect: {answer.id} was already decided, or has expired.")
    try:
        await handle.signal(approvals.signal_name(answer), answer.model_dump(exclude_none=True))
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        raise OncewardError(f"{answer.id} is no longer waiting: its run has moved on.") from None
    for _ in range(CONFIRM_SECONDS * 20):
        try:
            ruling = await rpc.query(handle, names.RULING_QUERY, answer.id)
        except rpc.NoWorker:
            raise rpc.NoWorker(
                f"The decision on {answer.id} is stored but not confirmed, because no worker "
                "answers. It applies when `onceward worker` starts."
            ) from None
        if not ruling["checking"]:
            break
        await asyncio.sleep(0.05)
    decision = ruling["decision"]
    if decision and decision != approvals.decision_of(answer):
        raise OncewardError(f"No effect: {approvals.too_late(decision)}.")
    if decision and ruling["problem"]:
        raise OncewardError(f"Not yet: {ruling['problem']}. `onceward approvals` shows it.")
    if not decision:
        raise OncewardError(
            f"{answer.id} is still waiting: {ruling['problem'] or 'no decision yet'}"
        )
