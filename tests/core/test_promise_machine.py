"""The promise, checked after every step of simulated runs to which everything happens.

For a longer hunt with new seeds: `PROMISE_EXAMPLES=5000 pytest --timeout 0` with this file.
"""

import os
from collections import Counter

from hypothesis import HealthCheck, Phase, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tests.core.outside import KINDS, TOOLS
from tests.core.simulation import Simulation

HUNT = int(os.environ.get("PROMISE_EXAMPLES", 0))
DEEP_PATHS = [
    "crashed before the claim",
    "crashed before the effect",
    "crashed after the effect",
    "stuck code landed late",
    "ran again after a look-up",
    "reported after a cancel",
    "edited",
    "asked again",
    "terminated in mid-write",
    "reset in mid-write",
    "reset again during a rewind",
    "continued as new during a rewind",
    "got a recorded result",
    "a suspicion was found",
    "a suspicion was refuted",
    "a suspicion was unsettled",
    "a sub-agent's write was lost",
    "a sub-agent outlived a reset",
    "a duplicate was approved",
    "a second effect was meant",
    "approved in spite of an unmatched write",
    "approved in spite of a refusal",
    "approved in spite of a cancel",
    "approved in spite of an unreadable branch",
    "ran unasked after a rewind",
    "told of an unmatched write",
]
steps = st.integers(0, 24)


class Promise(RuleBasedStateMachine):
    """Each rule lets the run work for some steps, and then does something to it."""

    def __init__(self, reached):
        super().__init__()
        self.reached, self.simulation = reached, None

    @initialize(chance=st.randoms(use_true_random=True))
    def start(self, chance):
        # Few tools, so that calls collide; and mostly ungated, so that only the journal asks.
        tools = chance.sample([*KINDS, *TOOLS], chance.randint(1, 2))
        self.simulation = Simulation(tools, chance.choice([0.1, 0.5, 1.5]), chance, self.reached)

    def after(self, steps):
        self.simulation.work(steps)
        return self.simulation

    @rule(steps=steps)
    def send(self, steps):
        self.after(steps).send()

    @rule(steps=steps)
    def land_late(self, steps):
        self.after(steps).land_late()

    @rule(steps=steps)
    def cancel(self, steps):
        self.after(steps).cancel()

    @rule(steps=steps, is_retry=st.booleans())
    def terminate(self, steps, is_retry):
        self.after(steps).terminate(is_retry and not self.simulation.run.cancelled)

    @rule(steps=steps)
    def continue_as_new(self, steps):
        self.after(steps).continue_as_new()

    @rule(steps=steps, is_reset=st.booleans())
    def lose_subagent(self, steps, is_reset):
        self.after(steps).lose_subagent(is_reset)

    @rule(steps=steps, back=st.integers(0, 3))
    def reset_a_little(self, steps, back):
        self.after(steps).reset(back)

    @rule(steps=steps, back=st.integers(4, 15))
    def reset_further(self, steps, back):
        self.after(steps).reset(back)

    @rule(steps=steps, back=st.integers(16, 200))
    def reset_to_anywhere(self, steps, back):
        self.after(steps).reset(back)

    @invariant()
    def nothing_is_lost(self):
        self.simulation.check()
        self.simulation.snapshot()

    def teardown(self):
        if self.simulation:
            note("\n".join(f"{n} {line}" for n, line in enumerate(self.simulation.story)))


def test_the_promise_holds_whatever_happens():
    reached = Counter()
    run_state_machine_as_test(
        lambda: Promise(reached),
        settings=settings(
            max_examples=HUNT or 150,
            stateful_step_count=20,
            derandomize=not HUNT,
            database=None,
            deadline=None,
            phases=[Phase.generate],  # Chance drives most of a run, so shrinking gains little.
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert {path: reached[path] for path in DEEP_PATHS if reached[path] < 3} == {}
