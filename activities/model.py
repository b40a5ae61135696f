"""The activities that call the model: one step, and the shrinking of a transcript."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import orjson
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from onceward.activities import results
from onceward.activities.catalog import Catalog, HostedAgent, context_for
from onceward.activities.heartbeat import Heartbeat
from onceward.activities.replies import interpret
from onceward.activities.telemetry import Telemetry
from onceward.activities.transcripts import Transcripts
from onceward.core import names, parsing, shrinking
from onceward.core.durations import seconds
from onceward.core.messages import Message, note, with_calls
from onceward.core.payloads import (
    NOTHING_SPENT,
    Final,
    Mistake,
    ModelReply,
    ModelRequest,
    Overflow,
    Said,
    Shrunk,
    Spend,
    model_key,
)
from onceward.core.records import dump
from onceward.core.text import clip, wellformed
from onceward.models.completion import Completion
from onceward.models.endpoint import Endpoint
from onceward.models.errors import ModelError

CLOSING = (
    "You have reached a limit and cannot call any more tools. Give your best answer from what "
    "you have so far, and say what is left undone."
)
CROWDED = 0.85
LONGEST_WAIT = 900
SUMMARY_TRIES = 3
STORE_SECONDS = 30


class ModelActivities:
    def __init__(self, catalog: Catalog, transcripts: Transcripts, telemetry: Telemetry) -> None:
        self._catalog, self._transcripts, self._telemetry = catalog, transcripts, telemetry

    # Inputs are typed Any, or the SDK would rebuild each of them field by field.
    @activity.defn(name=names.ASK_MODEL)
    async def ask(self, given: Any) -> Any:
        request = parsing.model_request(given)
        caller, first = request.caller, request.first
        hosted = self._catalog.find(caller.get("agent"), new_run=first)
        with Heartbeat() as heartbeat, self._telemetry.turn(caller, hosted.agent.name, first):
            transcript = await self._transcripts.resolve(request.transcript)
            on_text = heartbeat.stream if request.stream else None
            reply = await self._step(request, hosted, transcript, on_text)
        ref, said, catalog = None, reply.said, self._catalog
        if said.kind == "answer" and not request.chat:
            self._transcripts.forget()
        elif not isinstance(said, Overflow) and said.message:
            ref = self._transcripts.keep(said.message)
        reply = replace(
            reply,
            ref=ref,
            policy=hosted.policy(catalog.indexed, catalog.metered) if first else None,
            trace=caller.get("trace") if first else None,
            misplaced=request.execution not in ("", activity.info().workflow_run_id),
        )
        return dump(reply)

    async def _step(
        self,
        request: ModelRequest,
        hosted: HostedAgent,
        transcript: list[Message],
        on_text: Callable[[str], None] | None,
    ) -> ModelReply:
        place = _place_in_chain(request, hosted)
        endpoint, closing = hosted.endpoints[place], request.closing
        hidden = await hosted.toolbox.hidden_from(context_for(request.caller))
        if not request.stored:
            hidden |= {names.READ_RESULT}
        messages = [*transcript, note(CLOSING)] if closing else transcript
        tools = [] if closing else hosted.offer(endpoint, hidden)
        try:
            completion, usage = await self._complete(
                request, hosted, endpoint, messages, tools, on_text
            )
        except ModelError as error:
            return ModelReply(_explained(error), NOTHING_SPENT, model=place)
        if closing:
            completion.calls = []
        said = await interpret(completion, endpoint.origin, hosted, hidden, transcript)
        window = endpoint.facts.context_window
        crowded = bool(window and completion.input_tokens > window * CROWDED)
        return ModelReply(said, usage, model=place, crowded=crowded)

    async def _complete(
        self,
        request: ModelRequest,
        hosted: HostedAgent,
        endpoint: Endpoint,
        messages: list[Message],
        tools: list[orjson.Fragment],
        on_text: Callable[[str], None] | None = None,
    ) -> tuple[Completion, Spend]:
        """Raises ModelError only for what the run can act on. The rest fails the activity."""
        info, name = activity.info(), endpoint.model.name
        key = model_key(request, info.activity_id)
        try:
            with self._telemetry.call("model", name, request.caller) as record:
                completion = await endpoint.complete(
                    hosted.instructions, messages, tools, key, on_text
                )
                usage: Spend = {
                    "input_tokens": completion.input_tokens,
                    "output_tokens": completion.output_tokens,
                    "cost_usd": endpoint.facts.cost(completion),
                }
                record.update(usage, outcome="ok", result=completion.text, server=endpoint.host)
                record["calls"] = [clip(call["name"], 80) for call in completion.calls[:20]]
        except ModelError as error:
            if error.kind not in ("fatal", "unavailable", "timeout"):
                raise
            # Each slow attempt may be billed in full, so these are bounded by time as well.
            waited = (
                info.attempt * seconds(endpoint.model.timeout) if error.kind == "timeout" else 0
            )
            raise ApplicationError(
                f"Model {name}: {error}",
                type="ModelRejected" if error.kind == "fatal" else names.MODEL_UNAVAILABLE,
                non_retryable=error.kind == "fatal" or (request.outage and waited > LONGEST_WAIT),
                next_retry_delay=_delay(request, hosted, error.retry_after),
                category=ApplicationErrorCategory.BENIGN,  # It is logged already.
            ) from None
        return completion, usage

    @activity.defn(name=names.SHRINK)
    async def shrink(self, given: Any) -> Any:
        request = parsing.model_request(given)
        store, scope, limit = self._catalog.store, request.caller["scope"], request.shrink_to
        shrunk: Shrunk = {"transcript": [], "usage": None}
        with Heartbeat():
            transcript = list(await self._transcripts.resolve(request.transcript))
            slots = asyncio.Semaphore(16)

            async def keep(text: str, untrusted: bool = False) -> str | None:
                async with slots:
                    return await results.try_to_store(store, scope, text, untrusted, STORE_SECONDS)

            async def stub(index: int) -> None:
                result = transcript[index]
                assert result["role"] == "tool"
                stored_id = result.get("stored") or await keep(
                    result["content"], "untrusted" in result
                )
                transcript[index] = shrinking.stub(result, stored_id)

            await asyncio.gather(*map(stub, shrinking.results_to_stub(transcript, limit)))
            if cut := shrinking.cut_for_summary(transcript, limit):
                archive_id = await keep(_readable(transcript[:cut]))
                summary, shrunk["usage"] = await self._summarise(request, transcript[:cut])
                transcript = shrinking.summarised(transcript, cut, summary, archive_id, limit)
        shrunk["transcript"] = transcript
        return shrunk

    async def _summarise(
        self, request: ModelRequest, old: list[Message]
    ) -> tuple[str, Spend | None]:
        hosted = self._catalog.find(request.caller.get("agent"))
        endpoint = hosted.endpoints[_place_in_chain(request, hosted)]
        for _ in range(SUMMARY_TRIES):
            messages = [*old, note(shrinking.SUMMARY_REQUEST)]
            try:
                completion, usage = await self._complete(request, hosted, endpoint, messages, [])
            except ModelError:
                old = shrinking.second_half(old)
            else:
                return wellformed(completion.text) or "(No summary.)", usage
        return "(The earlier messages were too long to summarise.)", None


def _place_in_chain(request: ModelRequest, hosted: HostedAgent) -> int:
    """In an outage each attempt tries the next model. The one that answers serves the turn."""
    moved = activity.info().attempt if request.outage else 0
    return (request.model + moved) % len(hosted.endpoints)


def _delay(
    request: ModelRequest, hosted: HostedAgent, retry_after: float | None
) -> timedelta | None:
    """Retry-After may lengthen the back-off, but not use the attempts up faster."""
    attempt = activity.info().attempt
    if not retry_after:
        return None
    if len(hosted.endpoints) > 1:  # Waiting long is what a fallback is there to avoid.
        retry_after = min(retry_after, 15 if request.outage else 5)
    return timedelta(seconds=max(retry_after, min(2 ** (attempt - 1), 15)))


def _explained(error: ModelError) -> Said:
    if error.kind == "refused":
        return Final("refused", {"role": "assistant", "content": str(error)})
    if error.kind == "overflow":
        return Overflow(str(error))
    return Mistake(f"the provider rejected the model's tool call. {error}")


def _readable(messages: list[Message]) -> str:
    return "\n".join(
        f"{call['name']} {call['arguments']} gave: {message['content']}"
        if call
        else f"{message['role']}: {message['content']}"
        for message, call in with_calls(messages)
        if call or message["content"]
    )
