"""An exclusive lock on a directory. A killed holder never leaves a stale lock that must be removed by hand.

A local directory is locked with `flock`. A Hadoop directory is locked with a lease: a file that the holder rewrites at
every heartbeat, and that another job may delete once the heartbeats have stopped.
"""

import fcntl
import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TextIO

from sparkcf.errors import LockError
from sparkcf.io.filesystem import FileSystemPath, LocalPath
from sparkcf.progress import logger

LOCK_FILE = ".lock"
LEASE_DIRECTORY = ".leases"

# The timeout for `flock`: long enough for the last process of a killed job to exit.
FLOCK_TIMEOUT_SECONDS = 3.0
FLOCK_RETRY_SECONDS = 0.1

HEARTBEAT_SECONDS = 10.0
# A lease expires after this many heartbeat intervals without a renewal.
MAX_MISSED_HEARTBEATS = 6
LEASE_POLLS_PER_HEARTBEAT = 5
LEASE_RETRIES_PER_HEARTBEAT = 10
MAX_LEASE_VERIFY_ATTEMPTS = 3

type LockVerifier = Callable[[], None]
"""Raises `LockError` if the lock has been lost."""


def lock_directory(directory: FileSystemPath) -> AbstractContextManager[LockVerifier]:
    """Return a context manager that holds the lock on `directory`, or raises `LockError` if another job holds it.

    The context manager yields a function to call before committing, which raises `LockError` if the lock was lost.
    """
    if isinstance(directory, LocalPath):
        return _hold_flock(directory)
    return _hold_lease(directory)


def _describe_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


@contextmanager
def _hold_flock(directory: FileSystemPath) -> Iterator[LockVerifier]:
    """Lock a file in `directory`, and write the holder's description to it."""
    lock_path = directory / LOCK_FILE
    with open(lock_path.text, "a+") as lock_file:
        if not _try_flock(lock_file, FLOCK_TIMEOUT_SECONDS):
            raise LockError(f"another run holds the lock on {directory}: {lock_path.read_text()}.")
        lock_file.truncate(0)
        lock_file.write(_describe_process())
        lock_file.flush()

        def verify_lock() -> None:
            if not lock_path.exists() or not os.path.samestat(os.fstat(lock_file.fileno()), os.stat(lock_path.text)):
                raise LockError(f"the lock on {directory} was removed while this run held it.")

        yield verify_lock


def _try_flock(file: TextIO, timeout_seconds: float) -> bool:
    """Return whether an exclusive lock on `file` was acquired within `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(FLOCK_RETRY_SECONDS)


@contextmanager
def _hold_lease(directory: FileSystemPath) -> Iterator[LockVerifier]:
    """Acquire a lease on `directory`, and renew it from a background thread."""
    lease = directory / LEASE_DIRECTORY / uuid.uuid4().hex
    stop_event = threading.Event()
    heartbeat_thread = threading.Thread(target=_send_heartbeats, args=(lease, stop_event), daemon=True)
    lease.parent.make_dirs()
    try:
        _acquire_lease(lease, directory)
        heartbeat_thread.start()
        yield lambda: _verify_lease(lease, directory)
    finally:
        stop_event.set()
        if heartbeat_thread.is_alive():
            heartbeat_thread.join()
        lease.delete()


def _acquire_lease(lease: FileSystemPath, directory: FileSystemPath) -> None:
    """Write `lease`, and back off while there are others. This needs no atomic create and no synchronized clocks."""
    _write_lease(lease)
    while not _is_only_lease(lease, directory):
        lease.delete()
        time.sleep(random.uniform(0, HEARTBEAT_SECONDS / LEASE_RETRIES_PER_HEARTBEAT))
        _wait_for_lease_expiry(directory)
        _write_lease(lease)


def _write_lease(lease: FileSystemPath) -> None:
    """Create or renew `lease`. The timestamp only serves to change the content."""
    lease.write_text(f"{_describe_process()}\n{time.time()}")


def _send_heartbeats(lease: FileSystemPath, stop_event: threading.Event) -> None:
    while not stop_event.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):  # A few missed heartbeats are harmless, and `_verify_lease` detects a lost lease.
            if lease.exists():
                _write_lease(lease)


def _verify_lease(lease: FileSystemPath, directory: FileSystemPath) -> None:
    """Raise `LockError` unless `lease` is the only lease on `directory`."""
    # Retry, because a competing job writes a lease, and deletes it as soon as it sees this one.
    for _ in range(MAX_LEASE_VERIFY_ATTEMPTS):
        if _is_only_lease(lease, directory):
            return
        time.sleep(HEARTBEAT_SECONDS / LEASE_RETRIES_PER_HEARTBEAT)
    raise LockError(f"this run lost its lock on {directory} to another run.")


def _is_only_lease(lease: FileSystemPath, directory: FileSystemPath) -> bool:
    return _read_leases(directory).keys() == {lease}


def _read_leases(directory: FileSystemPath) -> dict[FileSystemPath, str]:
    """Return the content of every lease on `directory`, which is "" for a lease that cannot be read."""
    contents = {}
    for path in (directory / LEASE_DIRECTORY).list_children():
        if path.name.startswith("."):
            continue
        try:
            content = path.read_text()
        except OSError, UnicodeDecodeError:  # The file is being replaced or deleted.
            content = ""
        # Any other file is not a lease, and must not be deleted as an expired one.
        if re.fullmatch(r"[0-9a-f]{32}", path.name) or re.match(r"process \d+ on ", content):
            contents[path] = content
    return contents


def _wait_for_lease_expiry(directory: FileSystemPath) -> None:
    """Poll the existing leases until they are released or expire. Raises `LockError` if one of them is renewed."""
    initial_contents = _read_leases(directory)
    deadline = time.monotonic() + MAX_MISSED_HEARTBEATS * HEARTBEAT_SECONDS
    if initial_contents:
        logger.info("%s is locked: waiting to see whether the holder renews its lease", directory)
    while initial_contents and time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / LEASE_POLLS_PER_HEARTBEAT)
        current_contents = _read_leases(directory)
        initial_contents = {lease: content for lease, content in initial_contents.items() if lease in current_contents}
        for lease, initial_content in initial_contents.items():
            content = current_contents[lease]
            if content and content != initial_content:
                raise LockError(f"another run holds the lock on {directory}: {content.splitlines()[0]}.")
    for expired_lease in initial_contents:
        expired_lease.delete()
