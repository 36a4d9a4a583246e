"""Paths on a local or mounted file system."""

import errno
import glob
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sparkcf.errors import UserError
from sparkcf.io.filesystem.base import FileSystemPath

POSIX_ACL_ATTRIBUTES = ("system.posix_acl_access", "system.posix_acl_default")


@dataclass(frozen=True)
class LocalPath(FileSystemPath):
    """A local or mounted path. As in Spark, it must be the same path on every executor."""

    def _with_text(self, text: str) -> FileSystemPath:
        return LocalPath(text)

    def _scan_directory(self) -> list[tuple[str, bool]]:
        return [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in os.scandir(self.text)]

    @property
    def uri(self) -> str:
        return f"file://{self.text}"

    def is_symlink(self) -> bool:
        return os.path.islink(self.text)

    def resolve(self) -> FileSystemPath:
        try:
            os.stat(self.text)
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise UserError(f"{self} cannot be resolved: it is a symbolic link loop.") from None
        return LocalPath(os.path.realpath(self.text))

    def flush(self) -> None:
        directory = Path(self.text)
        for path in (directory, *directory.rglob("*")):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def exists(self) -> bool:
        return os.path.exists(self.text)

    def is_dir(self) -> bool:
        return os.path.isdir(self.text)

    def get_size(self) -> int:
        return os.path.getsize(self.text)

    def get_mode(self) -> int:
        return stat.S_IMODE(os.stat(self.text).st_mode)

    def set_mode(self, mode: int) -> None:
        if mode != self.get_mode():
            os.chmod(self.text, mode)

    def copy_ownership(self, source: FileSystemPath) -> bool:
        source_status = os.stat(source.text)
        with suppress(OSError):
            os.chown(self.text, uid=-1, gid=source_status.st_gid)
        for attribute in POSIX_ACL_ATTRIBUTES:
            with suppress(OSError, AttributeError):  # There is no ACL, or the platform has no extended attributes.
                os.setxattr(self.text, attribute, os.getxattr(source.text, attribute))
        with suppress(OSError):
            os.chown(self.text, uid=source_status.st_uid, gid=-1)
        return os.stat(self.text).st_gid == source_status.st_gid

    def read_prefix(self, byte_count: int) -> bytes:
        with open(self.text, "rb") as file:
            return file.read(byte_count)

    def list_children(self) -> list[FileSystemPath]:
        return [self / name for name in sorted(os.listdir(self.text))]

    def expand_glob(self) -> list[FileSystemPath]:
        if self.exists():
            return [self]
        return [LocalPath(match) for match in sorted(glob.glob(self.text, recursive=True))]

    def make_dirs(self) -> None:
        os.makedirs(self.text, exist_ok=True)

    def delete(self) -> None:
        if self.is_dir() and not self.is_symlink():
            shutil.rmtree(self.text)
        else:
            Path(self.text).unlink(missing_ok=True)

    def rename(self, target: FileSystemPath) -> None:
        if target.exists():
            raise FileExistsError(f"{target} exists")
        os.rename(self.text, target.text)

    def replace(self, target: FileSystemPath) -> None:
        os.replace(self.text, target.text)

    @contextmanager
    def open_local_copy(self) -> Iterator[Path]:
        yield Path(self.text)

    @contextmanager
    def create_from_local(self) -> Iterator[Path]:
        yield Path(self.text)
