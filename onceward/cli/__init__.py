"""The `onceward` command. Little is imported until the arguments are known to be good."""

import sys
from importlib import import_module
from typing import NoReturn

from onceward.cli.parser import parse
from onceward.core.errors import OncewardError, UsageError

FAILED, WRONG_USAGE, NO_FULL_ANSWER, INTERRUPTED = 1, 2, 3, 130


def main(argv: list[str] | None = None) -> NoReturn:
    args = parse(sys.argv[1:] if argv is None else argv)

    import asyncio

    from temporalio.service import RPCError

    from onceward.cli.output import say
    from onceward.runtime import settings

    loop = asyncio if sys.platform == "win32" else import_module("uvloop")
    try:
        command = getattr(import_module(f"onceward.cli.{args.module}"), args.function)
        configured = settings.load()
        if "app" in args and (app := args.app or configured.app):
            import_module("onceward.cli.app").load(app)  # It may run an event loop of its own.
        sys.exit(loop.run(command(args, configured)) or 0)
    except OncewardError as error:
        say(f"onceward: {' '.join(str(error).split())}")
        sys.exit(WRONG_USAGE if isinstance(error, UsageError) else FAILED)
    except RPCError as error:
        say(f"onceward: Temporal refused or did not answer: {' '.join(error.message.split())}")
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        sys.exit(FAILED)
