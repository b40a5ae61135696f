"""Naming this process, so that another can tell when it is gone."""

import functools
import hashlib
import os
import re
import socket
import sys
from pathlib import Path

_LINUX = sys.platform == "linux"
_TOKEN = re.compile(r"([0-9a-f]{16})-([1-9][0-9]{0,8})-([0-9]{1,20})")


def this_process() -> str:
    return _token(os.getpid())


def has_ended(token: str) -> bool:
    """True only if that process was on our process table, and is provably gone."""
    match = _TOKEN.fullmatch(token)
    if not match or not this_process().startswith(match[1]):
        return False
    pid, started = int(match[2]), int(match[3])
    return _has_ended_on_linux(pid, started) if _LINUX else _has_ended_elsewhere(pid)


@functools.lru_cache(maxsize=1)
def _token(pid: int) -> str:
    """Cached by pid, because a fork inherits the cache."""
    try:
        table, started = _identity_on_linux(pid) if _LINUX else _identity_elsewhere()
    except OSError:  # A table of its own, so that nobody draws conclusions.
        table, started = os.urandom(16).hex(), 0
    digest = hashlib.sha256(os.fsencode(f"{socket.gethostname()} {table}")).hexdigest()
    return f"{digest[:16]}-{pid}-{started}"


def _identity_on_linux(pid: int) -> tuple[str, int]:
    own = Path("/proc/self")
    if own.readlink().name != str(pid):
        raise OSError("/proc belongs to another pid namespace")
    table = [Path("/proc/sys/kernel/random/boot_id").read_text(), (own / "ns/pid").readlink().name]
    if (clock := own / "ns/time").exists():  # It shifts the start times that we read.
        table.append(clock.readlink().name)
    return " ".join(table), _status(pid)[1]


def _has_ended_on_linux(pid: int, started: int) -> bool:
    try:
        os.kill(pid, 0)  # Sends nothing. /proc may hide the processes of other users.
    except OSError as error:
        if isinstance(error, ProcessLookupError):
            return True
    try:
        is_dead, started_now = _status(pid)
    except OSError:
        return False
    return is_dead or started_now != started


def _status(pid: int) -> tuple[bool, int]:
    """Whether it is dead, and its start in ticks since boot. psutil's would follow the clock."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    state, threads, started = fields[0], int(fields[17]), int(fields[19])
    return state == b"Z" and threads <= 1, started  # Threads can outlive the main one.


def _identity_elsewhere() -> tuple[str, int]:
    import psutil

    # The boot time tells apart machines of one name.
    return str(round(psutil.boot_time())), round(psutil.Process().create_time())


def _has_ended_elsewhere(pid: int) -> bool:
    """Here, setting the clock could explain any other start time."""
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)
