"""Running a write's code until its deadline, and not a step longer."""

import asyncio
import contextlib
import time
import types
from collections.abc import Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")


@types.coroutine
def _steps_until(deadline: float, work: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """A worker that thaws after a freeze handles sockets before timers, so a timeout alone would
    let the write go out late. This checks the clock each time that the write would resume."""
    error: BaseException | None = None
    stopped = False
    while True:
        if not stopped and time.time() >= deadline:
            stopped, error = True, asyncio.CancelledError()
        try:
            awaited = work.throw(error) if error else work.send(None)
        except StopIteration as stop:
            result: T = stop.value
            return result
        try:
            error = None
            yield awaited
        except BaseException as thrown:
            error = thrown


async def fenced(deadline: float, work: Coroutine[Any, Any, T]) -> T:
    try:
        return await _steps_until(deadline, work)
    except (SystemExit, KeyboardInterrupt) as error:  # From a task, these stop the event loop.
        raise RuntimeError(f"the tool raised {type(error).__name__}") from error


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Shutdown, pause and reset all cancel an activity. A write must finish and report."""
    task = asyncio.create_task(work)
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()
