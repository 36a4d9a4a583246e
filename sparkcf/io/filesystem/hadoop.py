"""Paths on a Hadoop file system, such as HDFS or an object store."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy from py4j.protocol import Py4JJavaError
lazy from pyspark import SparkContext
lazy from pyspark.errors import PySparkException

from sparkcf.engine.spark.internals import create_java_array, get_hadoop_configuration, get_jvm
from sparkcf.errors import UserError
from sparkcf.io.filesystem.base import FileSystemPath
from sparkcf.redaction import redact

ATOMIC_RENAME_SCHEMES = ("hdfs", "webhdfs", "swebhdfs", "viewfs")


@dataclass(frozen=True)
class HadoopPath(FileSystemPath):
    """A path that is accessed through the driver's JVM, and therefore with Spark's credentials."""

    file_system: Any = field(compare=False, repr=False)
    """The Java object `org.apache.hadoop.fs.FileSystem`."""
    jvm: Any = field(compare=False, repr=False)
    """The Py4J view of the JVM."""

    @staticmethod
    def from_string(text: str, spark_context: SparkContext) -> HadoopPath:
        """Qualify `text` by the Hadoop configuration of `spark_context`. Raises `UserError` if Hadoop rejects it."""
        jvm = get_jvm(spark_context)
        with _translate_java_errors(text, UserError):
            java_path = jvm.org.apache.hadoop.fs.Path(text)
            file_system = java_path.getFileSystem(get_hadoop_configuration(spark_context))
            return HadoopPath(file_system.makeQualified(java_path).toString(), file_system, jvm)

    def _with_text(self, text: str) -> FileSystemPath:
        return HadoopPath(text, self.file_system, self.jvm)

    def _to_java_path(self, text: str) -> Any:
        return self.jvm.org.apache.hadoop.fs.Path(text)

    def _call(self, method_name: str, *args: Any) -> Any:
        """Call a method of the Java `FileSystem`, with this path as the first argument."""
        with _translate_java_errors(self.text):
            return getattr(self.file_system, method_name)(self._to_java_path(self.text), *args)

    def _to_sorted_paths(self, statuses: Any) -> list[FileSystemPath]:
        """Return the paths of a Java `FileStatus` array, which may be null."""
        return sorted(self._with_text(status.getPath().toString()) for status in statuses or ())

    def _scan_directory(self) -> list[tuple[str, bool]]:
        return [(status.getPath().getName(), status.isDirectory()) for status in self._call("listStatus")]

    @property
    def uri(self) -> str:
        return self.text

    def exists(self) -> bool:
        return self._call("exists")

    def is_dir(self) -> bool:
        return self._call("isDirectory")

    def get_size(self) -> int:
        return self._call("getFileStatus").getLen()

    def get_mode(self) -> int:
        return self._call("getFileStatus").getPermission().toShort()

    def set_mode(self, mode: int) -> None:
        if mode != self.get_mode():
            self._call("setPermission", self.jvm.org.apache.hadoop.fs.permission.FsPermission(f"{mode:04o}"))

    def copy_ownership(self, source: FileSystemPath) -> bool:
        assert isinstance(source, HadoopPath)
        source_status = source._call("getFileStatus")
        own_status = self._call("getFileStatus")
        if source_status.hasAcl():
            self._call("modifyAclEntries", source._call("getAclStatus").getEntries())
        with suppress(OSError):
            if own_status.getGroup() != source_status.getGroup():
                self._call("setOwner", None, source_status.getGroup())
            if own_status.getOwner() != source_status.getOwner():
                self._call("setOwner", source_status.getOwner(), None)
        return self._call("getFileStatus").getGroup() == source_status.getGroup()

    def read_prefix(self, byte_count: int) -> bytes:
        with closing(self._call("open")) as stream, _translate_java_errors(self.text):
            io_utils = self.jvm.org.apache.commons.io.IOUtils
            return bytes(io_utils.toByteArray(stream, min(byte_count, self.get_size())))

    def list_children(self) -> list[FileSystemPath]:
        return self._to_sorted_paths(self._call("listStatus"))

    def expand_glob(self) -> list[FileSystemPath]:
        if self.exists():
            return [self]
        return self._to_sorted_paths(self._call("globStatus"))

    def make_dirs(self) -> None:
        if not self._call("mkdirs"):
            raise OSError(f"cannot create {self}")

    def delete(self) -> None:
        # Py4J has no keyword arguments, so here and below variables name the boolean parameters.
        recursive = True
        self._call("delete", recursive)

    def rename(self, target: FileSystemPath) -> None:
        # If the target is an existing directory, Hadoop moves the source into it and reports success.
        if target.exists() or not self._call("rename", self._to_java_path(target.text)):
            raise OSError(f"cannot rename {self} to {target}")

    def replace(self, target: FileSystemPath) -> None:
        hadoop_fs = self.jvm.org.apache.hadoop.fs
        file_system = self.file_system
        source_path = self._to_java_path(self.text)
        target_path = self._to_java_path(target.text)
        with _translate_java_errors(target.text):
            conf = file_system.getConf()
            if file_system.getScheme() in ATOMIC_RENAME_SCHEMES:
                options = create_java_array(hadoop_fs.Options.Rename, [hadoop_fs.Options.Rename.OVERWRITE])
                file_context = hadoop_fs.FileContext.getFileContext(file_system.getUri(), conf)
                file_context.rename(source_path, target_path, options)
            else:
                # An object store has no atomic rename, but it creates an object atomically.
                delete_source = True
                overwrite = True
                hadoop_fs.FileUtil.copy(
                    file_system, source_path, file_system, target_path, delete_source, overwrite, conf
                )
        # With a checksum file next to it, Hadoop would reject the file after a manual edit.
        (target.parent / f".{target.name}.crc").delete()

    @contextmanager
    def open_local_copy(self) -> Iterator[Path]:
        delete_source = False
        omit_checksum_files = True
        with tempfile.TemporaryDirectory() as temporary_directory:
            with _translate_java_errors(self.text):
                source_path = self._to_java_path(self.text)
                target_path = self._to_java_path(f"file://{temporary_directory}/{self.name}")
                self.file_system.copyToLocalFile(delete_source, source_path, target_path, omit_checksum_files)
            yield Path(temporary_directory, self.name)

    @contextmanager
    def create_from_local(self) -> Iterator[Path]:
        delete_source = False
        overwrite = True
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield Path(temporary_directory, self.name)
            with _translate_java_errors(self.text):
                source_path = self._to_java_path(f"file://{temporary_directory}/{self.name}")
                target_path = self._to_java_path(self.text)
                self.file_system.copyFromLocalFile(delete_source, overwrite, source_path, target_path)


@contextmanager
def _translate_java_errors(path: str, error_type: type[Exception] = OSError) -> Iterator[None]:
    """Raise a Java exception inside the `with` block as `error_type`, with a redacted message that names `path`."""
    try:
        yield
    except Py4JJavaError as error:
        raise error_type(redact(f"{path}: {error.java_exception.getMessage()}")) from None
    except PySparkException as error:  # PySpark converts IllegalArgumentException, which a malformed URL raises.
        raise error_type(redact(f"{path}: {error}")) from None
