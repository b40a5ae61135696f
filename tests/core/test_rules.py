import json
import random
import shlex

import pytest

from onceward.core import approvals, journal, rate, shrinking, sizes, state, text, urls
from onceward.core.messages import observation, with_calls

HOSTILE = "\x1b]0;x\x07\x9b2J\r\u202e\u200b\U000e0041`[a](http://b) <i> $(id)'\n"


def test_hostile_text_stays_text():
    assert json.loads(text.show({"a": HOSTILE})) == {"a": HOSTILE}
    for shown in (text.show(HOSTILE), text.one_line(HOSTILE), text.code_span(HOSTILE)):
        assert shown.isprintable()
    assert text.code_span(HOSTILE).count("`") == 2
    assert len(text.code_span("\u8a9e" * 500, 190).encode()) <= 190
    assert shlex.split(text.shell_word("a'b $(id); c")) == ["a'b $(id); c"]
    assert text.printable("caf\xe9 \u8a9e\n\tb") == "caf\xe9 \u8a9e\n\tb"


def test_details_never_show_part_of_a_call():
    call = {
        "id": "a1",
        "tool": "t",
        "reason": "r",
        "deadline": "d",
        "arguments": {"x": "y" * 30_000},
    }
    shown = approvals.markdown(call, "w")
    assert "too long to show" in shown and "yyy" not in shown and "approve a1" not in shown


@pytest.mark.parametrize(
    "bad", ["[]", '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', "[" * 9999]
)
def test_parse_object_refuses(bad):
    with pytest.raises(ValueError):
        text.parse_object(bad)


def test_what_is_carried_fits_a_payload():
    marks = {f"{n:016x}": 99_999 for n in range(max(journal.MAX_COUNTERS, journal.MAX_MARKS))}
    receipts = [("0" * 16, "0" * 36)] * state.REMEMBERED_MESSAGE_IDS
    counters_and_ids = 3 * text.size_of(marks) + text.size_of(receipts) + 2 * sizes.CONTEXT
    writes = 2 * sizes.UNKNOWN_EFFECTS + sizes.ABANDONED
    assert sizes.TRANSCRIPT + sizes.INBOX + writes + counters_and_ids < 2**21


@pytest.mark.parametrize("seed", range(20))
def test_no_minute_holds_more_calls_than_the_limit(seed):
    chance, slots, starts, now = random.Random(seed), [], [], 0.0
    for _ in range(100):
        now += chance.expovariate(1 / 8)
        booked = rate.book(slots, chance.randint(1, 7), 10, now)
        assert min(booked) >= now
        starts += [slot + chance.uniform(0, rate.MARGIN) for slot in booked]
    starts.sort()
    assert all(later - earlier >= 60 for earlier, later in zip(starts, starts[10:], strict=False))
    after_a_pause = slots[-1] + 63
    assert rate.book(slots, 11, 10, after_a_pause) == [after_a_pause] * 10 + [after_a_pause + 62]


def conversation(chance):
    messages = []
    for turn in range(chance.randint(1, 6)):
        messages.append({"role": "user", "content": f"request {turn}"})
        for step in range(chance.randint(1, 30)):
            calls = [
                {"id": f"{turn}.{step}.{n}", "name": "t", "arguments": "{}"}
                for n in range(chance.randint(1, 3))
            ]
            messages.append({"role": "assistant", "content": "", "calls": calls})
            messages += [
                observation("ok", call["id"] + ":" + "x" * chance.choice([5, 300, 3000]))
                for call in calls
            ]
        messages.append({"role": "assistant", "content": "answer"})
    return messages[:-1], f"request {turn}"


@pytest.mark.parametrize("seed", range(40))
def test_shrinking_fits_and_keeps_pairs_the_request_and_writes(seed):
    messages, request = conversation(random.Random(seed))
    messages[2].update(write=True, content="0.0.0: paid")
    room = 6000
    for index in shrinking.results_to_stub(messages, room):
        messages[index] = shrinking.stub(messages[index], "id")
    if cut := shrinking.cut_for_summary(messages, room):
        messages = shrinking.summarised(messages, cut, "s" * 9000, "archive", room)
    assert text.size_of(messages) <= room * 0.65
    assert {"role": "user", "content": request} in messages and "paid" in json.dumps(messages)
    answered = [(m, call) for m, call in with_calls(messages) if call]
    assert len(answered) == sum(len(m.get("calls", [])) for m in messages)
    assert all("stored" in m or m["content"].startswith(call["id"] + ":") for m, call in answered)
    roles = "".join(m["role"][0] for m in messages)
    assert roles[0] == "u" and "aa" not in roles and "uu" not in roles


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.1.1",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
        "192.0.0.192",
        "255.255.255.255",
        "::1",
        "::",
        "fe80::1",
        "fd00::1",
        "ff02::1",
        "::ffff:10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
    ],
)
def test_addresses_that_are_not_public(address):
    assert not urls.is_public(address)


def test_public_addresses():
    assert all(map(urls.is_public, ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34"]))


def test_a_url_is_seen_only_whole_and_from_outside():
    def result(arguments, content, **marks):
        asked = {
            "role": "assistant",
            "content": "",
            "calls": [{"id": "1", "name": "t", "arguments": arguments}],
        }
        return [asked, {**observation("ok", content), **marks}]

    url = "https://a.test/page?q=1"
    assert urls.was_seen(url, "", [{"role": "user", "content": f"Read {url}."}])
    assert urls.was_seen(url, "", result("{}", f"[link]({url})", untrusted=True))
    assert not urls.was_seen(url, "", result("{}", url + "23", untrusted=True))
    assert not urls.was_seen(url, "", result("{}", url))
    assert not urls.was_seen(url, "", result(json.dumps({"q": url}), url, untrusted=True))
    assert not urls.was_seen(url, "", [{"role": "assistant", "content": url}])
