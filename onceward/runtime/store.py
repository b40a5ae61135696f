"""Where results that are too large for a history are kept."""

import asyncio
import hashlib
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec

from onceward.core import names
from onceward.core.errors import RetryableError, UsageError
from onceward.runtime import redaction

if TYPE_CHECKING:
    from obstore.store import ObjectStore

UNTRUSTED_SUFFIX = "u"


class Store:
    """Objects are Temporal payloads, so that the client's codec encrypts them too."""

    def __init__(self, url: str, codec: PayloadCodec | None) -> None:
        self._url, self._codec = url, codec
        if "://" in url:
            try:
                _ = self._objects
            except Exception as error:
                reason = redaction.describe(error).splitlines()[0]
                raise UsageError(f"ONCEWARD_STORE is wrong: {reason}") from None

    @cached_property
    def _objects(self) -> "ObjectStore":
        from obstore.store import LocalStore, from_url

        if self._url.startswith("file://"):
            return LocalStore.from_url(self._url, mkdir=True)
        if "://" in self._url:
            return from_url(self._url)
        folder = Path(self._url).expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return LocalStore(folder)

    async def put(self, conversation: str, text: str, untrusted: bool = False) -> str:
        """The id comes from the content, so a retry writes the same object."""
        data = text.encode()
        hashed = await asyncio.to_thread(hashlib.sha256, conversation.encode() + data)
        stored_id = hashed.hexdigest()[:14] + UNTRUSTED_SUFFIX * untrusted
        payload = Payload(metadata={"encoding": b"text/plain"}, data=data)
        if self._codec:
            [payload] = await self._codec.encode([payload])
        await self._objects.put_async(f"{conversation}/{stored_id}", payload.SerializeToString())
        return stored_id

    async def get(self, conversation: str, stored_id: str) -> str:
        """Raises FileNotFoundError."""
        found = await self._objects.get_async(f"{conversation}/{stored_id}")
        payload = Payload.FromString(bytes(await found.bytes_async()))
        if self._codec:
            [payload] = await self._codec.decode([payload])
        if payload.metadata["encoding"] == names.ENCRYPTED:
            raise RetryableError("No key in ONCEWARD_ENCRYPTION_KEYS opens this stored result.")
        return payload.data.decode()
