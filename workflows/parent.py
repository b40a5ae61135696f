"""A sub-agent's line to its parent. It has neither journal nor waits, so it asks for both."""

import asyncio
import contextlib
from collections.abc import Sequence

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from onceward.core import names
from onceward.core.payloads import Disowned, Reminder, Request, Results, Rewound, ToChild
from onceward.core.plans import Runnable
from onceward.core.records import Record, dump
from onceward.core.state import State
from onceward.workflows.background import deliver
from onceward.workflows.cancellation import is_cancelled, to_the_end
from onceward.workflows.origin import Origin

# A parent that closes in mid-request may say nothing, so it is reminded until that fails.
FIRST_REMINDER = 60


class Parent:
    def __init__(self, state: State) -> None:
        self._state = state
        self._results: dict[str, Results | None] = {}
        self._disowned = False

    def receive(self, message: ToChild) -> None:
        match message:
            case Results() if message.id in self._results:
                self._results[message.id] = message
            case Rewound(branch):
                self._state.parent_branch = branch
            case Disowned():
                self._disowned = True

    def check_owned(self) -> None:
        if self._disowned:
            raise ApplicationError("Its parent no longer waits for it.", type="Disowned")

    async def request(
        self, origin: Origin, calls: Sequence[str], plans: Sequence[Runnable], after: str | None
    ) -> Results | None:
        """None if nobody wants the results any more."""
        return await to_the_end(
            asyncio.create_task(self._request(origin, calls, plans, after)), cancel=False
        )

    async def _request(
        self, origin: Origin, calls: Sequence[str], plans: Sequence[Runnable], after: str | None
    ) -> Results | None:
        while not (origin.withdrawn or is_cancelled() or self._disowned):
            request = Request(
                id="r" + workflow.uuid4().hex[:11],
                sender=workflow.info().workflow_id,
                branch=self._state.parent_branch,
                after=after,
                run=origin.run,
                caller=origin.caller,
                policy=origin.policy,
                tainted=origin.tainted,
                inline=origin.inline,
                calls=tuple(calls),
                plans=tuple(plans),
            )
            if results := await self._exchange(request, origin):
                return results
        return None

    async def _exchange(self, request: Request, origin: Origin) -> Results | None:
        """After a reset of either run there is no answer, and the calls are asked for again."""
        seed, self._results[request.id] = workflow.random_seed(), None

        def is_over() -> bool:
            rewound = seed != workflow.random_seed() or request.branch != self._state.parent_branch
            return bool(self._results[request.id]) or self._disowned or rewound

        await self._send(request)
        delay, has_withdrawn = FIRST_REMINDER, False

        def must_withdraw() -> bool:
            return not has_withdrawn and (origin.withdrawn or is_cancelled())

        while True:
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: is_over() or must_withdraw(), timeout=delay, timeout_summary="Request"
                )
            if is_over():
                break
            has_withdrawn = has_withdrawn or must_withdraw()
            await self._send(Reminder(request.id, request.sender, has_withdrawn))
            delay *= 2
        return self._results.pop(request.id)

    async def _send(self, message: Record) -> None:
        parent = workflow.info().parent
        if not (
            parent and await deliver(parent.workflow_id, names.TO_PARENT_SIGNAL, dump(message))
        ):
            self._disowned = True
