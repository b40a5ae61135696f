"""Users give a duration as seconds or as a timedelta."""

from datetime import timedelta

from onceward.core.errors import UsageError

Duration = float | timedelta
LONGEST = timedelta(days=36_500).total_seconds()


def seconds(duration: Duration, name: str = "A duration") -> float:
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not (isinstance(value, int | float) and 0 < value <= LONGEST):
        raise UsageError(f"{name} must be positive seconds or a timedelta, not {duration!r}.")
    return float(value)
