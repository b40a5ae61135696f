"""Whether a write's code may still be running, although its attempt has failed.

Tasks, callbacks and most threads inherit the attempt's context, so a mark in it tells whose they
are. That the mark is reachable proves nothing, because tracebacks, cancelled timers and idle
connections hold it too. So after a failure, the heap is searched for work that is unfinished.
"""

import asyncio
import contextlib
import gc
import math
import time
import weakref
from collections.abc import Coroutine, Iterable, Iterator
from concurrent.futures import Future as Job
from contextvars import Context, ContextVar, copy_context
from functools import partial
from itertools import chain, compress, repeat
from types import CellType, FunctionType
from typing import Any, TypeVar

from onceward.activities.fence import fenced

T = TypeVar("T")
Work = asyncio.Future[Any] | Job[Any] | Context

UNWINDING = 0.25
TIMER_ERROR = 0.002  # If we cancelled early, the fence would cancel again during the unwinding.
CHECK_EVERY = 0.25
REMEMBERED_KEYS = 10_000


class Overdue(TimeoutError):
    """The deadline passed before the tool's code returned."""


class _Attempt:
    def __init__(self) -> None:
        self.began = time.monotonic()
        self.left: list[weakref.ref[Work]] | None = None  # Unknown until it is searched for.
        self.witness = Context()  # A search that misses this is blind to the attempt.
        self.could_abandon_a_job = True


_OWNER = ContextVar[_Attempt]("onceward_attempt")


class Lingering:
    """One per worker, used from its event loop."""

    def __init__(self) -> None:
        self._attempts: dict[str, set[_Attempt]] = {}
        self._ended: dict[str, float] = {}  # The oldest first.
        self._forgotten_until = -math.inf
        self._abandoned = weakref.WeakKeyDictionary[Job[Any], tuple[Context | None, float]]()

    async def run(
        self, key: str, work: Coroutine[Any, Any, T], deadline: float, watched: bool
    ) -> T:
        if not watched:
            return await _run_until(deadline, work, None)
        attempt, context = _Attempt(), copy_context()
        context.run(_OWNER.set, attempt)
        self._attempts.setdefault(key, set()).add(attempt)
        try:
            result = await _run_until(deadline, work, context)
        except BaseException:
            self._search(attempt)
            if attempt.left == []:
                self._drop(key, attempt)
            else:
                self._watch(key, attempt)
            raise
        self._drop(key, attempt)
        return result

    def may_run(self, key: str, within: float = 0) -> bool:
        """Whether code started under this key may be running, or was `within` seconds ago."""
        for attempt in list(self._attempts.get(key, ())):
            self._check(key, attempt)
        ended = self._ended.get(key, self._forgotten_until)
        return key in self._attempts or time.monotonic() - ended < within

    def _watch(self, key: str, attempt: _Attempt) -> None:
        """Notes when the code ends, and frees the record, even if nobody asks."""
        if attempt.left:
            self._check(key, attempt)
            loop = asyncio.get_running_loop()
            loop.call_later(CHECK_EVERY, self._watch, key, attempt, context=Context())

    def _check(self, key: str, attempt: _Attempt) -> None:
        if attempt.left is None or any(_is_unfinished(work()) for work in attempt.left):
            return
        self._search(attempt)  # What ended may have started something else.
        if attempt.left != []:
            return
        self._drop(key, attempt)
        self._ended.pop(key, None)
        self._ended[key] = time.monotonic()
        if len(self._ended) > REMEMBERED_KEYS:
            self._forgotten_until = self._ended.pop(next(iter(self._ended)))

    def _drop(self, key: str, attempt: _Attempt) -> None:
        self._attempts[key].remove(attempt)
        if not self._attempts[key]:
            del self._attempts[key]

    def _search(self, attempt: _Attempt) -> None:
        found = _all_work()
        if not any(work is attempt.witness for work in found):
            attempt.left = None  # `gc.freeze()` ran meanwhile, so the doubt stays for good.
            return
        left = [work for work in found if self._is_left_by(attempt, work)]
        attempt.left = [weakref.ref(work) for work in left]
        attempt.could_abandon_a_job = any(isinstance(work, asyncio.Future) for work in left)

    def _is_left_by(self, attempt: _Attempt, work: Work) -> bool:
        if isinstance(work, Context):
            return work.get(_OWNER) is attempt and _is_unfinished(work)
        if isinstance(work, asyncio.Future):  # It holds its callbacks' contexts; a task, its own.
            return not work.done() and any(
                context.get(_OWNER) is attempt for context in _held(Context, [work], depth=3)
            )
        if not _is_abandoned(work):
            return False
        if work not in self._abandoned:
            self._abandoned[work] = _context_of(work), time.monotonic()
        context, first_seen = self._abandoned[work]
        if context is not None:
            return context.get(_OWNER) is attempt
        # `run_in_executor` leaves no trace of its caller: suspect every attempt that it could be.
        return attempt.could_abandon_a_job and first_seen >= attempt.began


async def _run_until(deadline: float, work: Coroutine[Any, Any, T], context: Context | None) -> T:
    task = asyncio.create_task(fenced(deadline, work), context=context)
    try:
        await asyncio.wait([task], timeout=deadline - time.time() + TIMER_ERROR)
    finally:
        overdue = task.cancel()
    if overdue:
        await asyncio.wait([task], timeout=UNWINDING)
    if task.done() and not task.cancelled():
        return task.result()
    raise Overdue if overdue or time.time() >= deadline else RuntimeError("cancelled")


def _all_work() -> list[Work]:
    """Fills, filters and empties `heap` in one C call, so that no other thread runs meanwhile.
    One that resumed while we held its half-built tuple would raise SystemError."""
    heap: list[Any] = []
    fill = map(heap.extend, map(gc.get_objects, [None]))
    wanted = map(issubclass, map(type, heap), repeat((asyncio.Future, Job, Context)))
    steps = chain(fill, compress(heap, wanted), iter(heap.clear, None))
    return [work for work in list(steps) if work is not None]


def _is_unfinished(work: Work | None) -> bool:
    if not isinstance(work, Context):
        return work is not None and not work.done()
    try:
        work.run(int)
    except RuntimeError:  # A thread is inside it.
        return True
    return False


def _is_abandoned(job: Job[Any]) -> bool:
    """The future that waited for it was cancelled, which does not stop a job that has begun."""
    with contextlib.suppress(AttributeError):  # A thread may still be constructing it.
        if job.done():
            return False
    waiting = _held(asyncio.Future, list(vars(job).values()), depth=4)
    return any(future.cancelled() for future in waiting)


def _context_of(job: Job[Any]) -> Context | None:
    """`to_thread` gives its executor a `partial(context.run, ...)`, which is kept with the job."""
    records = [holder for holder in gc.get_referrers(job) if not isinstance(holder, list)]
    for call in _held(partial, records, depth=2):
        if isinstance(context := getattr(call.func, "__self__", None), Context):
            return context
    return None


def _held(kind: type[T], holders: Iterable[object], depth: int) -> Iterator[T]:
    """What these objects refer to, directly or through sequences and closures."""
    for held in gc.get_referents(*holders):
        if issubclass(type(held), kind):
            yield held
        elif depth > 1 and type(held) in (list, tuple, FunctionType, CellType):
            yield from _held(kind, [held], depth - 1)
