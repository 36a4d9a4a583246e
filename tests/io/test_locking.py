"""Directory locks: `flock` on the local disk, and leases through Hadoop."""

import subprocess
import sys
import time

import pytest

from sparkcf.errors import LockError
from sparkcf.io import locking
from sparkcf.io.filesystem import LocalPath, resolve_path
from sparkcf.io.locking import LEASE_DIRECTORY, LOCK_FILE, lock_directory

# Locks the directory in argv[1], prints a line, and blocks.
LOCK_HOLDER_PROGRAM = """
import sys
from sparkcf.io.filesystem import LocalPath
from sparkcf.io.locking import lock_directory

with lock_directory(LocalPath(sys.argv[1])):
    print("locked", flush=True)
    input()
"""


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(locking, "FLOCK_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(locking, "HEARTBEAT_SECONDS", 0.2)


@pytest.fixture(params=["local", "remote"])
def directory(request, spark, remote, tmp_path):
    remote_uri, _ = remote
    path = resolve_path(spark, tmp_path if request.param == "local" else f"{remote_uri}/{tmp_path.name}")
    path.make_dirs()
    return path


def test_lock_directory_admits_one_holder_at_a_time(directory, monkeypatch):
    monkeypatch.setattr(locking, "MAX_MISSED_HEARTBEATS", 300)  # The lease must not expire on a busy machine.
    with lock_directory(directory) as verify_lock:
        with pytest.raises(LockError, match=r"another run holds the lock .* process \d+"), lock_directory(directory):
            pytest.fail("the lock has two holders")
        verify_lock()
    with lock_directory(directory) as verify_lock:
        verify_lock()


def test_verify_lock_after_takeover_raises(directory):
    with lock_directory(directory) as verify_lock:
        (directory / LOCK_FILE).delete()
        (directory / LEASE_DIRECTORY).delete()
        with lock_directory(directory), pytest.raises(LockError):
            verify_lock()


def test_flock_of_killed_process_is_released(tmp_path):
    directory = LocalPath(str(tmp_path))
    command = [sys.executable, "-c", LOCK_HOLDER_PROGRAM, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "locked\n"
        with pytest.raises(LockError, match=f"process {holder.pid} "), lock_directory(directory):
            pytest.fail("the lock has two holders")
        holder.kill()
    with lock_directory(directory) as verify_lock:
        verify_lock()


def test_lease_without_heartbeats_expires(spark, remote):
    remote_uri, _ = remote
    directory = resolve_path(spark, f"{remote_uri}/expired-lease")
    (directory / LEASE_DIRECTORY).make_dirs()
    (directory / LEASE_DIRECTORY / "expired").write_text(f"process 1 on other-host\n{time.time()}")
    with lock_directory(directory) as verify_lock:
        verify_lock()
    assert (directory / LEASE_DIRECTORY).list_children() == []
