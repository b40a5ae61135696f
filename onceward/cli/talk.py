"""`run`, `chat` and `send`."""

import asyncio
import contextlib
import os
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from dataclasses import asdict

from onceward.cli import NO_FULL_ANSWER, hosting, output
from onceward.cli.keyboard import Keyboard
from onceward.cli.output import out, out_json, say
from onceward.cli.watch import Watcher
from onceward.client import Client, Result, Run
from onceward.client.rpc import NoRun, NoWorker
from onceward.core import sizes, wire
from onceward.core.errors import OncewardError, RunFailed, UsageError
from onceward.core.text import shell_word
from onceward.runtime import connection
from onceward.runtime.settings import Settings


def _one_screen() -> bool:
    """Whether answer and progress go to one place. If not, a pipe gets only the whole answer."""
    return sys.stdout.isatty() or os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())


def _text(given: str) -> str:
    if given != "-":
        return given
    try:
        return sys.stdin.buffer.read(4 * sizes.MESSAGE).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(
            f"Standard input is not UTF-8, or is far too long: {error.reason}."
        ) from None


@contextlib.asynccontextmanager
async def _served(args: Namespace, settings: Settings) -> AsyncIterator[Client]:
    """A client for which a worker polls. If need be, this process is server and worker."""
    app_name = args.app or settings.app
    agents = None
    if app_name:
        from onceward.cli import app

        agents = app.load(app_name)
        args.agent = args.agent or agents[0].name
    async with contextlib.AsyncExitStack() as stack:
        if args.detach:  # The run would outlive a server or a worker of ours.
            temporal, owned = await connection.connect(settings), False
            agents = None
        else:
            temporal, owned = await stack.enter_async_context(hosting.server(settings))
        client = Client(temporal, settings.task_queue)
        if owned or not await client.has_worker():
            if not (owned or agents):
                raise NoWorker(
                    f"No worker polls the task queue {client.task_queue}. Start `onceward worker`."
                )
            from onceward.cli import app
            from onceward.runtime.worker import serving

            await stack.enter_async_context(
                serving(temporal, agents or app.load(None), client.task_queue)
            )
        yield client


async def _start(
    client: Client, args: Namespace, settings: Settings, prompt: str, chat: bool
) -> Run:
    run = await client.start(
        prompt,
        agent=args.agent,
        user=args.user,
        context=args.context,
        chat=chat,
        stream=not (args.no_stream or args.detach),
        id=args.id,
    )
    say(f"Run {run.id}  {connection.ui_link(client.temporal, settings, run.id) or ''}".rstrip())
    if not run.is_new:
        say("It was started before, and is not started again. What follows is its record.")
    return run


async def _follow(run: Run, watcher: Watcher, as_json: bool = False) -> Result:
    answering = asyncio.create_task(watcher.until_answer(run))
    try:
        # The server lists a dead worker for a while, so only an answer shows that one lives.
        if run.message_id or not (await asyncio.wait([answering], timeout=2))[0]:
            await _check_in(run, watcher)
        result = await answering
    except RunFailed:
        with contextlib.suppress(OncewardError):
            for line in output.unknown_lines((await run.status())["unknown_effects"]):
                say(line)
        raise
    except asyncio.CancelledError:
        say(f"\nIt goes on while a worker runs. To stop it: onceward cancel {shell_word(run.id)}")
        raise
    finally:
        answering.cancel()
    if as_json:
        out_json({"id": run.id, **{k: v for k, v in asdict(result).items() if k != "output"}})
    elif watcher.printed != result.answer:
        out(result.answer)
    for line in output.unknown_lines(result.unknown_effects):
        say(line)
    return result


async def _check_in(run: Run, watcher: Watcher) -> None:
    try:
        status = await run.status()
    except NoWorker:
        described = await run.temporal.get_workflow_handle(run.id).describe()
        if run.message_id or described.history_length <= 3:
            raise NoWorker(
                f"No worker took {run.id}. It runs when `onceward worker` starts."
            ) from None
        say("No worker answers. The run goes on when one starts.")
    except OncewardError:
        pass  # The run has failed, and its result says why.
    else:
        for call in status["pending"] if run.message_id else []:
            watcher.offer(call)


async def _conclude(client: Client, run: Run, args: Namespace) -> int:
    if args.detach:
        out_json({"id": run.id, "is_new": run.is_new}) if args.json else out(run.id)
        return 0
    watcher = Watcher(client, Keyboard(), _one_screen() and not args.json)
    result = await _follow(run, watcher, args.json)
    say(f"({result.status}; {output.usage_line(vars(result.usage))})")
    return 0 if result.status == "answered" else NO_FULL_ANSWER


async def run_command(args: Namespace, settings: Settings) -> int:
    prompt = wire.check(wire.Start, prompt=_text(args.prompt)).prompt
    async with _served(args, settings) as client:
        return await _conclude(client, await _start(client, args, settings, prompt, False), args)


async def send_command(args: Namespace, settings: Settings) -> int:
    client = await Client.connect()
    run = await client.get(args.run).send(_text(args.text), id=args.message_id)
    return await _conclude(client, run, args)


async def chat_command(args: Namespace, settings: Settings) -> None:
    keyboard = Keyboard()
    async with _served(args, settings) as client:
        watcher = Watcher(client, keyboard, stream_to_stdout=_one_screen())
        run = None
        if name := args.run or args.id:
            with contextlib.nullcontext() if args.run else contextlib.suppress(NoRun):
                run = await _resume(client.get(name), watcher)
        say("/end closes the chat. Ctrl-D leaves it open.")
        while (line := await keyboard.ask("> ")) not in (None, "/end"):
            try:
                if line:
                    run = await (
                        run.send(line) if run else _start(client, args, settings, line, True)
                    )
                    await _follow(run, watcher)
            except (UsageError, RunFailed) as error:
                if not keyboard.is_terminal:
                    raise
                say(str(error))
        if run and line:
            await run.end()
        elif run:
            say(f"\nResume with: onceward chat {shell_word(run.id)}")


async def _resume(run: Run, watcher: Watcher) -> Run:
    """Pick the chat up where it is, which may be in mid-turn."""
    current = await run.from_now()
    status = await run.status()
    if status["state"] in ("running", "waiting_approval"):
        for call in status["pending"]:
            watcher.offer(call)
        await _follow(current, watcher)
    elif status["answer"]:
        out(status["answer"])
    return run
