"""Telling people that a call is waiting for them."""

from collections.abc import Awaitable, Callable

import httpx2

from onceward.core.errors import UsageError
from onceward.core.text import Json, clip, show
from onceward.core.wire import Waiting
from onceward.runtime import redaction

SLACK_SECTION_LIMIT = 3000


def slack_message(call: Waiting) -> Json:
    """All of it is plain text, so a model cannot mention, link or format anything."""

    def escape(text: str) -> str:
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    arguments = escape(show(call["arguments"]))
    if len(arguments) > SLACK_SECTION_LIMIT:
        arguments = "The arguments are too long to show. Read them with: onceward approvals"
    user = f" for {show(call['user'])}" if call["user"] else ""
    sections = [
        escape(f"{call['tool']} is waiting for approval{user}. {call['reason']}"),
        arguments,
        f"Expires {call['deadline']}.\nonceward approve {call['id']}\nonceward reject {call['id']}",
    ]
    sections = [clip(text, SLACK_SECTION_LIMIT) for text in sections]
    return {
        "text": "\n".join(sections),
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
        "blocks": [
            {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
            for text in sections
        ],
    }


def webhook(url: str) -> Callable[[Waiting], Awaitable[None]]:
    """A notifier that posts to a Slack-style incoming webhook."""
    if not url.startswith(("http://", "https://")):
        raise UsageError("A webhook needs an http or https URL.")
    redaction.remember(url)

    async def post(call: Waiting) -> None:
        async with httpx2.AsyncClient(timeout=10) as client:
            response = await client.post(url, json=slack_message(call))
        if not response.is_success:
            raise RuntimeError(f"the webhook answered {response.status_code}")

    return post
