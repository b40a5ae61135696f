"""A wait is what a call is parked on. It is data in the top run's state."""

from datetime import UTC, datetime
from typing import Literal

from onceward.core import wire
from onceward.core.records import Record
from onceward.core.text import Json


class Approval(Record, kw_only=True):
    kind: Literal["approval"] = "approval"
    id: str
    call: str
    deadline: float
    tool: str
    arguments: Json
    reason: str

    def pending(self) -> wire.Pending:
        return {
            "id": self.id,
            "tool": self.tool,
            "arguments": self.arguments,
            "reason": self.reason,
            "deadline": datetime.fromtimestamp(self.deadline, UTC).isoformat(timespec="seconds"),
        }


Wait = Approval
