"""The tools of a simulated run, and what their code really did. No reset undoes that."""

from dataclasses import dataclass, field

from onceward.core.messages import observation
from onceward.core.plans import Write
from onceward.core.risks import Risk

KINDS = {
    "once": {},
    "once_reconciled": {"reconciles": True},
    "idempotent": {"idempotent": True},
    "idempotent_reconciled": {"idempotent": True, "reconciles": True},
    "repeatable": {"repeatable": True},
    "repeatable_reconciled": {"repeatable": True, "reconciles": True},
}
TOOLS = [*KINDS, *(f"gated_{kind}" for kind in KINDS)]
TIMEOUT = 30.0
# A request that left just before its deadline takes this long to commit.
IN_TRANSIT = 2.5


def write(tool="once", order=0, words=0):
    """Calls that differ only in their words are one business effect, and are not identical."""
    return Write(
        tool=tool,
        arguments={"order": order, "words": words},
        fingerprint=f"{tool}/{order}/{words}",
        approval=Risk("always") if tool.startswith("gated_") else None,
        timeout=TIMEOUT,
        **KINDS[tool.removeprefix("gated_")],
    )


@dataclass(eq=False)
class Deed:
    """One effect that may come about. An idempotent service makes one of all under a key."""

    receipt: str
    plan: Write
    key: str
    began: float
    attempts: list = field(default_factory=list)
    warned: float = -1  # When a person was last shown "may duplicate" for it, and approved.

    @property
    def has_landed(self):
        return any(attempt.has_landed for attempt in self.attempts)

    @property
    def is_live(self):
        return any(attempt.is_live for attempt in self.attempts)

    @property
    def business(self):
        return self.plan.tool, self.plan.arguments["order"]

    def result(self):
        return observation("ok", self.receipt)


@dataclass(eq=False)
class Attempt:
    deed: Deed
    began: float
    may_land: bool = True
    has_landed: bool = False
    is_stuck: bool = False  # Its code outlives its deadline.

    @property
    def is_live(self):
        return self.has_landed or self.may_land

    def end(self, lands):
        self.has_landed |= lands and self.may_land
        self.may_land = self.is_stuck = False


class Outside:
    def __init__(self):
        self.now = 0.0
        self.deeds = []
        self.attempts = {}  # By worker: each has its own.

    def tick(self):
        """A time that names one event."""
        self.now += 0.001
        return self.now

    def deed(self, plan, key):
        for deed in self.deeds:
            if deed.key == key and plan.idempotent:
                return deed
        self.deeds.append(Deed(f"receipt-{len(self.deeds)}", plan, key, self.tick()))
        return self.deeds[-1]

    def begin(self, receipt):
        [deed] = [deed for deed in self.deeds if deed.receipt == receipt]
        worker = f"worker-{len(self.attempts)}"
        self.attempts[worker] = Attempt(deed, self.tick())
        deed.attempts.append(self.attempts[worker])
        return worker

    def pending(self):
        return [attempt for attempt in self.attempts.values() if attempt.may_land]

    def wait_until(self, time, chance):
        self.now = max(self.now, time)
        for attempt in self.pending():
            if not attempt.is_stuck and attempt.began + TIMEOUT + IN_TRANSIT < self.now:
                attempt.end(lands=chance.random() < 0.3)

    def find(self, key):
        landed = [deed for deed in self.deeds if deed.key == key and deed.has_landed]
        return landed[-1] if landed else None
