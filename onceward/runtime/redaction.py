"""Keeping credentials out of error text, which ends up in histories, logs and prompts."""

import os
import re
from collections.abc import Mapping

from onceward.core.text import wellformed

HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(
    r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|WEBHOOK|AUTHORIZATION|COOKIE", re.IGNORECASE
)
_SECRET_PLACE = re.compile(
    r"(?<=://)[^/\s@]{1,500}(?=@)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?:(?<=key=)|(?<=token=)|(?<=secret=)|(?<=password=))[^\s&'\"]{6,}",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 8
_known: set[str] = set()


def remember(secret: str) -> None:
    """For a secret that no telling variable name gives away."""
    _known.add(secret)


def remember_named(values: Mapping[str, str]) -> None:
    """For headers and variables that are handed to another program."""
    _known.update(
        value.split()[-1]
        for name, value in values.items()
        if value.strip() and _SECRET_NAME.search(name)
    )


def redact(text: str) -> str:
    secrets = _known | {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return wellformed(_SECRET_PLACE.sub(HIDDEN, text))


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return redact(f"{type(error).__name__}: {error}".removesuffix(": "))[:2000]
