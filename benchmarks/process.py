"""Run a command to completion, and monitor the memory of its process tree."""

import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SAMPLE_INTERVAL_SECONDS = 0.5
# How long descendants may outlive the command before they are killed.
EXIT_TIMEOUT_SECONDS = 1
MAX_STDERR_CHARACTERS = 2000

type Command = Sequence[object]


class BenchmarkError(Exception):
    """A case produced no measurement."""


@dataclass(frozen=True)
class CommandResult:
    """The output and resource use of a successful command."""

    stdout: str
    seconds: float
    peak_mb: dict[str, int]
    """The peak resident size of the largest "python" process and of the largest "java" process."""


class _ProcessMonitor(threading.Thread):
    """Samples the memory of a process and its descendants, and kills them at `deadline`."""

    def __init__(self, root: psutil.Process, deadline: float) -> None:
        super().__init__()
        self.peak_mb: dict[str, int] = {}
        self.timed_out = False
        self._root = root
        self._deadline = deadline
        self._processes: set[psutil.Process] = set()
        self._stop_requested = threading.Event()

    def run(self) -> None:
        while not self._stop_requested.wait(SAMPLE_INTERVAL_SECONDS):
            with suppress(psutil.Error):
                self._processes.update([self._root, *self._root.children(recursive=True)])
            for process in self._processes:
                with suppress(psutil.Error, OSError):
                    process_type = "java" if process.name() == "java" else "python"
                    size_mb = _read_peak_bytes(process) >> 20
                    self.peak_mb[process_type] = max(self.peak_mb.get(process_type, 0), size_mb)
            if time.perf_counter() > self._deadline:
                self.timed_out = True
                _kill_processes(self._processes)

    def stop(self) -> None:
        """Stop sampling, and kill the remaining descendants so that the next case runs on an idle machine."""
        self._stop_requested.set()
        self.join()
        _, alive = psutil.wait_procs(list(self._processes), EXIT_TIMEOUT_SECONDS)
        _kill_processes(alive)


def run_command(
    command: Command, *, cwd: Path, env: Mapping[str, str], timeout: float, expected_exit_code: int = 0
) -> CommandResult:
    """Run a command, and raise BenchmarkError if it times out or has an unexpected exit code.

    Args:
        command: The program and its arguments, which are converted to strings.
        cwd: The working directory.
        env: The whole environment.
        timeout: The number of seconds after which the process tree is killed.
        expected_exit_code: The exit code that counts as success.
    """
    # Output goes to files, since a pipe would stay open for as long as the JVM outlives the command.
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=env, stdout=stdout, stderr=stderr)
        monitor = _ProcessMonitor(psutil.Process(process.pid), deadline=start_time + timeout)
        monitor.start()
        try:
            exit_code = process.wait()
            seconds = time.perf_counter() - start_time
        finally:
            monitor.stop()
        stdout.seek(0)
        stderr.seek(0)
        if monitor.timed_out or exit_code != expected_exit_code:
            reason = f"timed out after {timeout:g} s" if monitor.timed_out else f"exit code {exit_code}"
            raise BenchmarkError(f"{reason}\n{stderr.read()[-MAX_STDERR_CHARACTERS:]}")
        return CommandResult(stdout.read(), seconds, monitor.peak_mb)


def _read_peak_bytes(process: psutil.Process) -> int:
    """Return the peak resident size on Linux, which covers peaks between samples, and the current one elsewhere."""
    if not process.is_running():
        return 0
    if psutil.LINUX:
        match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        if match:
            return int(match[1]) << 10
    return process.memory_info().rss


def _kill_processes(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
