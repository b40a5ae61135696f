"""Runs that the first release left in every state are finished by this one.

Each story is a conversation with `await s.upgrade()` in its middle: before it, the client and the
worker are the old release's. `Story.check_the_record` then checks its transcript and audit.
"""

import asyncio
import json
import re
import time
from datetime import datetime
from functools import partial

import pytest

from onceward import OncewardError
from onceward.testing import Raw, call
from tests.stored.upgrade import install, until, upgrade

RELEASE = "c81571a"
STORIES = {}


def story(function=None, **variants):
    if function is None:
        return partial(story, **variants)
    for name, values in variants.items():
        for value in values:
            STORIES[f"{function.__name__}-{value}"] = partial(function, **{name: value})
    if not variants:
        STORIES[function.__name__] = function
    return function


def write(s, tool, name, trouble=None):
    return call(tool, item=s.item(name, trouble))


def stalled(s, reply):
    """A reply that the old worker never gets, and a wait until it has asked for it."""
    asked = asyncio.Event()

    async def stall(_):
        asked.set()
        await s.world.passed[-1].wait()
        return reply

    return stall, partial(asyncio.wait_for, asked.wait(), 90)


@story
async def never_picked_up(s):
    await s.no_worker()
    await s.start(write(s, "mail", "a"), "Done.", user="u", context={"tenant": 1})
    await s.upgrade()
    await s.finish()
    assert s.landed() == {"a": "new"}


@story
async def in_a_model_call(s):
    reply, asked = stalled(s, write(s, "mail", "b"))
    await s.start(write(s, "mail", "a"), reply, "Done.")
    await asked()
    await s.upgrade()
    assert (await s.finish()).usage.steps == 3
    assert s.landed() == {"a": "old", "b": "new"}


@story
async def waiting(s):
    await s.start(write(s, "gated_mail", "a"), "Done.")
    [before] = await s.listed()
    await s.upgrade()
    assert await s.listed() == [before]
    [pending] = await s.pending()
    for field in ("id", "tool", "arguments", "deadline"):
        assert pending[field] == before[field]
    assert s.landed() == {}
    await s.cli("approve", before["id"], "--by", "ops")
    await s.finish()
    assert s.landed() == {"a": "new"}
    [entry] = [e for e in json.loads(await s.cli("audit", s.id, "--json")) if e["type"] == "tool"]
    assert [(d["id"], d["by"]) for d in entry["decisions"]] == [(before["id"], "ops")]


@story
async def several_waiting(s):
    await s.start([write(s, "gated_mail", name) for name in "abcd"], "Done.")
    a, b, c, d = (waiting["id"] for waiting in await s.listed(4))
    await s.tell("approve", d)  # Decided, but its turn comes only after the upgrade.
    await s.upgrade()
    assert {pending["id"] for pending in await s.pending(3)} == {a, b, c}
    await s.tell("reject", c, reason="Not this one.")
    await s.tell("approve", b, arguments={"item": s.item("edited")})
    await s.tell("approve", a)
    await s.finish()
    assert s.landed() == {"a": "new", "edited": "new", "d": "new"}
    assert "Not this one." in s.observations[2]


@story
async def approved_between_workers(s):
    await s.start(write(s, "gated_mail", "a"), "Done.")
    [before] = await s.listed()
    await s.no_worker()
    await s.raw.signal("approve", before["id"])
    await s.upgrade()
    await s.finish()
    assert s.landed() == {"a": "new"}


async def kill_during(s, tool, trouble):
    await s.last_moment()
    await s.start(write(s, tool, "a", trouble), "Done.")
    await s.held("a")
    await s.upgrade()


@story
async def once_in_flight(s):
    await kill_during(s, "brief_mail", "hangs")
    await s.finish(unknown=["a"])
    assert s.landed() == {"a": "old"}


@story
async def reconciled_in_flight(s):
    await kill_during(s, "brief_ticket", "hangs")
    await s.finish()
    assert s.landed() == {"a": "old"} and s.observations == [f"delivered {s.item('a')}"]


@story
async def reconciled_in_flight_and_lost(s):
    await kill_during(s, "brief_ticket", "never lands")
    await s.finish(unknown=None)
    # The release did not record where the attempt ran, so its code cannot be shown to have ended.
    assert len((await s.ask("status"))["unknown_effects"]) == 1 and s.landed() == {}


@story
async def idempotent_in_flight(s):
    await kill_during(s, "brief_pay", "hangs")
    await s.finish()
    assert s.landed().keys() == {"a"} and s.landed()["a"].endswith("old new")
    assert len(set(s.keys("a"))) == 1


@story(chat=[True, False])
async def unknown_then_the_same_tool(s, chat):
    await s.start(write(s, "mail", "a", "reply lost"), "First.", chat=chat)
    await s.status(lambda status: status["answer"])
    await s.upgrade()
    await s.send(write(s, "mail", "a"), "Done.")
    [pending] = await s.pending()
    assert "may duplicate" in pending["reason"]
    await s.tell("reject", pending["id"])
    await s.ask("end")
    await s.finish(unknown=["a"])
    assert s.landed() == {"a": "old"}


@story
async def unknown_idempotent_keeps_its_key(s):
    await s.start(write(s, "unretried_pay", "a", "reply lost"), "First.")
    assert len((await s.ask("result"))["unknown_effects"]) == 1
    await s.upgrade()
    await s.send(write(s, "unretried_pay", "a"), "Done.")
    await s.finish()
    assert s.landed() == {"a": "old new"} and len(set(s.keys("a"))) == 1


@story
async def idle_chat(s):
    await s.start(write(s, "pay", "a"), "First.", chat=True)
    await s.idle()
    await s.upgrade()
    assert (await s.idle())["answer"] == "First."
    async with s.approver(careful=False):
        await s.send(write(s, "pay", "a"), "Done.")
        assert (await asyncio.wait_for(s.run.answer(), 90)).answer == "Done."
    await s.ask("end")
    await s.finish()
    # A repeat that the user asked for must not be deduplicated away.
    assert s.landed() == {"a": "old new"} and len(set(s.keys("a"))) == 2


@story
async def queued_messages(s):
    await s.start(write(s, "gated_mail", "a"), "First.", chat=True)
    [before] = await s.pending()
    await s.send(write(s, "mail", "b"), "Second.", id="second")
    await s.send(write(s, "mail", "c"), "Done.")
    await s.upgrade()
    again = await s.ask("send", s.said[1], id="second")
    await s.tell("approve", before["id"])
    assert (await asyncio.wait_for(again.answer(), 90)).answer == "Second."
    await s.ask("end")
    await s.finish()
    assert s.landed() == {"a": "new", "b": "new", "c": "new"}


@story
async def closed(s):
    await s.start(write(s, "pay", "a"), "First.")
    first = await s.ask("result")
    await s.upgrade()
    result = await s.finish("First.")
    assert result.usage.input_tokens == first["usage"]["input_tokens"]
    async with s.approver(careful=False):
        await s.send(write(s, "pay", "a"), "Done.")
        assert (await s.finish()).usage.steps == 4
    assert s.landed() == {"a": "old new"} and len(set(s.keys("a"))) == 2


@story
async def failed(s):
    await s.start(write(s, "mail", "a"), Raw({"error": {"message": "no such key"}}, 401))
    with pytest.raises(OncewardError, match="no such key"):
        await s.ask("result")
    await s.upgrade()
    assert "no such key" in (await s.ask("status"))["error"]
    await s.send(write(s, "mail", "b"), "Done.")
    await s.finish()
    assert s.landed() == {"a": "old", "b": "new"}


@story
async def cancelled(s):
    await s.start(write(s, "mail", "a"), write(s, "gated_mail", "never"))
    await s.pending()
    await s.ask("cancel")
    await s.upgrade()
    await s.send(write(s, "mail", "b"), "Done.")
    await s.finish()
    assert s.landed() == {"a": "old", "b": "new"}


@story
async def terminated_in_a_write(s):
    await s.start(write(s, "patient_mail", "a", "hangs"))
    await s.held("a")
    await s.raw.terminate()
    await s.upgrade()
    assert (await s.ask("status"))["unknown_effects"] == [s.effect("a")]
    async with s.approver(careful=True):
        await s.send(write(s, "patient_mail", "a"), "Done.")
        await s.finish(unknown=["a"])
    assert s.landed() == {"a": "old"}


@story
async def reopened_by_the_old_client(s):
    await s.start(write(s, "mail", "a", "reply lost"), "First.")
    await s.ask("result")
    await s.send(write(s, "gated_mail", "b"), "Second.", id="second")
    [before] = await s.pending()
    await s.upgrade()
    await s.tell("approve", before["id"])
    await s.finish("Second.", unknown=["a"])
    await s.ask("send", s.said[1], id="second")  # Known already, so it must not run again.
    await s.send("Done.")
    await s.finish(unknown=["a"])
    assert s.landed() == {"a": "old", "b": "new"}


@story
async def continued_as_new(s):
    filler = [call("echo", text=str(n)) for n in range(13)]
    first = [write(s, "mail", "a", "reply lost"), *filler]
    await s.start(*first, write(s, "gated_mail", "b"), write(s, "mail", "c"), "Done.")
    [before] = await s.pending()
    started = (
        await anext(s.raw.fetch_history_events())
    ).workflow_execution_started_event_attributes
    assert started.continued_execution_run_id
    await s.upgrade()
    await s.tell("approve", before["id"])
    [pending] = await s.pending()
    assert "may duplicate" in pending["reason"]
    await s.tell("reject", pending["id"])
    assert (await s.finish(unknown=["a"])).usage.steps == 17
    assert s.landed() == {"a": "old", "b": "new"}


@story
async def stored_result(s):
    async def read(messages):
        stored_id = re.search(r'id="(\w+)"', messages[2]["content"])[1]
        return call("read_result", id=stored_id, offset=49_990)

    await s.start(call("echo", text="0123456789", times=5000), "First.")
    await s.ask("result")
    await s.upgrade()
    await s.send(read, "Done.")
    await s.finish()
    assert s.observations[1].startswith("0123456789.")


@story
async def rate_limited(s):
    async def next_slot(run):
        return datetime.fromisoformat(await until(partial(limited_until, run), "a rate limit"))

    async def limited_until(run):
        return (await run.status()).get("rate_limited_until")

    options = {"agent": "limited", "user": "busy"}
    await s.last_moment()
    await s.start(write(s, "pay", "a"), write(s, "pay", "b"), "First.", **options)
    before = await s.status(lambda status: "rate_limited_until" in status)
    slot = datetime.fromisoformat(before["rate_limited_until"])
    await s.upgrade()
    # The slot is a minute away, which is too long to wait for. On a slow machine it may have come.
    status = await s.ask("status")
    if time.time() < slot.timestamp():
        assert status["rate_limited_until"] == before["rate_limited_until"]
        other = await s.client.start(s.script([write(s, "pay", "c"), "."]), **options)
        assert await next_slot(other) > slot  # The user's bookings have survived.
        await other.cancel()
    await s.ask("cancel")
    assert s.landed() == {"a": "old"} or time.time() >= slot.timestamp()
    await s.send("Done.")
    await s.finish()


@story
async def subagent_waiting(s):
    request = s.script([write(s, "mail", "a", "reply lost"), write(s, "gated_mail", "b"), "Did."])
    await s.start(call("helper", request=request), write(s, "mail", "c"), "Done.")
    [before] = await s.listed()
    await s.pending()
    await s.upgrade()
    assert await s.listed() == [before] and (await s.pending())[0]["id"] == before["id"]
    await s.raw.signal("approve", before["id"])  # The parent passes it on.
    # The child's ledger comes back to the parent, with the unknown effect in it.
    status = await s.status(lambda now: any(c["tool"] == "mail" for c in now["pending"]))
    [pending] = [waiting for waiting in status["pending"] if waiting["tool"] == "mail"]
    assert "may duplicate" in pending["reason"]
    await s.tell("reject", pending["id"])
    await s.finish(unknown=["a"])
    assert s.landed() == {"a": "old", "b": "new"} and s.observations[0].startswith("Did.")


@story
async def subagent_in_a_model_call(s):
    reply, asked = stalled(s, write(s, "mail", "b"))
    request = s.script([write(s, "mail", "a"), reply, "Did."])
    await s.start(call("helper", request=request), write(s, "mail", "c"), "Done.")
    await asked()
    await s.upgrade()
    assert (await s.finish()).usage.steps == 6
    assert s.landed() == {"a": "old", "b": "new", "c": "new"} and s.observations[0] == "Did."


def one_of_each(s):
    return [write(s, tool, tool) for tool in ("mail", "ticket", "pay")]


def assert_each_effect_once(s):
    assert s.landed()["mail"] == s.landed()["ticket"] == "old"
    assert len(set(s.keys("pay"))) == 1


@story(task=[0, 1])
async def reset_before(s, task):
    await s.start(*one_of_each(s), "Done.")
    await s.ask("result")
    await s.reset(task)
    [before] = await s.pending()
    await s.upgrade()
    [pending] = await s.pending()
    assert pending["id"] == before["id"] and "may duplicate" in pending["reason"]
    async with s.approver(careful=True):
        await s.finish()
    assert_each_effect_once(s)
    assert s.landed()["pay"] == "old"


# The first task, the one that starts each write, one in mid-write, and the last.
@story(task=[0, 1, 2, 4, 7, -1])
async def reset_after(s, task):
    await s.start(*one_of_each(s), "Done.")
    await s.ask("result")
    await s.upgrade()
    await s.reset(task)
    async with s.approver(careful=True):
        await s.finish()
    assert_each_effect_once(s)


@story(task=[0, 1, 2])
async def reset_after_an_approval(s, task):
    """The reset delivers the old approval again, and that must not run the write again."""
    await s.start(write(s, "gated_mail", "a"), write(s, "gated_mail", "b"), "Done.")
    await s.tell("approve", (await s.pending())[0]["id"])
    await s.status(lambda status: s.item("b") in str(status["pending"]))
    await s.upgrade()
    await s.reset(task)
    async with s.approver(careful=True):
        await s.finish(unknown=None)
    assert s.landed()["a"] == "old" and len(s.keys("b")) <= 1


@story(task=[0, 1])
async def reset_after_reopening(s, task):
    """The execution starts from a state that the old client saved."""
    await s.start("First.")
    await s.ask("result")
    await s.send(*one_of_each(s), "Done.")
    await s.ask("result")
    await s.upgrade()
    await s.reset(task)
    async with s.approver(careful=True):
        await s.finish()
    assert_each_effect_once(s)


@pytest.fixture(scope="module")
def endings(onceward_portal, tmp_path_factory):
    old_code = install(RELEASE, tmp_path_factory.mktemp("release"))
    return onceward_portal.call(upgrade, old_code, tmp_path_factory.mktemp("upgrade"), STORIES)


def test_runs_of_the_first_release_are_finished_by_this_one(endings, subtests):
    """One test, so that pytest's workers do not each go through an upgrade."""
    for name, error in endings.items():
        with subtests.test(name):
            if error:
                raise error
