"""Reading a completion: what kind of reply it is, what joins the transcript, what would run."""

import json
import re
from dataclasses import replace

from pydantic import BaseModel

from onceward.activities.catalog import HostedAgent
from onceward.activities.planning import refused
from onceward.core import sizes, urls
from onceward.core.messages import AssistantMessage, Call, Message
from onceward.core.payloads import Calls, Final, Mistake, Said
from onceward.core.plans import Invalid, Plan
from onceward.core.records import dump
from onceward.core.text import clip, digest, explain, parse_object, size_of, wellformed
from onceward.models.completion import Completion
from onceward.toolkit.toolbox import provider_safe

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
TOO_LARGE = (
    f"the reply was too large. Keep it under {sizes.REPLY:,} bytes and "
    f"{sizes.CALLS_PER_REPLY} tool calls."
)


async def interpret(
    completion: Completion,
    origin: str,
    hosted: HostedAgent,
    hidden: frozenset[str],
    transcript: list[Message],
) -> Said:
    message = _message(completion, origin)
    if size_of(message) > sizes.REPLY or len(completion.calls) > sizes.CALLS_PER_REPLY:
        return Mistake(TOO_LARGE)
    if completion.refusal:
        return Final("refused", message)
    if calls := message.get("calls"):
        _make_ids_unique(calls, transcript)
        plans = [await _plan(call, completion.cut, hosted, hidden, transcript) for call in calls]
        if size_of(dump(tuple(plans))) > 2 * sizes.REPLY + 200_000:
            return Mistake(TOO_LARGE)
        return Calls(message, tuple(plans))
    if not message["content"].strip():
        cause = " and used up its output limit" if completion.cut else ""
        problem = f"the model's reply was empty{cause}. Answer briefly, or call a tool."
        return Mistake(problem)
    if completion.cut:
        return Final("cut", message)
    if hosted.agent.output and (mismatch := _tidy_output(message, hosted.agent.output)):
        return Mistake(mismatch, message)
    return Final("answer", message)


def _message(completion: Completion, origin: str) -> AssistantMessage:
    message: AssistantMessage = {
        "role": "assistant",
        "content": completion.refusal or completion.text,
    }
    if not completion.refusal:
        if completion.calls:
            message["calls"] = completion.calls
        if completion.extra:
            message["extra"] = completion.extra
        if completion.extra or any("extra" in call for call in completion.calls):
            message["origin"] = origin
    text = json.dumps(message, ensure_ascii=False)
    return message if text.isascii() else json.loads(wellformed(text))


def _make_ids_unique(calls: list[Call], transcript: list[Message]) -> None:
    """Providers send blank and reused ids, and then refuse them in a request."""
    used = {call["id"] for message in transcript if "calls" in message for call in message["calls"]}
    for call in calls:
        while not call["id"].strip() or call["id"] in used:
            call["id"] = digest(call["id"], len(used), length=9)  # The form that Mistral demands.
        used.add(call["id"])


async def _plan(
    call: Call, cut: bool, hosted: HostedAgent, hidden: frozenset[str], transcript: list[Message]
) -> Plan:
    """Also repairs the call, which providers refuse back with a bad name or bad JSON."""
    name, written = call["name"], call["arguments"]
    tool = hosted.toolbox.find(name)
    call["name"] = provider_safe(name)
    raw, problem = {}, None
    if written.strip() in ("", "null"):
        call["arguments"] = "{}"
    else:
        try:
            raw = parse_object(written)
        except ValueError as error:
            call["arguments"] = "{}"
            problem = f"the arguments are not a valid JSON object: {explain(error)}"
    if cut:
        problem = "your reply was cut off at the output limit, so no call ran. Send less at once."
    if tool is None or tool.name in hidden:
        offered = [alias for alias, t in hosted.toolbox.by_alias.items() if t.name not in hidden]
        known = ", ".join(offered) or "none"
        return refused(name, f"unknown tool {clip(name, 80)}. Available tools: {known}", written)
    if problem:
        return refused(tool.name, problem, written)
    plan = await hosted.plan(tool, raw)
    if tool.url_argument and not isinstance(plan, Invalid):
        url = str(plan.arguments.get(tool.url_argument))
        return replace(plan, unseen_url=not urls.was_seen(url, hosted.instructions, transcript))
    return plan


def _tidy_output(message: AssistantMessage, output: type[BaseModel]) -> str | None:
    """Leave only the JSON in a structured answer, or say what is wrong with it."""
    fenced = _FENCED.search(message["content"])
    text = message["content"].strip()
    if fenced and not text.startswith("{"):
        text = fenced[1].strip()
    try:
        output.model_validate_json(text)
    except Exception as error:  # A user's validator may raise anything.
        return f"the answer does not match the schema. Send only the JSON. {explain(error)}"
    message["content"] = text
    return None
