"""Why a person must approve a call. A reason is data until it is shown."""

from collections.abc import Iterable
from typing import Literal

from onceward.core.records import Record

Kind = Literal[
    "always",
    "rule",
    "broken_rule",
    "unknown",
    "repeat",
    "unmatched",
    "refused",
    "cancelled",
    "unreadable",
    "untrusted",
    "made_up_url",
    "altered_edit",
]

_SENTENCES: dict[Kind, str] = {
    "always": "This tool always needs approval.",
    "rule": "The tool's approval rule matched.",
    "broken_rule": "The tool's approval rule failed ({}).",
    "unknown": "An earlier call of this tool has an unknown outcome: this may duplicate it.",
    "repeat": "An identical call has already run: this may duplicate it.",
    "unmatched": "The run was reset, or lost a sub-agent: this may duplicate what was done: {}.",
    "refused": "The run was reset, or lost a sub-agent: this may duplicate what was refused: {}.",
    "cancelled": "The run was cancelled and then reset: this may duplicate what was called off.",
    "unreadable": "The run was reset, or lost a sub-agent, and not all that it had done can be "
    "read: this may duplicate an earlier call.",
    "untrusted": "The model has read untrusted content.",
    "made_up_url": "The model has read untrusted content, and made this URL up.",
    "altered_edit": "The tool's validation changed the edited arguments to these.",
}
# These only say that the call needs an approver, so any approval meets them.
_MET_BY_ANY_APPROVAL = ("always", "rule", "broken_rule", "untrusted", "made_up_url")


class Risk(Record):
    kind: Kind
    about: str = ""  # Tells this risk from a later one of its kind.
    detail: str = ""
    asks: bool = True  # If not, it is only shown with others.

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.about}"


def are_covered(risks: Iterable[Risk], shown: tuple[str, ...] | None) -> bool:
    """An approval covers the risks that its approver was shown. With `None` there was none."""
    return all(
        shown is not None and (risk.kind in _MET_BY_ANY_APPROVAL or risk.name in shown)
        for risk in risks
        if risk.asks
    )


def as_text(risks: Iterable[Risk]) -> str:
    return " ".join(dict.fromkeys(_SENTENCES[risk.kind].format(risk.detail) for risk in risks))
