"""`Client`: start runs, find them, and decide what waits in them."""

import contextlib
import logging
import secrets
import time
from typing import TYPE_CHECKING, Any, Self, cast

from pydantic import BaseModel
from temporalio import client as temporal
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from onceward.client import inbox, lineage, rpc
from onceward.client.run import Result, Run
from onceward.core import names, wire
from onceward.core.errors import OncewardError, UsageError
from onceward.core.text import Json, code_span
from onceward.runtime import connection, settings

if TYPE_CHECKING:
    from onceward.agent import Agent

logger = logging.getLogger("onceward")

# A worker's long poll lasts up to a minute.
POLLER_SILENCE = 75


class Client:
    def __init__(self, temporal: temporal.Client, task_queue: str = names.TASK_QUEUE) -> None:
        self.temporal, self.task_queue = temporal, task_queue

    @classmethod
    async def connect(cls, address: str | None = None, *, task_queue: str | None = None) -> Self:
        """By default, to where the `TEMPORAL_*` settings point, else to this machine."""
        configured = settings.load()
        return cls(
            await connection.connect(configured, address), task_queue or configured.task_queue
        )

    async def start(
        self,
        prompt: str,
        *,
        agent: "Agent | str | None" = None,
        user: str | None = None,
        context: Json | None = None,
        chat: bool = False,
        stream: bool = False,
        id: str | None = None,
        output: type[BaseModel] | None = None,
    ) -> Run:
        """Given an `Agent`, or `output`, results come back typed.

        With the `id` and input of a run that Temporal still holds, this gives that run.
        """
        if agent is not None and not isinstance(agent, str):
            output, agent = output or agent.output, agent.name
        start = wire.check(
            wire.Start,
            prompt=prompt,
            agent=agent,
            user=user,
            context=context,
            chat=chat,
            stream=stream,
        )
        if id is not None and not (0 < len(id) <= 200 and id.isprintable()):
            raise UsageError("A run's id must be 1 to 200 printable characters.")
        run_id = id or f"run-{secrets.token_hex(6)}"
        try:
            handle = await self.temporal.start_workflow(
                names.WORKFLOW,
                start.model_dump(exclude_defaults=True),
                id=run_id,
                task_queue=self.task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                static_summary=code_span(prompt, 190),
            )
        except WorkflowAlreadyStartedError:
            first = await self._begun_by(run_id, start)
            logger.warning("The run %s exists already, so nothing was started.", run_id)
            return Run(self.temporal, run_id, output, _since=(first, 0))
        return Run(self.temporal, run_id, output, is_new=True, _since=(handle.result_run_id, 0))

    async def _begun_by(self, run_id: str, start: wire.Start) -> str:
        """The run's first execution, if the same start began it."""
        with rpc.about(run_id):
            latest = await self.temporal.get_workflow_handle(run_id).describe()
        [first, *_], _ = await lineage.ancestors(self.temporal, run_id, latest.run_id)
        if (latest.workflow_type, latest.task_queue) == (names.WORKFLOW, self.task_queue):
            with contextlib.suppress(UsageError):
                earlier = wire.parse(wire.Start, *first.given)
                # Streaming changes only how the answer is shown.
                if earlier.model_copy(update={"stream": start.stream}) == start:
                    return first.execution
        raise OncewardError(
            f"The id {run_id} belongs to a run with another input. Choose another id, or go on "
            "with that run by `send`."
        )

    async def run(self, prompt: str, **options: Any) -> Result:
        """`start`, then wait for the answer."""
        run = await self.start(prompt, **options)
        return await (run.result() if run.is_new and not options.get("chat") else run.answer())

    def get(self, id: str, *, output: type[BaseModel] | None = None) -> Run:
        return Run(self.temporal, id, output)

    async def approvals(self) -> list[wire.Waiting]:
        """Every call that is waiting in the namespace, oldest first."""
        fields = wire.Waiting.__annotations__
        calls = await inbox.scan(self.temporal)
        return [cast(wire.Waiting, {name: call[name] for name in fields}) for call in calls]

    async def approve(
        self, id: str, *, by: str | None = None, arguments: Json | None = None
    ) -> None:
        """Returns once the run has accepted this decision, and raises if it has not."""
        await self._decide(wire.check(wire.Approve, id=id, by=by, arguments=arguments))

    async def reject(self, id: str, *, by: str | None = None, reason: str | None = None) -> None:
        await self._decide(wire.check(wire.Reject, id=id, by=by, reason=reason))

    async def _decide(self, answer: wire.Approve | wire.Reject) -> None:
        await inbox.decide(self.temporal, await inbox.locate(self.temporal, answer.id), answer)

    async def has_worker(self) -> bool:
        request = DescribeTaskQueueRequest(
            namespace=self.temporal.namespace,
            task_queue=TaskQueue(name=self.task_queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        queue = await self.temporal.workflow_service.describe_task_queue(request, retry=True)
        heard_since = time.time() - POLLER_SILENCE
        return any(poller.last_access_time.seconds > heard_since for poller in queue.pollers)

    async def runs(self, limit: int = 50) -> list[Json]:
        """The newest runs, open ones first."""
        query = f"WorkflowType = '{names.WORKFLOW}' AND ExecutionStatus != 'ContinuedAsNew'"
        rows: dict[str, Json] = {}
        async for run in self.temporal.list_workflows(query, page_size=min(limit, 1000)):
            state = run.status.name.lower() if run.status else "unknown"
            memo = run.raw_info.memo.fields
            if state == "running" and any(key.startswith(names.PENDING_MEMO) for key in memo):
                state = "waiting_approval"
            started = run.start_time.isoformat(timespec="seconds")
            closed = run.close_time.isoformat(timespec="seconds") if run.close_time else None
            rows.setdefault(
                run.id, {"id": run.id, "state": state, "started": started, "closed": closed}
            )
            if len(rows) >= limit:
                break
        return list(rows.values())
