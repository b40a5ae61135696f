"""The agent loop: ask, act, observe, repeat."""

import asyncio
from collections.abc import Sequence
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from onceward.core import budget, names, wire
from onceward.core.messages import Message
from onceward.core.payloads import Calls, Final, Mistake, Overflow
from onceward.core.text import Json
from onceward.workflows import requests
from onceward.workflows.conversation import Conversation
from onceward.workflows.inputs import NO_INPUT, takes_any_input
from onceward.workflows.model import ask, keep_in_bounds
from onceward.workflows.scheduler import run_reply
from onceward.workflows.signals import receive


@workflow.defn(name=names.WORKFLOW)
class AgentWorkflow:
    @workflow.init
    @takes_any_input
    def __init__(self, given: RawValue = NO_INPUT, *more: Any) -> None:
        self.conversation = Conversation([given, *more])

    @workflow.run
    @takes_any_input
    async def run(self, given: RawValue = NO_INPUT, *more: Any) -> Any:
        conversation = self.conversation
        try:
            while await conversation.next_turn():
                conversation.finish_turn(*await self.answer())
        except (asyncio.CancelledError, ApplicationError) as error:
            return conversation.abort(error)
        return conversation.close()

    async def answer(self) -> tuple[wire.Ending, str]:
        """Work on one user message until there is an answer or a limit is reached."""
        conversation, state = self.conversation, self.conversation.state
        while True:
            if limit := budget.spent(state.left()):
                return conversation.partial(limit)
            await keep_in_bounds(conversation)
            closing = budget.must_close(conversation.turn, state.policy)
            said = await ask(conversation, closing)
            text = "" if isinstance(said, Overflow) or not said.message else said.message["content"]
            match said:
                case Overflow():
                    continue
                case Final("refused"):
                    return "refused", text
                case _ if closing:
                    return conversation.partial(closing, text)
                case Final("cut"):
                    return conversation.partial("the reply was cut off at the output limit", text)
                case Final() if not conversation.must_reconsider():
                    return "answered", text
                case Mistake(problem) if not conversation.ask_for_correction(problem):
                    return conversation.partial(problem.split(". ")[0], text)
                case Calls(plans=plans):
                    conversation.turn.observe(plans, await run_reply(conversation, plans))

    @workflow.signal
    @takes_any_input
    def approve(self, given: RawValue = NO_INPUT, *more: Any) -> None:
        receive(self.conversation, "approve", [given, *more])

    @workflow.signal
    @takes_any_input
    def reject(self, given: RawValue = NO_INPUT, *more: Any) -> None:
        receive(self.conversation, "reject", [given, *more])

    @workflow.signal
    @takes_any_input
    def message(self, given: RawValue = NO_INPUT, *more: Any) -> None:
        receive(self.conversation, "message", [given, *more])

    @workflow.signal
    @takes_any_input
    def end(self, given: RawValue = NO_INPUT, *more: Any) -> None:
        receive(self.conversation, "end", [given, *more])

    @workflow.signal(dynamic=True)
    async def other_signal(self, name: str, values: Sequence[RawValue]) -> None:
        if request := receive(self.conversation, name, values):
            await requests.serve(self.conversation, request)

    @workflow.query
    def status(self) -> wire.Status:
        return self.conversation.status()

    @workflow.query(name=names.TRANSCRIPT_QUERY)
    def transcript(self, epoch: int, start: int, end: int) -> list[Message]:
        return self.conversation.transcript.page(epoch, start, end)

    @workflow.query(name=names.RULING_QUERY)
    def ruling(self, approval_id: str) -> Json:
        return self.conversation.approvals.ruling(approval_id)

    @workflow.query(name=names.RECEIPT_QUERY)
    def receipt(self, message_id: str) -> str | bool | None:
        """False while it is too early to say."""
        state = self.conversation.state
        if state.gap and not self.conversation.closed:
            return False
        taken_in = state.receipt(message_id)
        return workflow.info().run_id if taken_in == "" else taken_in

    @workflow.query(name=names.STATE_QUERY)
    def state(self) -> Json:
        return self.conversation.state.closed().leaving(workflow.info().run_id)
