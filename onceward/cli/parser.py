"""The commands and their options."""

import argparse
import difflib
import json
from typing import Any


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError("must be a positive integer")
    return int(text)


OPTIONS: dict[str, dict[str, Any]] = {
    "prompt": {"help": "what to ask; - reads standard input"},
    "text": {"help": "what to say; - reads standard input"},
    "run": {"help": "the run's id"},
    "approval": {"help": "the id from `onceward approvals`"},
    "--app": {"metavar": "MODULE:NAME", "help": "an Agent or a list of them"},
    "--agent": {"help": "the agent's name (default: the worker's first)"},
    "--user": {"help": "who the run is for; turns the rate limit on"},
    "--context": {"type": _json_object, "metavar": "JSON", "help": "given to tools, not the model"},
    "--id": {"help": "the run's id; makes starting again safe (default: a random one)"},
    "--message-id": {"help": "makes sending again safe"},
    "--detach": {"action": "store_true", "help": "do not wait for the answer"},
    "--no-stream": {"action": "store_true", "help": "do not ask the model to stream"},
    "--json": {"action": "store_true", "help": "print JSON"},
    "--limit": {"type": _positive, "default": 50, "help": "how many (default: 50)"},
    "--by": {"help": "who decided, for the audit (default: your login name)"},
    "--arguments": {"type": _json_object, "metavar": "JSON", "help": "run with these instead"},
    "--reason": {"help": "told to the model"},
    "--yes": {"action": "store_true", "help": "approve without asking"},
}
_START = "--app --agent --user --context --id --no-stream"
# Each command's module, help and options.
COMMANDS = {
    "run": ("talk", "start a run and follow it", f"prompt {_START} --detach --json"),
    "chat": ("talk", "talk with an agent, or resume a chat", _START),
    "send": ("talk", "send a message to a run", "run text --message-id --detach --json"),
    "status": ("inspect", "show a run's state", "run --json"),
    "list": ("inspect", "list runs", "--limit --json"),
    "approvals": ("inspect", "list the calls that wait for approval", "--json"),
    "approve": ("steer", "let a waiting call run", "approval --by --arguments"),
    "reject": ("steer", "refuse a waiting call", "approval --by --reason"),
    "cancel": ("steer", "stop a run, after any write in flight", "run --json"),
    "audit": ("inspect", "show every call of a conversation", "run --json"),
    "tools": ("tools", "list an app's tools and check their health", "--app --json"),
    "worker": ("worker", "serve agents", "--app"),
    "demo": ("demo", "kill a worker in mid-refund, and see one refund", "--yes"),
}


def build() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onceward",
        description="An LLM agent on Temporal: no side effect happens twice or unasked.",
        epilog="Exit codes: 0 done, 1 failed, 2 wrong usage, 3 ended without a full answer.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module, summary, options) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(module=module, function=f"{name}_command")
        for option in options.split():
            command.add_argument(option, **OPTIONS[option])
        if name == "chat":
            command.set_defaults(detach=False)
            command.add_argument("run", nargs="?", help="the id of a chat to resume")
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    parser = build()
    if argv and argv[0] not in (*COMMANDS, "-h", "--help"):
        # A mistyped command must not be sent to a model as a prompt.
        if close := difflib.get_close_matches(argv[0], COMMANDS, 1, 0.8):
            parser.error(f"unknown command {argv[0]!r}. Did you mean {close[0]}?")
        argv = ["run", *argv]
    return parser.parse_args(argv)
