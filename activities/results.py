"""Turning whatever a tool returns into a message of bounded size."""

import asyncio
import contextlib
import logging
import re
from itertools import islice
from typing import Annotated, Any

from pydantic import Field
from pydantic_core import to_json

from onceward.core import names, sizes
from onceward.core.errors import ToolError
from onceward.core.messages import ToolMessage, observation
from onceward.core.text import head, size_of, wellformed
from onceward.runtime import redaction
from onceward.runtime.store import Store
from onceward.toolkit.definition import Tool, ToolContext, tool

logger = logging.getLogger("onceward")

PREVIEW = 2000
MAX_MATCHES = 20


def as_text(value: Any) -> str:
    """Never raises: by now the tool has had its effect."""
    if isinstance(value, bytes | bytearray):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    if isinstance(value, str):
        return wellformed(str.__str__(value))
    with contextlib.suppress(Exception):
        return to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=str).decode()
    with contextlib.suppress(Exception):
        return wellformed(repr(value))
    return f"(The tool returned a {type(value).__name__} that cannot be shown.)"


async def try_to_store(
    store: Store, conversation: str, text: str, untrusted: bool, seconds: float
) -> str | None:
    """A broken store must neither run a tool again nor stop a run."""
    try:
        async with asyncio.timeout(seconds):
            return await store.put(conversation, text, untrusted)
    except Exception as error:
        logger.error("A result could not be stored: %s", redaction.describe(error))
        return None


async def as_message(
    text: str, store: Store, conversation: str, inline: int, untrusted: bool, seconds: float
) -> ToolMessage:
    if len(text) <= inline and size_of(text) <= inline:
        return observation("ok", text)
    preview = head(text, min(PREVIEW, inline - 250))
    intro = f"{preview}\n[That is the start of {len(text):,} characters."
    if len(text) > sizes.STORED_RESULT:
        intro += f" Only the first {sizes.STORED_RESULT:,} are kept."
    kept = text[: sizes.STORED_RESULT]
    if not (stored_id := await try_to_store(store, conversation, kept, untrusted, seconds)):
        start = head(text, inline - 200)
        return observation(
            "ok", f"{start}\n[The rest of {len(text):,} characters could not be stored.]"
        )
    pointer = f'Page or search the rest with {names.READ_RESULT}(id="{stored_id}").]'
    return {**observation("ok", f"{intro} {pointer}"), "stored": stored_id}


def reader_for(store: Store) -> Tool:
    @tool(name=names.READ_RESULT, effect="read")
    async def read_result(
        ctx: ToolContext,
        id: Annotated[str, Field(pattern=r"^[0-9a-z]{1,20}$")],
        offset: Annotated[int, Field(ge=0)] = 0,
        search: Annotated[str, Field(max_length=200)] | None = None,
    ) -> str:
        """Read a page of a stored tool result, or search it.

        Args:
            id: The id given in place of the result.
            offset: The character to start at.
            search: Text to find, in any case. Each match comes with its offset.
        """
        try:
            text = await store.get(ctx.conversation, id)
        except FileNotFoundError:
            raise ToolError(f"No result is stored under {id}; it may have been removed.") from None
        space = ctx.max_result_bytes - 150
        if search:
            return head(await asyncio.to_thread(_find, text, search, offset), space)
        page = head(text[offset : offset + space], space)
        end = offset + len(page)
        more = f"Go on with offset={end}." if end < len(text) else "That is the end."
        return f"{page}\n[Characters {offset} to {end} of {len(text)}. {more}]"

    return read_result


def _find(text: str, phrase: str, offset: int) -> str:
    matches = re.compile(re.escape(phrase), re.IGNORECASE).finditer(text, offset)
    lines = [
        f"[offset {match.start()}] {text[max(0, match.start() - 100) : match.end() + 200]}"
        for match in islice(matches, MAX_MATCHES)
    ]
    if len(lines) == MAX_MATCHES:
        lines.append("[There may be more: search again from a later offset.]")
    return "\n".join(lines) or "No match."
