"""Convert a path or URI from the user to a local path or a Hadoop path."""

import os
import re

lazy from pyspark.sql import SparkSession

from sparkcf.engine.spark.internals import get_hadoop_configuration
from sparkcf.errors import UserError
from sparkcf.io.filesystem.base import FileSystemPath, PathLike
from sparkcf.io.filesystem.hadoop import HadoopPath
from sparkcf.io.filesystem.local import LocalPath
from sparkcf.redaction import register_credentials

_URI_SCHEME = re.compile(r"[a-zA-Z][\w+.-]*:/")


def resolve_path(spark: SparkSession, path: PathLike) -> FileSystemPath:
    """Return `path` as an absolute path, interpreted as `spark` would: without a scheme, it is on `fs.defaultFS`.

    Raises:
        UserError: `path` is empty, names a table, or is a URI that Hadoop rejects.
    """
    if isinstance(path, FileSystemPath):
        return path
    text = os.fspath(path)
    if not text.strip():
        raise UserError("a path is empty.")
    reject_table_name(text)
    register_credentials(text)
    if text.startswith("file:"):
        return LocalPath(os.path.abspath(re.sub(r"^file:(//)?", "", text)))
    if not _URI_SCHEME.match(text) and _is_default_file_system_local(spark):
        return LocalPath(os.path.abspath(os.path.expanduser(text)))
    return HadoopPath.from_string(text, spark.sparkContext)


def reject_table_name(path: str) -> None:
    """Raise `UserError` if `path` has the form `table:NAME`, which would be interpreted as a relative directory."""
    if path.startswith("table:"):
        raise UserError(f"{path} names a table, and outputs and models must be directories: give a directory path.")


def _is_default_file_system_local(spark: SparkSession) -> bool:
    return get_hadoop_configuration(spark.sparkContext).get("fs.defaultFS").startswith("file:")
