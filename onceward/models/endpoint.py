"""One model at one server, reached through the `openai` SDK."""

import asyncio
import json
import logging
import os
from collections.abc import Callable
from urllib.parse import urlsplit

import aiohttp
import httpx2
import openai
import orjson
from pydantic import HttpUrl

from onceward.core.durations import seconds
from onceward.core.errors import UsageError
from onceward.core.messages import Message
from onceward.core.text import Json, digest, explain
from onceward.models import chat, responses
from onceward.models.completion import Completion
from onceward.models.errors import ModelError, classify
from onceward.models.model import Model
from onceward.models.prices import ModelFacts
from onceward.runtime import redaction

logger = logging.getLogger("onceward")

OPENAI_URL = "https://api.openai.com/v1"
FIRST_PARTY_HOSTS = (".openai.com", ".azure.com", ".azure.us")
CAP_NAMES = ("max_output_tokens", "max_completion_tokens", "max_tokens")
# For estimates. Prose takes about four, so a budget errs on the safe side.
BYTES_PER_TOKEN = 3
MAX_STREAM_CHARACTERS = 100_000_000


def is_first_party(base_url: str) -> bool:
    return (urlsplit(base_url).hostname or "").endswith(FIRST_PARTY_HOSTS)


def connection_pool() -> httpx2.AsyncClient:
    """One for all of a worker's models, large enough never to be what a run waits for."""
    limits = httpx2.Limits(max_connections=10_000, max_keepalive_connections=1000)
    return openai.DefaultAioHttpClient(limits=limits)


def _connect(model: Model, pool: httpx2.AsyncClient) -> openai.AsyncOpenAI:
    if model.client:
        return model.client.with_options(max_retries=0)
    usual_url = os.environ.get("OPENAI_BASE_URL", "").strip() or OPENAI_URL
    url = model.base_url or usual_url
    for source, given in (("OPENAI_BASE_URL", usual_url), ("base_url", url)):
        try:
            HttpUrl(given)
        except ValueError as error:
            raise UsageError(f"{source} is wrong: {explain(error)}") from None
    # OPENAI_API_KEY goes only to the server that it was set for.
    is_usual = urlsplit(url).netloc == urlsplit(usual_url).netloc
    variable = model.api_key_env or ("OPENAI_API_KEY" if is_usual else None)
    key = os.environ.get(variable, "").strip() if variable else ""
    if not key and (model.api_key_env or is_first_party(url)):
        advice = f"Set {variable}" if variable else "Give its Model an api_key_env"
        other = "" if model.api_key_env else ", or set OPENAI_BASE_URL to a server that needs none"
        raise UsageError(f"No API key for the model {model.name}. {advice}{other}.")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} holds a character that cannot be part of an API key.")
    return openai.AsyncOpenAI(
        base_url=url,
        api_key=key or "none",
        max_retries=0,  # Temporal retries.
        timeout=httpx2.Timeout(None, connect=10),
        http_client=pool,
    )


class Endpoint:
    def __init__(self, model: Model, pool: httpx2.AsyncClient) -> None:
        self.model = model
        self._client = _connect(model, pool)
        redaction.remember(self._client.api_key)
        url = str(self._client.base_url)
        self.host = self._client.base_url.host
        self.api = model.api or ("responses" if is_first_party(url) else "chat")
        self.format = responses if self.api == "responses" else chat
        self.origin = digest(url, self.api, model.name, length=8)
        self.facts = ModelFacts(model, url)
        self._settings = dict(model.settings)
        if model.max_output_tokens:
            chat_name = "max_completion_tokens" if is_first_party(url) else "max_tokens"
            name = "max_output_tokens" if self.api == "responses" else chat_name
            self._settings[name] = model.max_output_tokens
        self.cap: int | None = next(filter(None, map(self._settings.get, CAP_NAMES)), None)
        self._warned = False

    async def complete(
        self,
        instructions: str,
        messages: list[Message],
        tools: list[orjson.Fragment],
        key: str,
        on_text: Callable[[str], None] | None = None,
    ) -> Completion:
        """One request, streamed if there is an `on_text`. Raises ModelError."""
        origin = self.origin if self.model.echo_reasoning else None
        body = self.format.request(instructions, messages, origin, on_text is not None)
        body |= {"model": self.model.name, "tools": tools or None, **self._settings}
        if not tools:
            body["tool_choice"] = body["parallel_tool_calls"] = None
        content = orjson.dumps({name: value for name, value in body.items() if value is not None})
        try:
            reply = await self._send(content, key, on_text)
        except ModelError as error:
            if "Encrypted content is not supported" not in str(error) or not body.get("include"):
                raise
            self._settings["include"] = None  # The model does not reason.
            return await self.complete(instructions, messages, tools, key, on_text)
        reply.cut |= bool(self.cap and reply.output_tokens == self.cap)
        self._fill_in_usage(reply, len(content))
        return reply

    async def _send(
        self, content: bytes, key: str, on_text: Callable[[str], None] | None
    ) -> Completion:
        limit = seconds(self.model.timeout)
        try:
            async with asyncio.timeout(limit):
                response = await self._client.post(
                    self.format.PATH,
                    cast_to=httpx2.Response,
                    content=content,
                    options={"headers": {"Idempotency-Key": key}},
                    stream=on_text is not None,
                )
                try:
                    return await self._read(response, on_text)
                finally:
                    await response.aclose()
        except openai.APIStatusError as error:
            raise classify(error.status_code, error.body, error.response.headers) from None
        except TimeoutError:
            raise ModelError("timeout", f"no reply from {self.host} in {limit:g} s") from None
        except (openai.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError) as error:
            cause = redaction.describe(error.__cause__ or error)
            raise ModelError("unavailable", f"cannot reach {self.host}: {cause}") from None
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            problem = f"{self.host} did not send a model's reply; check the base URL"
            raise ModelError("unavailable", f"{problem} ({redaction.describe(error)})") from None

    async def _read(
        self, response: httpx2.Response, on_text: Callable[[str], None] | None
    ) -> Completion:
        reader: chat.Reader | responses.Reader = self.format.Reader()
        if "text/event-stream" not in response.headers.get("content-type", ""):
            return reader.read_body(json.loads(await response.aread()))
        received = 0
        async for event in httpx2.EventSource(response, max_event_size=MAX_STREAM_CHARACTERS):
            if event.data.strip() == "[DONE]":
                return reader.finish(ended=True)
            if (received := received + len(event.data)) > MAX_STREAM_CHARACTERS:
                raise ModelError("malformed", "the reply was too long")
            if event.data.strip():
                chunk: Json = json.loads(event.data)
                if event.event == "error":
                    raise classify(200, chunk)
                if (text := reader.feed(chunk)) and on_text:
                    on_text(text)
        return reader.finish(ended=False)

    def _fill_in_usage(self, reply: Completion, request_bytes: int) -> None:
        if 0 < reply.input_tokens < request_bytes // 40 - 250 and not self._warned:
            self._warned = True
            logger.warning(
                "%s counted %d tokens in a prompt of %d bytes, so it may be dropping the start. "
                "Raise the server's context length, and set Model(context_window=...).",
                *(self.host, reply.input_tokens, request_bytes),
            )
        reply.input_tokens = reply.input_tokens or request_bytes // BYTES_PER_TOKEN
        if not reply.output_tokens:
            written = json.dumps([reply.text, reply.calls, reply.extra])
            reply.output_tokens = len(written) // BYTES_PER_TOKEN
