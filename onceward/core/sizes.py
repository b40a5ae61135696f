"""Size limits, in bytes of ASCII JSON.

Temporal refuses a payload over 2 MiB, and an oversized input hangs a run. The transcript, the
inbox and the unknown effects travel in one payload, so their limits must add up to less.
"""

TRANSCRIPT = 900_000
MESSAGE = 200_000
INBOX = 400_000
UNKNOWN_EFFECTS = 100_000
CONTEXT = 16_000
REPLY = 400_000
RESULT = 20_000
RESULTS_PER_REPLY = 400_000
STORED_RESULT = 256_000_000
CALLS_PER_REPLY = 500
NESTING = 64


def inline_limit(calls: int, room: int) -> int:
    """How large a result may be before it is stored instead, among `calls` in one reply."""
    return max(800, min(RESULT, min(RESULTS_PER_REPLY, room // 3) // calls))
