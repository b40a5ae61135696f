"""The per-user rate limit: a sliding window of booked start times."""

WINDOW = 60.0
# A call starts a moment after its slot. Without a margin, a late call and a punctual one could
# share a window. A call that is later than this books again.
MARGIN = 2.0


def book(slots: list[float], calls: int, per_minute: int, now: float) -> list[float]:
    """Add `calls` start times to `slots`, which stays sorted, and return them."""
    slots[:] = [slot for slot in slots if slot > now - WINDOW - MARGIN]
    for _ in range(calls):
        free_at = slots[-per_minute] + WINDOW + MARGIN if len(slots) >= per_minute else now
        slots.append(max(now, free_at, *slots[-1:]))
    return slots[len(slots) - calls :]
