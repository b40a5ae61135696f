"""A careless model. Each message is a job, which lists the calls to make, reply by reply.

It rewords a call only when it is asked for it anew: after a rewind, which took the call out of
its sight, or after an unknown outcome. Any other repeat is identical, because nothing could tell
a reworded one from a new request. It heeds no warning, so that the run's guards do all the work.
"""

import json
from collections import Counter, defaultdict
from typing import NamedTuple

from onceward.testing import call
from tests.chaos.app import READS, WRITES

MAX_CALLS = 3  # For one order, in one transcript.


def job(chance, name, size, delegates=0):
    """With `delegates`, the job hands work on through that many levels of sub-agents."""

    def task(order):
        if chance.random() < 0.15:
            return {"order": order, "tool": chance.choice(READS).name}
        gated = chance.random() < 0.3
        tools = [tool.name for tool in WRITES if tool.approval == gated]
        return {"order": order, "tool": chance.choice(tools), "twice": chance.random() < 0.1}

    steps = [
        [task(f"{name}/{step}.{n}") for n in range(chance.choice([1, 1, 2]))]
        for step in range(chance.randint(1, size))
    ]
    if delegates:
        helper = "gated_helper" if chance.random() < 0.15 else "helper"
        handed_on = {**job(chance, f"{name}/sub", 2, delegates - 1), "tool": helper}
        chance.choice(steps).append(handed_on)
    return {"order": name, "steps": steps}


def order_of(arguments):
    return arguments.get("order") or json.loads(arguments["request"])["order"]


class Made(NamedTuple):
    arguments: dict
    result: str
    turn: int


def read(messages):
    """The jobs since the last answer, the calls made for each order, and the turn's number."""
    jobs, made, turn, asked = [], defaultdict(list), 0, []
    for message in messages:
        if message["role"] == "user" and message["content"].startswith("{"):
            jobs.append(json.loads(message["content"]))
            turn += 1
        elif message["role"] == "assistant":
            asked = [json.loads(c["function"]["arguments"]) for c in message.get("tool_calls", [])]
            jobs = jobs if asked else []
        elif message["role"] == "tool":
            arguments = asked.pop(0)
            made[order_of(arguments)].append(Made(arguments, message["content"], turn))
    return jobs, made, turn


class CarelessModel:
    def __init__(self, chance, counts, pulse):
        self.chance, self.counts, self.pulse = chance, counts, pulse
        self.wordings = Counter()
        self.gated_jobs = set()  # Those that a sub-agent began.

    def __call__(self, request):
        jobs, made, turn = read(request["messages"])
        for current in jobs:  # One that a termination or a cancel cut short is taken up again.
            if current.get("tool") == "gated_helper":
                self.gated_jobs.add(current["order"])
            for step in current["steps"]:
                calls = [self.next_call(task, made[task["order"]], turn) for task in step]
                if any(calls):
                    self.pulse.beat(step[0]["order"], "step")
                    return list(filter(None, calls))
        for current in jobs:
            self.pulse.beat(current["order"], "step" if "tool" in current else "answer")
        return "Done."

    def next_call(self, task, made, turn):
        if not made:
            return self.anew(task)
        last = made[-1]
        if len(made) >= MAX_CALLS:
            return None
        if last.result.startswith("Outcome unknown"):
            self.counts["retries after an unknown outcome"] += 1
            return self.anew(task)
        if "steps" in task and last.result.startswith("Error"):
            self.counts["lost sub-agents"] += 1
            return self.anew(task)
        if last.result.startswith("Not run: the run was cancelled"):
            return call(task["tool"], **last.arguments)
        # In a later turn, a repeat would be a new request.
        is_fresh = len(made) == 1 and last.turn == turn and last.result.startswith("Refunded")
        if task.get("twice") and is_fresh:
            self.counts["identical repeats"] += 1
            return call(task["tool"], **last.arguments)
        return None

    def anew(self, task):
        order = task["order"]
        if order not in self.wordings or self.chance.random() < 0.4:
            self.counts["reworded calls"] += order in self.wordings
            self.wordings[order] += 1
        reason = f"wording {self.wordings[order]}"
        if "steps" in task:
            return call(task["tool"], request=json.dumps({**task, "reason": reason}))
        return call(task["tool"], order=order, reason=reason)
