import asyncio

from tests.chaos.outages import OUTAGES
from tests.chaos.run import chaos


def test_a_short_chaos_breaks_no_invariant(tmp_path):
    counts, broken = asyncio.run(chaos(seed=1, runs=40, faults=len(OUTAGES), folder=tmp_path))
    assert broken == []
    # Only what timing cannot prevent: the rarer paths are for the full size to show.
    assert all(counts[name] for name in [*OUTAGES, "refunds", "resets", "continued executions"])
