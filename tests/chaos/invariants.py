"""What must hold after any chaos. Each check yields what it finds broken."""

from collections import Counter


def refunds_in(deliveries):
    """The service deduplicates an idempotent tool on its key, and nothing else."""
    refunds = {}
    for number, delivery in enumerate(deliveries):
        refunds.setdefault(delivery["key"] if is_idempotent(delivery) else number, delivery)
    return list(refunds.values())


def is_idempotent(refund):
    return refund["tool"].endswith("idempotent")


# One order, judged from the ledger and from what the approver did.


def once_unless_warned(refunds, decisions):
    allowed = 1 + sum(decision.approved and decision.was_warned for decision in decisions)
    if len(refunds) > allowed:
        yield f"was refunded {len(refunds)} times, and a person allowed {allowed}"


def gated_only_if_approved(refunds, decisions):
    approved = Counter(decision.wording for decision in decisions if decision.approved)
    gated = Counter(refund["reason"] for refund in refunds if refund["tool"].startswith("gated"))
    if gated - approved:
        yield "ran unapproved"


def rejected_only_if_asked_again(refunds, decisions):
    for refund in refunds:
        earlier = [d for d in decisions if d.time < refund["began"] and binds(d, refund)]
        if earlier and not earlier[-1].approved:
            yield "ran unasked after a person had rejected it"


def binds(decision, refund):
    # Refusing a reworded twin does not call off the unknown call, which may finish under its key.
    is_twin = decision.wording != refund["reason"] and "unknown" in decision.reason
    return decision.approved or (decision.is_confirmed and not (is_twin and is_idempotent(refund)))


OF_AN_ORDER = [once_unless_warned, gated_only_if_approved, rejected_only_if_asked_again]


# One run, judged by comparing what it says with what was done.


def ends_well(story, evidence, refunds):
    error = evidence.status.get("error")
    was_cancelled = error and story.cancelled_until and "cancelled" in error
    if evidence.status["state"] != "done" or (error and not was_cancelled):
        yield f"did not end well: {evidence.status}"


def starts_once(story, evidence, refunds):
    if story.new_starts > 1 or evidence.messages.count(story.prompt) > 1:
        yield "was started twice"


def reports_what_landed(story, evidence, refunds):
    keys = {call["key"] for call in evidence.writes if call["outcome"] in ("ok", "unknown")}
    keys |= {effect["idempotency_key"] for effect in evidence.status["unknown_effects"]}
    for refund in refunds:
        if refund["key"] not in keys:
            yield f"reports neither as done nor as unknown what landed: {refund}"


def landed_what_it_reports(story, evidence, refunds):
    landed = {(refund["order"], refund["reason"], refund["key"]) for refund in refunds}
    for call in evidence.writes:
        made = call["arguments"]["order"], call["arguments"]["reason"], call["key"]
        if call["outcome"] == "ok" and made not in landed:
            yield f"reports as done what did not land: {made}"


def has_each_message_once(story, evidence, refunds):
    dropped = [entry["text"] for entry in evidence.audit if entry["type"] == "dropped"]
    dropped += [i["reason"] for i in evidence.status["ignored"] if "dropped" in i["reason"]]
    for text, sent_at in {story.prompt: 0, **story.sent}.items():
        name, times = text.partition(",")[0], evidence.messages.count(text)
        # A reset to just after a cancel drops later messages too, and must then say so.
        may_be_dropped = sent_at < story.cancelled_until or any(name in note for note in dropped)
        if times > 1 or not (times or (story.cancelled_until and may_be_dropped)):
            yield f"has the message {name} {times} times"


OF_A_RUN = [
    ends_well,
    starts_once,
    reports_what_landed,
    landed_what_it_reports,
    has_each_message_once,
]
