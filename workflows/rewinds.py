"""Learning from a conversation's other executions: the one before, and those a reset abandoned."""

import asyncio
from dataclasses import asdict
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from onceward.core import names, parsing
from onceward.core.errors import UsageError
from onceward.core.payloads import Survey
from onceward.core.state import State
from onceward.workflows.cancellation import check_cancelled
from onceward.workflows.dispatch import HEARTBEAT_TIMEOUT
from onceward.workflows.format1 import Format1
from onceward.workflows.inputs import Unreadable
from onceward.workflows.notes import count_unknown
from onceward.workflows.workers import execute

READING = timedelta(minutes=10)
SURVEY_RETRY = RetryPolicy(maximum_attempts=5)
# There is nothing safe to do without the state, so this waits for as long as it takes.
PREDECESSOR_RETRY = RetryPolicy(maximum_interval=timedelta(seconds=15))


class Rewinds:
    def __init__(self, state: State, is_old: bool) -> None:
        self._state = state
        self._noticed = 0
        self._surveying: asyncio.Task[None] | None = None
        self.format1 = Format1(state, is_old, self.notice)

    def notice(self, execution: str | None = None) -> None:
        """The history was reset. Only an activity's result may say which execution this is.

        `info.run_id` would also be the new one while a later reset replays this. And a signal
        that such a reset delivers is handled before the seed changes, so it could clear a write.
        """
        self._noticed += 1
        self._state.was_reset()
        self._state.execution = execution or self._state.execution

    @property
    def is_behind(self) -> bool:
        return self._surveying is not None and not self._surveying.done()

    async def catch_up(self) -> None:
        """Return when all is known that the abandoned branches can tell."""
        state = self._state
        while state.must_survey and state.has_journal and not (state.gap or self.format1.applies()):
            if not (self._surveying and self.is_behind):
                self._surveying = asyncio.create_task(self._survey())
            await asyncio.shield(self._surveying)

    async def _survey(self) -> None:
        state, noticed = self._state, self._noticed
        try:
            found = await execute(
                names.SURVEY,
                {"scope": state.journal.scope, "since": state.surveyed_until},
                start_to_close_timeout=READING,
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=SURVEY_RETRY,
                summary="Read what happened before the reset",
            )
            survey = parsing.survey(found)
        except ActivityError:
            survey = Survey()
        state.take_over(survey, str(workflow.random_seed()))
        count_unknown(sum(entry.stage == "unknown" for entry in survey.entries))
        state.must_survey = noticed != self._noticed

    async def close_gap(self) -> None:
        """Go on from the whole state of the execution that closed last."""
        state = self._state
        while state.gap:
            try:
                found = await execute(
                    names.PREDECESSOR,
                    asdict(state.gap),
                    start_to_close_timeout=READING,
                    heartbeat_timeout=HEARTBEAT_TIMEOUT,
                    retry_policy=PREDECESSOR_RETRY,
                    summary="Fetch the conversation so far",
                )
            except ActivityError as error:
                check_cancelled()
                reason = getattr(error.cause, "message", error.message)
                raise ApplicationError(reason, type="NoPredecessor") from None
            predecessor = parsing.predecessor(found)
            try:
                earlier = State.load(predecessor.state, state.conversation)
            except UsageError as error:  # A newer release wrote it.
                raise Unreadable(str(error)) from None
            unnoticed_reset = predecessor.execution != earlier.execution
            earlier.must_survey |= unnoticed_reset or not predecessor.certain
            vars(state).update(vars(state.continuing(earlier)))
