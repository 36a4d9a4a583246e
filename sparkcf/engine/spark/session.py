"""Get the caller's Spark session or start one, and check what Spark requires of this machine.

`submit.sh` imports this module before Spark starts, so PySpark is imported lazily.
"""

import os
import shutil
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

lazy import pyspark
lazy from pyspark import SparkConf
lazy from pyspark.errors import PySparkRuntimeError
lazy from pyspark.java_gateway import launch_gateway
lazy from pyspark.sql import SparkSession

import sparkcf
from sparkcf.engine.spark.internals import get_instantiated_session, has_gateway, initialize_gateway
from sparkcf.errors import UserError

MIB = 1 << 20
GIB = 1 << 30

PACKAGE_DIRECTORY = Path(sparkcf.__file__).parent
PACKAGE_ZIP_NAME = "sparkcf.zip"

MIN_SPARK_VERSION = (4, 3)
MAX_LOCAL_HEAP_GIB = 16
MAX_JVM_OUTPUT_CHARACTERS = 1500

# Defaults for the sessions that sparkcf starts. Properties passed to spark-submit override them.
DEFAULT_PROPERTIES = {
    "spark.app.name": "sparkcf",
    "spark.ui.showConsoleProgress": "false",
    # Packed arrays compress poorly, and they are transferred to Python in every iteration.
    "spark.rdd.compress": "false",
    "spark.shuffle.compress": "false",
    "spark.broadcast.compress": "false",
    # A partition becomes one Arrow table in a Python worker.
    "spark.sql.files.maxPartitionBytes": "32m",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "250000",
    "spark.sql.session.timeZone": "UTC",
    # Reuse freed memory: a page fault on every temporary array costs more than the arithmetic.
    "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": str(256 * MIB),
    "spark.executorEnv.MALLOC_MMAP_THRESHOLD_": str(256 * MIB),
}
# Additional defaults for a local master.
LOCAL_PROPERTIES = {
    "spark.ui.enabled": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.python.unix.domain.socket.enabled": "true",
    "spark.python.unix.domain.socket.dir": "/tmp",  # A socket's path is limited to about 100 characters.
}
# The local JVM only forwards bytes. Its optimizing compiler would take cores from the kernels throughout a short job,
# and its heap grows faster with huge pages. In UTC, no ORC timestamp falls into a daylight-saving gap.
LOCAL_JVM_OPTIONS = (
    "-XX:+IgnoreUnrecognizedVMOptions -XX:TieredStopAtLevel=1 -XX:+UseTransparentHugePages -Duser.timezone=UTC"
)

CONNECT_ENVIRONMENT_VARIABLES = ("SPARK_REMOTE", "SPARK_CONNECT_MODE_ENABLED")
SPARK_CONNECT_ERROR_MESSAGE = (
    "sparkcf needs RDDs, broadcasts and barrier stages, which Spark Connect does not support. Run it in a classic "
    "session: unset SPARK_REMOTE, and pass --master to spark-submit instead of --remote."
)


def get_or_create_session(spark: SparkSession | None = None) -> SparkSession:
    """Return `spark` if it is not None, else the existing session, else a new one.

    Raises:
        UserError: PySpark is too old, the session would use Spark Connect, or the JVM does not start.
    """
    require_spark_version()
    if spark is None and any(os.environ.get(name) for name in CONNECT_ENVIRONMENT_VARIABLES):
        raise UserError(SPARK_CONNECT_ERROR_MESSAGE)
    session = spark or SparkSession.getActiveSession() or get_instantiated_session() or _start_session()
    if type(session).__module__.startswith("pyspark.sql.connect"):
        raise UserError(SPARK_CONNECT_ERROR_MESSAGE)
    return session


def is_local(master: str) -> bool:
    """Return whether the master URL `master` is `local` or `local[...]`."""
    return master.split("[")[0] == "local"


def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return os.process_cpu_count() or 1


def get_machine_memory() -> int:
    """Return the physical memory of this machine in bytes."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def get_local_heap_size() -> str:
    """Return `spark.driver.memory` for local mode, in which the driver's JVM is also the executor.

    The heap is a quarter of the machine's memory, from 1 to MAX_LOCAL_HEAP_GIB GiB. NumPy needs the rest.
    """
    heap_gib = get_machine_memory() // 4 // GIB
    return f"{min(max(heap_gib, 1), MAX_LOCAL_HEAP_GIB)}g"


def require_java() -> None:
    """Raise `UserError` unless there is a `java` executable in JAVA_HOME or, if that is unset, on PATH."""
    java_home = os.environ.get("JAVA_HOME")
    if java_home:
        executable = os.path.join(java_home, "bin", "java")
        problem = f"JAVA_HOME ({java_home}) has no bin/java"
    else:
        executable = "java"
        problem = "java is not on PATH"
    if not shutil.which(executable):
        raise UserError(
            f"Java 17 is needed and {problem}: install it with 'apt install openjdk-17-jre-headless' or "
            "'brew install openjdk@17'."
        )


def require_spark_version() -> None:
    """Raise `UserError` if PySpark is too old. SPARK_HOME can put an older PySpark ahead of the installed one."""
    major_minor = tuple(int(number) for number in pyspark.__version__.split(".")[:2])
    if major_minor < MIN_SPARK_VERSION:
        required_version = ".".join(map(str, MIN_SPARK_VERSION))
        raise UserError(
            f"Spark {required_version} or later is required, and {Path(pyspark.__file__).parent} is version "
            f"{pyspark.__version__}: upgrade it, or unset SPARK_HOME to use the installed pyspark."
        )


def zip_package(output_directory: Path) -> Path:
    """Write the source of sparkcf to an importable zip file in `output_directory`, and return the file's path."""
    zip_path = output_directory / PACKAGE_ZIP_NAME
    with zipfile.ZipFile(zip_path, "w", strict_timestamps=False) as archive:
        for path in sorted(PACKAGE_DIRECTORY.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                archive.write(path, path.relative_to(PACKAGE_DIRECTORY.parent))
    return zip_path


@contextmanager
def suppress_pandas_warning() -> Iterator[None]:
    """Hide PySpark's warning about pandas 3, which does not apply: sparkcf converts nothing to or from pandas."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)
        yield


@suppress_pandas_warning()
def _start_session() -> SparkSession:
    """Start a session with the default properties, in the JVM of spark-submit or else in a new one."""
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    if not is_submitted and not has_gateway():
        _launch_jvm()
    initialize_gateway()  # With a gateway, SparkConf() loads the properties that the JVM was started with.
    conf = SparkConf().setIfMissing("spark.master", f"local[{count_cores()}]")
    properties = dict(DEFAULT_PROPERTIES)
    if is_local(conf.get("spark.master") or ""):
        properties |= LOCAL_PROPERTIES
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    if not is_submitted:
        properties["spark.log.level"] = "OFF"
    for key, value in properties.items():
        conf.setIfMissing(key, value)
    return SparkSession.builder.config(conf=conf).getOrCreate()


def _launch_jvm() -> None:
    """Launch a JVM whose output goes to a temporary file, and is shown only if the launch fails."""
    require_java()
    conf = SparkConf(loadDefaults=False)
    conf.set("spark.master", f"local[{count_cores()}]")
    conf.set("spark.driver.memory", os.environ.get("SPARK_DRIVER_MEMORY") or get_local_heap_size())
    conf.set("spark.driver.defaultJavaOptions", LOCAL_JVM_OPTIONS)
    with tempfile.TemporaryFile("w+") as output_file:
        try:
            gateway = launch_gateway(conf, {"stdout": output_file, "stderr": output_file})
        except PySparkRuntimeError:
            output_file.seek(0)
            output_tail = output_file.read()[-MAX_JVM_OUTPUT_CHARACTERS:]
            raise UserError(f"Spark did not start; it needs Java 17 or 21. JVM output:\n{output_tail}") from None
    initialize_gateway(gateway)
