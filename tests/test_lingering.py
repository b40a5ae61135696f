"""Whether a write's code, or its whole process, may still be running. Needs no server."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import multiprocessing
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import aiohttp
import anyio
import httpx2
import psutil
import pytest
import uvloop
from temporalio import activity

from onceward.activities import fence, lingering
from onceward.activities.lingering import Lingering, Overdue
from onceward.runtime import processes
from onceward.runtime.processes import has_ended, this_process
from onceward.toolkit.definition import call

PATIENCE = 60
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


class Gate:
    """Blocking code that runs until the test lets it end."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    def block(self):
        self.entered.set()
        self.opened.wait(PATIENCE)


class Worker:
    """Runs tools. Their deadline comes when the test says, however slow the machine is."""

    def __init__(self, runner, monkeypatch):
        self.runner = runner
        self.lingering, self.gates, self.held = Lingering(), [], []
        self.may_run = self.lingering.may_run
        self.now, self.monotonic = 0, time.monotonic
        for module in (fence, lingering):
            monkeypatch.setattr(module, "time", self)
        monkeypatch.setattr(lingering, "UNWINDING", PATIENCE)

    def time(self):
        return self.now

    def gate(self):
        self.gates.append(Gate())
        return self.gates[-1]

    async def run(self, tool, key="key", watched=True):
        return await self.lingering.run(key, call(tool), self.now + PATIENCE, watched)

    async def fail(self, tool, error=BaseException, key="key"):
        with pytest.raises(error) as raised:
            await self.run(tool, key)
        self.held.append(raised.value)  # With its traceback.
        return raised.value

    async def time_out(self, tool, ready, key="key", watched=True):
        """The wait for the deadline ends as soon as the tool is `ready`."""
        wait, deadline, caller = asyncio.wait, self.now + PATIENCE, asyncio.current_task()

        async def wait_for_deadline(tasks, **options):
            if asyncio.current_task() is not caller or self.now >= deadline:
                return await wait(tasks, **options)
            await until(ready)
            self.now = deadline
            return None

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(asyncio, "wait", wait_for_deadline)
            return await self.lingering.run(key, call(tool), deadline, watched)

    async def cut_off(self, tool, ready, key="key", watched=True):
        with pytest.raises(Overdue) as raised:
            await self.time_out(tool, ready, key, watched)
        self.held.append(raised.value)

    async def runs_until_opened(self, gate, key="key"):
        gc.collect()
        assert self.may_run(key)
        gate.opened.set()
        await until(lambda: not self.may_run(key))


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def runner(request):
    with asyncio.Runner(loop_factory=request.param) as runner:
        runner.get_loop().call_later(PATIENCE / 2, int)  # Cancelled timers queue up behind it.
        yield runner


@pytest.fixture
def worker(runner, monkeypatch):
    worker = Worker(runner, monkeypatch)
    yield worker
    for gate in worker.gates:
        gate.opened.set()


def on_both_loops(test):
    @functools.wraps(test)
    def run(worker, **arguments):
        worker.runner.run(test(worker, **arguments))

    return run


def in_default_pool(function):
    return asyncio.get_running_loop().run_in_executor(None, function)


def in_own_pool(function):
    pool = ThreadPoolExecutor(1)
    future = asyncio.get_running_loop().run_in_executor(pool, function)
    pool.shutdown(wait=False)
    return future


def in_anyio(function):
    return anyio.to_thread.run_sync(function, abandon_on_cancel=True)


async def directly(start):
    await start()


async def in_gather(start):
    await asyncio.gather(start(), asyncio.sleep(0))


async def in_wait_for(start):
    await asyncio.wait_for(start(), PATIENCE)


async def in_task_group(start):
    async with asyncio.TaskGroup() as group:
        group.create_task(in_wait_for(start))


def refuse():
    raise ValueError("no")


def raising(error):
    def sync():
        raise error()

    async def awaited():
        await asyncio.sleep(0)
        raise error()

    return sync, awaited


class Halt(BaseException):
    pass


THREADS = [asyncio.to_thread, in_default_pool, in_own_pool, in_anyio]
WRAPPERS = [directly, in_gather, in_wait_for, in_task_group]


@pytest.mark.parametrize("watched", [True, False])
def test_the_real_clock_ends_a_call(runner, watched):
    tracker = Lingering()
    with pytest.raises(Overdue):
        runner.run(tracker.run("key", asyncio.sleep(PATIENCE), time.time() + 0.05, watched))
    assert issubclass(Overdue, TimeoutError)


@pytest.mark.parametrize("watched", [True, False])
@on_both_loops
async def test_results_and_errors_reach_the_caller(worker, watched):
    assert await worker.run(lambda: 7, watched=watched) == 7
    with pytest.raises(TimeoutError) as raised:
        await worker.run(raising(TimeoutError)[1], watched=watched)
    assert not isinstance(raised.value, Overdue)
    with pytest.raises(RuntimeError, match="cancelled"):
        await worker.run(raising(asyncio.CancelledError)[1], watched=watched)


@on_both_loops
async def test_a_result_that_arrives_while_unwinding_counts(worker):
    began = asyncio.Event()

    async def tool():
        began.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(PATIENCE)
        await asyncio.sleep(0.01)
        return 7

    assert await worker.time_out(tool, began.is_set) == 7
    assert not worker.may_run("key", within=PATIENCE)


@on_both_loops
async def test_an_attempt_may_run_until_it_succeeds(worker):
    async def tool():
        return worker.may_run("key"), worker.may_run("other")

    assert await worker.run(tool) == (True, False)
    assert not worker.may_run("key", within=PATIENCE)
    assert not any(isinstance(kept, dict) and kept for kept in vars(worker.lingering).values())


@on_both_loops
async def test_an_unwatched_call_is_not_tracked(worker):
    gate = worker.gate()
    await worker.cut_off(gate.block, gate.entered.is_set, watched=False)
    assert not worker.may_run("key")


@on_both_loops
async def test_a_sync_tool_runs_on_whatever_later_attempts_do(worker):
    gate = worker.gate()
    await worker.cut_off(gate.block, gate.entered.is_set)
    await worker.fail(refuse)
    await worker.run(lambda: 7)
    await worker.runs_until_opened(gate)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("thread", THREADS)
@on_both_loops
async def test_an_awaited_thread_runs_on(worker, thread, wrapper):
    gate = worker.gate()
    tool = functools.partial(wrapper, lambda: thread(gate.block))
    await worker.cut_off(tool, gate.entered.is_set)
    await worker.runs_until_opened(gate)


@on_both_loops
async def test_a_thread_that_cannot_be_abandoned_runs_on(worker, monkeypatch):
    monkeypatch.setattr(lingering, "UNWINDING", 0.01)
    gate = worker.gate()
    tool = functools.partial(anyio.to_thread.run_sync, gate.block)
    await worker.cut_off(tool, gate.entered.is_set)
    await worker.runs_until_opened(gate)


@pytest.mark.parametrize("wrapper", [directly, in_task_group])
@on_both_loops
async def test_a_job_in_another_process_runs_on(worker, wrapper):
    loop, spawn = asyncio.get_running_loop(), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as pool, spawn.Manager() as manager:
        entered, opened = manager.Event(), manager.Event()
        block = functools.partial(exec, "entered.set(); opened.wait(60)")
        names = {"entered": entered, "opened": opened}
        tool = functools.partial(wrapper, lambda: loop.run_in_executor(pool, block, names))
        await worker.cut_off(tool, entered.is_set)
        assert worker.may_run("key")
        opened.set()
        await until(lambda: not worker.may_run("key"))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("thread", THREADS)
@on_both_loops
async def test_a_thread_that_the_tool_gave_up_on_runs_on(worker, thread, wrapper):
    gate = worker.gate()

    async def give_up():
        started = asyncio.ensure_future(thread(gate.block))
        await until(gate.entered.is_set)
        await asyncio.wait_for(started, 0.001)

    await worker.fail(functools.partial(wrapper, give_up), (TimeoutError, ExceptionGroup))
    await worker.runs_until_opened(gate)


@on_both_loops
async def test_a_thread_that_has_yet_to_begin_may_run(worker):
    gate = worker.gate()

    async def tool():
        pool = ThreadPoolExecutor(1, initializer=gate.block)
        asyncio.get_running_loop().run_in_executor(pool, int)
        refuse()

    await worker.fail(tool, ValueError)
    await worker.runs_until_opened(gate)


@on_both_loops
async def test_a_plain_thread_is_seen_if_it_takes_the_context(worker):
    gate = worker.gate()

    def tool():
        threading.Thread(target=contextvars.copy_context().run, args=[gate.block]).start()
        gate.entered.wait(PATIENCE)
        refuse()

    await worker.fail(tool, ValueError)
    await worker.runs_until_opened(gate)


@pytest.mark.parametrize("thread", THREADS)
@on_both_loops
async def test_a_task_left_behind_runs_on_and_so_does_what_it_leaves(worker, thread):
    gate, go = worker.gate(), asyncio.Event()

    async def left():
        await go.wait()
        started = asyncio.ensure_future(thread(gate.block))
        await until(gate.entered.is_set)
        started.cancel()

    async def tool():
        worker.held.append(asyncio.create_task(left()))
        refuse()

    await worker.fail(tool, ValueError)
    assert worker.may_run("key")
    go.set()
    await worker.held[0]
    await worker.runs_until_opened(gate)


@on_both_loops
async def test_a_tool_that_swallows_its_cancellation_runs_on(worker, monkeypatch):
    monkeypatch.setattr(lingering, "UNWINDING", 0.01)
    gate = worker.gate()

    async def tool():
        gate.entered.set()
        while not gate.opened.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.005)

    await worker.cut_off(tool, gate.entered.is_set)
    await worker.runs_until_opened(gate)


@on_both_loops
async def test_a_cancelled_caller_does_not_lose_the_thread(worker):
    gate = worker.gate()
    caller = asyncio.create_task(worker.run(gate.block))
    await until(gate.entered.is_set)
    caller.cancel()
    await asyncio.wait([caller])
    await worker.runs_until_opened(gate)


@pytest.mark.parametrize("error", [ValueError, Halt, SystemExit, activity.raise_complete_async])
@on_both_loops
async def test_a_tool_that_raised_has_ended(worker, error):
    sync, awaited = raising(error)
    for tool in (sync, awaited):
        await worker.fail(tool)
        assert not worker.may_run("key", within=PATIENCE)


@pytest.mark.parametrize("thread", THREADS)
@on_both_loops
async def test_a_tool_whose_thread_raised_has_ended(worker, thread):
    await worker.fail(functools.partial(in_wait_for, lambda: thread(refuse)), ValueError)
    assert not worker.may_run("key", within=PATIENCE)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_both_loops
async def test_a_tool_cut_off_in_its_sleep_has_ended(worker, wrapper):
    began = asyncio.Event()

    async def sleep():
        began.set()
        await asyncio.sleep(PATIENCE)

    await worker.cut_off(functools.partial(wrapper, sleep), began.is_set)
    assert not worker.may_run("key", within=PATIENCE)


async def with_a_socket(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(b"hello")
        await reader.read()


async def with_httpx(port):
    async with httpx2.AsyncClient(trust_env=False, timeout=PATIENCE) as client:
        await client.post(f"http://127.0.0.1:{port}", json={})


async def with_aiohttp(port):
    async with aiohttp.ClientSession() as client:
        await client.post(f"http://127.0.0.1:{port}", json={})


@pytest.mark.parametrize("send", [with_a_socket, with_httpx, with_aiohttp])
@on_both_loops
async def test_a_tool_cut_off_in_a_request_has_ended(worker, send):
    asked = []

    async def never_answer(reader, writer):
        await reader.read(1)
        asked.append(writer)

    async with await asyncio.start_server(never_answer, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        await worker.cut_off(functools.partial(send, port), lambda: asked)
        asked[0].close()
        assert not worker.may_run("key", within=PATIENCE)


@pytest.mark.parametrize("thread", THREADS)
@on_both_loops
async def test_other_calls_threads_are_not_blamed(worker, thread):
    earlier, busy = worker.gate(), worker.gate()
    tool = functools.partial(directly, lambda: thread(earlier.block))
    await worker.cut_off(tool, earlier.entered.is_set, key="earlier")
    worker.held.append(asyncio.ensure_future(thread(busy.block)))
    await until(busy.entered.is_set)
    await asyncio.sleep(0.02)  # Some clocks are coarse.
    await worker.fail(refuse)
    assert worker.may_run("earlier") and not worker.may_run("key")


@pytest.mark.parametrize(
    ("thread", "blamed"), [(asyncio.to_thread, False), (in_anyio, False), (in_default_pool, True)]
)
@on_both_loops
async def test_a_strangers_abandoned_thread_counts_only_if_it_names_no_owner(
    worker, thread, blamed
):
    gate = worker.gate()
    tool = functools.partial(directly, lambda: thread(gate.block))
    await worker.cut_off(tool, gate.entered.is_set, key="stranger", watched=False)
    await worker.fail(refuse)
    assert worker.may_run("key") == blamed


@on_both_loops
async def test_the_end_is_noticed_unasked_and_remembered(worker):
    gate = worker.gate()
    await worker.cut_off(gate.block, gate.entered.is_set)
    gate.opened.set()
    await until(lambda: not worker.lingering._attempts)
    assert worker.may_run("key", within=PATIENCE) and not worker.may_run("other", within=PATIENCE)
    worker.monotonic = lambda: time.monotonic() + PATIENCE
    assert not worker.may_run("key", within=PATIENCE)


@on_both_loops
async def test_forgotten_keys_stay_in_doubt(worker, monkeypatch):
    monkeypatch.setattr(lingering, "REMEMBERED_KEYS", 2)
    for key in "abc":
        gate = worker.gate()
        await worker.cut_off(gate.block, gate.entered.is_set, key)
        await worker.runs_until_opened(gate, key)
    assert list(worker.lingering._ended) == ["b", "c"]
    assert worker.may_run("a", within=PATIENCE) and not worker.may_run("a")


@on_both_loops
async def test_an_attempt_that_a_frozen_heap_hides_stays_in_doubt(worker):
    async def tool():
        gc.freeze()
        refuse()

    try:
        await worker.fail(tool, ValueError)
        assert worker.may_run("key")
    finally:
        gc.unfreeze()


@on_both_loops
async def test_searching_does_not_disturb_a_thread_that_builds_tuples(worker):
    stop = threading.Event()

    def build():
        while not stop.is_set():
            tuple(number for number in range(1000))

    building = in_default_pool(build)
    try:
        for _ in range(10):
            await worker.fail(raising(ValueError)[1])
    finally:
        stop.set()
    await building


@pytest.fixture
def child():
    code = "from onceward.runtime.processes import *; print(this_process(), flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        process.token = process.stdout.readline().strip()
        yield process
        process.kill()


def reaches(child, status):
    asyncio.run(until(lambda: psutil.Process(child.pid).status() == status))


def test_a_token_is_short_stable_and_hides_the_host():
    assert this_process() == this_process() and len(this_process()) < 50
    assert socket.gethostname() not in this_process().split("-")
    assert not has_ended(this_process())


def test_a_process_has_ended_only_once_it_is_dead(child):
    assert child.token != this_process() and not has_ended(child.token)
    child.send_signal(signal.SIGSTOP)
    reaches(child, psutil.STATUS_STOPPED)
    assert not has_ended(child.token) and not processes._has_ended_elsewhere(child.pid)
    child.kill()
    reaches(child, psutil.STATUS_ZOMBIE)
    assert has_ended(child.token) and processes._has_ended_elsewhere(child.pid)
    child.wait()
    assert has_ended(child.token) and processes._has_ended_elsewhere(child.pid)


@linux_only
def test_a_process_whose_pid_was_reused_has_ended(child):
    table, pid, started = child.token.split("-")
    assert has_ended(f"{table}-{pid}-{int(started) - 1}")


def test_nothing_is_concluded_from_a_foreign_or_malformed_token(child):
    child.kill()
    child.wait()
    table, pid, started = child.token.split("-")
    tokens = ["", "junk", f"{'0' * 16}-{pid}-{started}", f"{table}-{pid}", f"{child.token}\n"]
    tokens += [f"{table}-{bad}-{started}" for bad in ("0", "-1", "x", "9" * 30)]
    assert not any(map(has_ended, tokens))


def test_a_fork_has_a_token_of_its_own():
    code = """
import os
from onceward.runtime.processes import this_process
print(this_process(), flush=True)
os.wait() if os.fork() else print(this_process())
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    parent, fork = output.decode().split()
    assert parent != fork and has_ended(parent) and has_ended(fork)
