"""Commands that decide a call or stop a run."""

import contextlib
import getpass
from argparse import Namespace

from onceward.cli import output
from onceward.cli.output import out, out_json
from onceward.client import Client, rpc
from onceward.runtime.settings import Settings


def login_name() -> str | None:
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return None


async def approve_command(args: Namespace, settings: Settings) -> None:
    client = await Client.connect()
    await client.approve(args.approval, by=args.by or login_name(), arguments=args.arguments)
    out(f"Approved {args.approval}.")


async def reject_command(args: Namespace, settings: Settings) -> None:
    client = await Client.connect()
    await client.reject(args.approval, by=args.by or login_name(), reason=args.reason)
    out(f"Rejected {args.approval}.")


async def cancel_command(args: Namespace, settings: Settings) -> None:
    run = (await Client.connect()).get(args.run)
    with rpc.about(run.id):
        was_closed = (await run.temporal.get_workflow_handle(run.id).describe()).close_time
    status = await run.cancel()
    writes = [e for e in await run.audit() if e["type"] == "tool" and e["effect"] != "read"]
    if args.json:
        out_json({**status, "writes": writes})
        return
    lines = [
        status.get(
            "error", f"Run {args.run} {'had already finished' if was_closed else 'has stopped'}."
        )
    ]
    lines += [f"{output.call_line(entry)}\n    {output.result_line(entry)}" for entry in writes]
    lines += output.unknown_lines(status["unknown_effects"])
    lines += [
        output.ignored_line(item) for item in status["ignored"] if item["signal"] == "message"
    ]
    out("\n".join(lines if writes else [*lines, "It made no writes."]))
