"""Payload encryption with AES-256-GCM. The first key encrypts; any of them decrypts."""

import hashlib
import os
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverterWithEncodedAttributes,
    PayloadCodec,
)

from onceward.core.names import ENCRYPTED

KEY_ID = "encryption-key-id"
NONCE_BYTES = 12


class Encryption(PayloadCodec):
    def __init__(self, keys: Sequence[bytes]) -> None:
        self._ciphers = {hashlib.sha256(key).hexdigest()[:12].encode(): AESGCM(key) for key in keys}

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [self._seal(payload) for payload in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        # The `temporal` CLI and the web UI send plain JSON.
        return [self._open(p) if p.metadata.get("encoding") == ENCRYPTED else p for p in payloads]

    def _seal(self, payload: Payload) -> Payload:
        key_id, cipher = next(iter(self._ciphers.items()))
        nonce = os.urandom(NONCE_BYTES)
        data = nonce + cipher.encrypt(nonce, payload.SerializeToString(), None)
        return Payload(metadata={"encoding": ENCRYPTED, KEY_ID: key_id}, data=data)

    def _open(self, payload: Payload) -> Payload:
        key_id, data = payload.metadata.get(KEY_ID, b""), payload.data
        try:
            plain = self._ciphers[key_id].decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], None)
        except (KeyError, InvalidTag):
            # Whoever needs it refuses. Raising here would block a run on a failure's text.
            return payload
        return Payload.FromString(plain)


def encrypting(keys: Sequence[bytes]) -> DataConverter:
    return DataConverter(
        payload_codec=Encryption(keys),
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
    )
