"""Size limits, in bytes of ASCII JSON.

Temporal refuses a payload over 2 MiB, and an oversized input hangs a run. The transcript, the
inbox and the journal travel in one payload, so their limits must add up to less.
"""

SAVED_STATE = 2_000_000
TRANSCRIPT = 900_000
MESSAGE = 200_000
INBOX = 400_000
PER_QUEUED = 250  # What a queued message takes beyond its text.
UNKNOWN_EFFECTS = 100_000
ABANDONED = 200_000
CONTEXT = 16_000
REPLY = 400_000
RESULT = 20_000
RESULTS_PER_REPLY = 400_000
STORED_RESULT = 256_000_000
# Short of Temporal's 50 MiB and 51,200 events, by what one reply can add.
HISTORY = 40_000_000
HISTORY_EVENTS = 40_000
CALLS_PER_REPLY = 500
NESTING = 64


def inline_limit(calls: int, transcript_limit: int) -> int:
    """How large a result may be before it is stored instead, among `calls` in one reply."""
    return max(800, min(RESULT, min(RESULTS_PER_REPLY, transcript_limit // 3) // calls))
