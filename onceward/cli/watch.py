"""Showing a run live, and asking for its approvals at a terminal."""

import asyncio
import sys
from collections.abc import Mapping
from typing import Any

from onceward.cli import output
from onceward.cli.keyboard import Keyboard
from onceward.cli.output import say, write
from onceward.cli.steer import login_name
from onceward.client import Client, Event, Result, Run
from onceward.core.errors import OncewardError
from onceward.core.text import explain, one_line, parse_object


class Watcher:
    def __init__(self, client: Client, keyboard: Keyboard, stream_to_stdout: bool) -> None:
        self.client, self.keyboard = client, keyboard
        self._text_stream = sys.stdout if stream_to_stdout else sys.stderr
        self._questions: asyncio.Queue[Mapping[str, Any]] = asyncio.Queue()
        self._open: set[str] = set()
        self._asking: str | None = None
        self._streamed = ""
        self.printed = ""  # The last whole reply that went to standard output.

    async def until_answer(self, run: Run) -> Result:
        asker = asyncio.create_task(self._ask_each())
        try:
            return await run.answer(self.show)
        finally:
            asker.cancel()
            self._end_line()

    def show(self, event: Event) -> None:
        data = event.data
        if event.kind == "text":
            self._streamed += data["text"]
            write(data["text"], self._text_stream)
            return
        self._end_line()
        match event.kind:
            case "discard":
                self.printed = ""
                say("(Disregard that text: the reply is being asked for again.)")
            case "retrying":
                say(f"Retrying: {one_line(data['reason'])}")
            case "call":
                say(f"-> {output.call_line(data)}")
            case "result":
                mark = f" ({output.MARKS['recorded']})" if "recorded" in data else ""
                say(f"<- {one_line(data['tool'])} {output.result_line(data)}{mark}")
            case "approval":
                self.offer(data)
            case "decision":
                self._open.discard(data["id"])
                elsewhere = self._asking == data["id"]
                say("\n" * elsewhere + output.decision_line(data) + " (press Enter)" * elsewhere)

    def _end_line(self) -> None:
        if self._streamed:
            write("\n", self._text_stream)
            self.printed = self._streamed if self._text_stream is sys.stdout else ""
            self._streamed = ""

    def offer(self, call: Mapping[str, Any]) -> None:
        if call["id"] in self._open:
            return
        self._open.add(call["id"])
        if self.keyboard.is_terminal:
            self._questions.put_nowait(call)
        else:
            say(f"Waiting for approval: {output.pending_block(call)}")
            say(f"Decide with: onceward approve {call['id']}  or  onceward reject {call['id']}")

    async def _ask_each(self) -> None:
        while True:
            call = await self._questions.get()
            if call["id"] in self._open:
                say(f"Waiting for approval: {output.pending_block(call)}")
            while call["id"] in self._open:
                try:
                    if not await self._ask(call["id"]):
                        say(f"Decide with: onceward approve {call['id']}")
                        break
                except OncewardError as error:
                    say(str(error))

    async def _ask(self, approval_id: str) -> bool:
        """False at the end of input. A line is only ever applied to the call it was asked for."""
        self.keyboard.discard_typeahead()
        self._asking = approval_id
        line = await self.keyboard.ask("Approve? y, n [reason], or e {new arguments}: ")
        self._asking = None
        if line is None or approval_id not in self._open:
            return line is not None
        word, _, rest = line.partition(" ")
        match word.lower():
            case "y" | "yes" if not rest:
                await self.client.approve(approval_id, by=login_name())
            case "n" | "no":
                await self.client.reject(approval_id, by=login_name(), reason=rest or None)
            case "e" | "edit":
                try:
                    arguments = parse_object(rest)
                except ValueError as error:
                    raise OncewardError(f"Those arguments are not JSON: {explain(error)}") from None
                await self.client.approve(approval_id, by=login_name(), arguments=arguments)
            case _:
                return True
        self._open.discard(approval_id)
        return True
