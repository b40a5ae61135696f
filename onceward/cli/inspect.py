"""Commands that only look."""

from argparse import Namespace

from onceward.cli import output
from onceward.cli.output import out, out_json
from onceward.client import Client
from onceward.core.text import one_line
from onceward.runtime.settings import Settings


async def status_command(args: Namespace, settings: Settings) -> None:
    status = await (await Client.connect()).get(args.run).status()
    out_json(status) if args.json else out(output.status_block(status))


async def list_command(args: Namespace, settings: Settings) -> None:
    runs = await (await Client.connect()).runs(args.limit)
    lines = [f"{run['started']}  {run['state']:<16}  {one_line(run['id'])}" for run in runs]
    out_json(runs) if args.json else out("\n".join(lines) or "No runs.")


async def approvals_command(args: Namespace, settings: Settings) -> None:
    calls = await (await Client.connect()).approvals()
    if args.json:
        out_json(calls)
    else:
        out("\n".join(map(output.pending_block, calls)) or "Nothing is waiting.")


async def audit_command(args: Namespace, settings: Settings) -> None:
    entries = await (await Client.connect()).get(args.run).audit()
    if args.json:
        out_json(entries)
        return
    blocks = []
    for entry in entries:
        depth = entry["run"].removeprefix(args.run).count("/")
        blocks.append(("\n" + output.audit_block(entry)).replace("\n", "\n" + "  | " * depth)[1:])
    out("\n".join(blocks) or "No calls yet.")
