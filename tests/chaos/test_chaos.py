import asyncio

from tests.chaos.run import FAULTS, chaos


def test_a_short_chaos_breaks_no_invariant(tmp_path):
    counts, broken = asyncio.run(chaos(seed=1, runs=40, faults=len(FAULTS), folder=tmp_path))
    assert broken == []
    assert counts["once effects"] > 20 and sum(counts.get(name, 0) for name in FAULTS) >= len(
        FAULTS
    )
