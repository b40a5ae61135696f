import asyncio
import threading

import pytest

from onceward import Agent, Limits, OncewardError, RunFailed, tool
from onceward.testing import call
from tests.models.wire import error, in_turn
from tests.support import handle, signal


def parrot(request):
    return "Heard " + "|".join(m["content"] for m in request["messages"] if m["role"] == "user")


def test_a_chat_keeps_its_conversation_until_it_is_ended(onceward):
    run = onceward.start(Agent("a", limits=Limits(max_steps=1)), "one", parrot, chat=True)
    assert run.result().answer == "Heard one"
    assert (run.status()["state"], run.status()["answer"]) == ("idle", "Heard one")
    for _ in range(2):
        signal(run, "message", {"text": "two", "id": "m2"})
    run.send("three")
    assert (run.result().status, run.result().answer) == ("answered", "Heard one|two|three")
    onceward.wait(run.run.end())
    assert onceward.wait(run.run.result()).usage.steps == 3


def test_an_idle_chat_closes_and_can_be_reopened(onceward):
    run = onceward.start(Agent("a", limits=Limits(idle_timeout=0.2)), "one", parrot, chat=True)
    assert onceward.wait(run.run.result()).answer == "Heard one"
    run.send("two")
    assert run.result().answer == "Heard one|two"
    said = [entry["text"] for entry in onceward.wait(run.run.audit()) if entry["type"] == "message"]
    assert said == ["one", "two"]


def test_messages_sent_in_mid_turn_are_answered_before_the_run_closes(onceward):
    release = threading.Event()

    async def slow(request):
        await asyncio.to_thread(release.wait, 20)
        return parrot(request)

    run = onceward.start(Agent("a"), "one", slow)
    signal(run, "message", "two")
    signal(run, "end")
    big = "x" * 150_000
    for _ in range(2):
        run.send(big)
    with pytest.raises(OncewardError, match="too many messages"):
        run.send(big)
    with pytest.raises(OncewardError, match="the limit is 200,000"):
        run.send(big * 2)
    release.set()
    assert onceward.wait(run.run.result()).answer == f"Heard one|two|{big}|{big}"


def test_no_message_is_lost_or_doubled_as_runs_close_and_reopen(onceward):
    run = onceward.start(Agent("a"), "start", parrot)

    async def sender(number):
        await asyncio.sleep(number * 0.04)
        for _ in range(2):
            sent = await run.run.send(f"m{number}", id=f"id{number}")
        return await sent.answer()

    async def everyone():
        return await asyncio.gather(*map(sender, range(12)))

    answers = onceward.wait(everyone())
    heard = onceward.wait(run.run.result()).answer.split("|")[1:]
    assert sorted(heard) == sorted(f"m{number}" for number in range(12))
    assert [result.answer.split("|")[-1] for result in answers] == [f"m{n}" for n in range(12)]


@pytest.mark.parametrize("chat", [False, True])
def test_a_message_sent_again_gets_its_own_first_answer(onceward, chat):
    run = onceward.start(Agent("a"), "0", parrot, chat=chat)
    answers = [onceward.wait(onceward.wait(run.run.send(n, id=n)).answer()).answer for n in "1212"]
    assert answers == ["Heard 0|1", "Heard 0|1|2"] * 2


def test_a_failed_run_goes_on_with_its_keys_and_unknown_effects(onceward):
    @tool(approval=False)
    def mail() -> None:
        raise OSError

    script = in_turn(call("mail"), error(401, "bad key"), call("mail"), "Done.")
    run = onceward.start(Agent("a", tools=[mail]), "Go.", script)
    with pytest.raises(RunFailed):
        run.result()
    assert onceward.wait(handle(run).describe()).status.name == "FAILED"
    run.send("Again.")
    assert "may duplicate" in run.reject()["reason"]
    assert len(run.result().unknown_effects) == 1
