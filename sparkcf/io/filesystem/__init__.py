"""Paths on the local disk or on any Hadoop file system, behind one interface."""

from sparkcf.io.filesystem.base import FileSystemPath, PathLike
from sparkcf.io.filesystem.hadoop import HadoopPath
from sparkcf.io.filesystem.local import LocalPath
from sparkcf.io.filesystem.resolution import reject_table_name, resolve_path

__all__ = ["FileSystemPath", "HadoopPath", "LocalPath", "PathLike", "reject_table_name", "resolve_path"]
