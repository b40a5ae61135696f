"""Where payloads become records. One of format 1 is brought up to date on the way."""

from typing import Any

from onceward.core import format1, payloads
from onceward.core.plans import Plan
from onceward.core.records import Parser

_model_request = Parser[payloads.ModelRequest](payloads.ModelRequest)
_model_reply = Parser[payloads.ModelReply](payloads.ModelReply)
_tool_request = Parser[payloads.ToolRequest](payloads.ToolRequest)
_tool_reply = Parser[payloads.ToolReply](payloads.ToolReply)
_plan = Parser[Plan](Plan)
_claim = Parser[payloads.Claim](payloads.Claim)

to_parent = Parser[payloads.ToParent](payloads.ToParent)
to_child = Parser[payloads.ToChild](payloads.ToChild)
survey = Parser[payloads.Survey](payloads.Survey)
predecessor = Parser[payloads.Predecessor](payloads.Predecessor)


def model_request(data: Any) -> payloads.ModelRequest:
    return _model_request(format1.model_request(data) if "room" in data else data)


def model_reply(data: Any) -> payloads.ModelReply:
    return _model_reply(data if "said" in data else format1.model_reply(data))


def tool_request(data: Any) -> payloads.ToolRequest:
    return _tool_request(data if "call" in data else format1.tool_request(data))


def tool_reply(data: Any) -> payloads.ToolReply:
    return _tool_reply(data if "outcome" in data else format1.tool_reply(data))


def plan(data: Any) -> Plan:
    return _plan(data if "kind" in data else format1.plan(data))


def claim(data: Any) -> payloads.Claim:
    return _claim(format1.claim(data) if isinstance(data, str) else data)
