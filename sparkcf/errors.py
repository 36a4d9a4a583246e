"""Exceptions that are reported as a short message without a traceback, and their exit codes."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from sparkcf.redaction import redact

EXIT_FAILURE = 1
EXIT_USER_ERROR = 2
EXIT_GATE_FAILED = 3

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_HDFS_ERRNO_BY_MESSAGE = {"DiskSpace quota of": errno.EDQUOT, "DiskOutOfSpaceException": errno.ENOSPC}


class UserError(ValueError):
    """The input or the settings are invalid. The message names the cause and, where there is one, the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class GateFailedError(Exception):
    """A nightly run failed a quality gate. The message gives the reason."""


class LockError(Exception):
    """Another job holds the lock on a directory, or this job has lost the lock."""


class DiskFullError(OSError):
    """A write failed because a disk is full, or a quota or file size limit was reached."""

    def __str__(self) -> str:
        return str(self.strerror)


def get_exit_code(error: BaseException) -> int:
    """Return the process exit code for a job that ended with `error`."""
    if isinstance(error, GateFailedError):
        return EXIT_GATE_FAILED
    if isinstance(error, UserError):
        return EXIT_USER_ERROR
    return EXIT_FAILURE


def find_disk_full_errno(error: BaseException) -> int | None:
    """Return the errno if `error` reports a lack of disk space, else None."""
    if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS:
        return error.errno
    if isinstance(error, UserError | GateFailedError):
        return None
    # An error from Spark carries the cause only as text.
    error_text = str(error)
    errno_by_message = {os.strerror(code): code for code in _DISK_FULL_ERRNOS} | _HDFS_ERRNO_BY_MESSAGE
    for message, code in errno_by_message.items():
        if message in error_text:
            return code
    return None


@contextmanager
def translate_disk_full(output: object = "the output") -> Iterator[None]:
    """Raise a lack of disk space inside the `with` block as a `DiskFullError` whose message names `output`."""
    try:
        yield
    except DiskFullError:
        raise
    except Exception as error:
        code = find_disk_full_errno(error)
        if code is None:
            raise
        message = (
            f"the disk is full ({os.strerror(code)}): "
            f"free some space for {output} and in Spark's temporary directories, or raise the quota."
        )
        raise DiskFullError(code, redact(message)) from None


@contextmanager
def translate_write_errors(directory: object) -> Iterator[None]:
    """Raise an `OSError` inside the `with` block as a `UserError` that names `directory`, unless the disk is full."""
    try:
        yield
    except OSError as error:
        if find_disk_full_errno(error) is not None:
            raise
        raise UserError(f"cannot write to {directory}: {error}") from None
