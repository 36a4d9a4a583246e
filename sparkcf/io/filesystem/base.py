"""`FileSystemPath`: the interface that local paths and Hadoop paths both implement."""

import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

type PathLike = str | os.PathLike[str] | FileSystemPath

# A root directory or one of its children, with an optional scheme and authority: "/", "/a" or "hdfs://host/a".
_TOP_LEVEL_PATH = re.compile(r"([^/]+:(//[^/]*)?)?/[^/]*")


@dataclass(frozen=True, order=True)
class FileSystemPath(ABC):
    """An absolute path. Failures of the file system are raised as `OSError`."""

    text: str
    """The path as a string: a plain path if it is local, else a URI."""

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> FileSystemPath:
        return self._with_text(f"{self.text.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        """The last component of the path."""
        return self.text.rsplit("/", 1)[-1]

    @property
    def parent(self) -> FileSystemPath:
        """The parent directory. The root directory is its own parent."""
        parent_text = self.text.rsplit("/", 1)[0]
        if _TOP_LEVEL_PATH.fullmatch(self.text):
            parent_text += "/"
        return self._with_text(parent_text)

    def has_overlap(self, other: FileSystemPath) -> bool:
        """Return whether this path equals, contains or lies inside `other`, after following symbolic links."""
        own_prefix = self.resolve().text.rstrip("/") + "/"
        other_prefix = other.resolve().text.rstrip("/") + "/"
        return own_prefix.startswith(other_prefix) or other_prefix.startswith(own_prefix)

    def read_text(self) -> str:
        """Return the content of this file, decoded as UTF-8, without any byte-order mark."""
        with self.open_local_copy() as local_path:
            return local_path.read_text("utf-8-sig")

    def write_text(self, text: str) -> None:
        """Replace the content of this file with `text` atomically: a reader sees either the old or the new content."""
        temporary_file = self.parent / f".{self.name}.{uuid.uuid4().hex}.tmp"
        try:
            with temporary_file.create_from_local() as local_path, local_path.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            with suppress(OSError):
                temporary_file.delete()
            raise
        temporary_file.replace(self)

    def list_entries(self) -> list[str]:
        """Return the relative path of everything below this directory. A subdirectory's path ends in "/"."""
        entries = []
        for name, is_directory in sorted(self._scan_directory()):
            if is_directory:
                entries.append(f"{name}/")
                entries.extend(f"{name}/{entry}" for entry in (self / name).list_entries())
            else:
                entries.append(name)
        return entries

    def is_symlink(self) -> bool:
        """Return whether this path is a symbolic link. Only a local path can be one."""
        return False

    def resolve(self) -> FileSystemPath:
        """Return this path with symbolic links followed."""
        return self

    def flush(self) -> None:
        """Make this directory and its files durable. A Hadoop file system does so whenever a file is closed."""
        return

    @abstractmethod
    def _with_text(self, text: str) -> FileSystemPath:
        """Return the path `text` on the same file system."""

    @abstractmethod
    def _scan_directory(self) -> list[tuple[str, bool]]:
        """Return each child's name and whether it is a directory. A symbolic link is not one."""

    @property
    @abstractmethod
    def uri(self) -> str:
        """The URI for Spark's readers and writers."""

    @abstractmethod
    def exists(self) -> bool:
        """Return whether a file or directory exists at this path."""

    @abstractmethod
    def is_dir(self) -> bool:
        """Return whether this path is a directory."""

    @abstractmethod
    def get_size(self) -> int:
        """Return the size of this file in bytes."""

    @abstractmethod
    def get_mode(self) -> int:
        """Return the permission bits."""

    @abstractmethod
    def set_mode(self, mode: int) -> None:
        """Set the permission bits to `mode`. No call is made if they are equal: some file systems reject any."""

    @abstractmethod
    def copy_ownership(self, source: FileSystemPath) -> bool:
        """Copy the group, ACL and owner of `source` where permitted, and return whether the groups are now equal."""

    @abstractmethod
    def read_prefix(self, byte_count: int) -> bytes:
        """Return the first `byte_count` bytes of this file, or all of a shorter file."""

    @abstractmethod
    def list_children(self) -> list[FileSystemPath]:
        """Return the children of this directory, sorted by name."""

    @abstractmethod
    def expand_glob(self) -> list[FileSystemPath]:
        """Return this path if it exists, else the sorted paths that it matches as a glob pattern."""

    @abstractmethod
    def make_dirs(self) -> None:
        """Create this directory and its parents, unless they exist."""

    @abstractmethod
    def delete(self) -> None:
        """Delete this file, or this directory recursively. A missing path is not an error."""

    @abstractmethod
    def rename(self, target: FileSystemPath) -> None:
        """Move this file or directory to `target`, which must not exist."""

    @abstractmethod
    def replace(self, target: FileSystemPath) -> None:
        """Move this file to `target`, atomically replacing any file there."""

    @abstractmethod
    @contextmanager
    def open_local_copy(self) -> Iterator[Path]:
        """Yield a local path with the content of this file or directory, downloading it if it is remote."""

    @abstractmethod
    @contextmanager
    def create_from_local(self) -> Iterator[Path]:
        """Yield a local path to write to. After the `with` block, its content is at this path."""
