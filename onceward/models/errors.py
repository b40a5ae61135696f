"""What a provider's error means for the run."""

import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from onceward.runtime.redaction import redact

Kind = Literal[
    "unavailable",  # Try again.
    "timeout",  # Try again, but fewer times.
    "fatal",  # No retry can help.
    "overflow",  # Shrink the transcript.
    "malformed",  # The model's own call was bad: tell it.
    "refused",
]

LONGEST_RETRY_AFTER = 3600.0
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum (context|prompt) length"
    r"|exceeds? (the )?(model's |available |maximum )*context|context (size|length|window) "
    r"(has been |is )?exceeded|(prompt|input) (is )?too long|input token count.{0,40}exceeds"
    r"|reduce the length of the messages|maximum model length|too large for model"
)
_MALFORMED = re.compile(
    r"tool_use_failed|output_parse_failed|json_validate_failed|malformed_function_call"
    r"|(failed to parse|error parsing) tool call"
)
_EMPTY_ACCOUNT = re.compile(r"insufficient[_ ](quota|balance|credits)|billing_|credit balance")
_FILTERED = re.compile(r"content_filter|content_policy_violation|invalid_prompt")
_OUR_MISTAKE = re.compile(r"invalid_|authentication|permission|not_found|unsupported_")
_PASSING = re.compile(r"rate_limit|overloaded|server_error")
_HINTS = {
    401: "The API key was refused.",
    402: "The account has no credit.",
    403: "The API key may not do this.",
    404: "Check the model's name and the base URL.",
}


class ModelError(Exception):
    def __init__(self, kind: Kind, message: str, retry_after: float | None = None) -> None:
        super().__init__(redact(message)[:1000])
        self.kind, self.retry_after = kind, retry_after


def classify(status: int, body: Any, headers: Mapping[str, str] | None = None) -> ModelError:
    """The body decides before the status, which may be 200."""
    if isinstance(body, list) and body:
        body = body[0]
    error = (body.get("error") or body) if isinstance(body, dict) else body
    if not isinstance(error, dict):
        error = {"message": error}
    message = str(error.get("message") or error.get("detail") or error)
    if isinstance(metadata := error.get("metadata"), dict) and "raw" in metadata:
        message += f": {metadata['raw']}"
    message = " ".join(message[:4000].split())
    codes = f"{error.get('code')} {error.get('type')}".lower()
    words = f"{codes} {message.lower()}"
    if status < 300:
        inner = [str(error.get(name)) for name in ("status_code", "code", "status")]
        guess = 400 if _OUR_MISTAKE.search(codes) and not _PASSING.search(codes) else 502
        status = next((int(code) for code in inner if re.fullmatch(r"[45]\d\d", code)), guess)
    if _MALFORMED.search(words):
        return ModelError("malformed", message)
    if status == 413 or (status != 429 and _OVERFLOW.search(words)):
        return ModelError("overflow", message)
    if _FILTERED.search(codes):
        return ModelError("refused", message)
    if _EMPTY_ACCOUNT.search(words):
        status = 402
    if status in (408, 409, 425, 429) or status >= 498:
        return ModelError("unavailable", f"HTTP {status}: {message}", _retry_after(headers or {}))
    return ModelError("fatal", f"{_HINTS.get(status, f'HTTP {status}:')} {message}")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    try:
        if "retry-after-ms" in headers:
            delay = float(headers["retry-after-ms"]) / 1000
        elif (value := headers.get("retry-after", ""))[:1].isdigit():
            delay = float(value)
        else:
            delay = parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return None
    return min(delay, LONGEST_RETRY_AFTER) if delay > 0 else None
