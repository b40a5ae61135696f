"""Reading lines from standard input without blocking the event loop."""

import asyncio
import contextlib
import sys
import threading
from concurrent.futures import Future

from onceward.cli.output import write


class Keyboard:
    def __init__(self) -> None:
        self.is_terminal = sys.stdin is not None and sys.stdin.isatty()
        self._line: Future[bytes] | None = None

    def discard_typeahead(self) -> None:
        """A "y" typed before the question was shown is no approval of it."""
        if self._line and self._line.done():
            self._line = None
        if sys.platform != "win32":
            import termios

            with contextlib.suppress(termios.error):
                termios.tcflush(sys.stdin, termios.TCIFLUSH)

    async def ask(self, prompt: str) -> str | None:
        """None at the end of input. A read that was abandoned serves the next question."""
        if self.is_terminal:
            write(prompt, sys.stderr)
        if self._line is None:
            line = self._line = Future()
            line.set_running_or_notify_cancel()
            # Unbuffered, because a buffer's lock would be held when the process exits.
            source = open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115
            threading.Thread(target=lambda: line.set_result(source.readline()), daemon=True).start()
        data = await asyncio.wrap_future(self._line)
        self._line = None
        return data.decode(sys.stdin.encoding, "replace").strip() if data else None
