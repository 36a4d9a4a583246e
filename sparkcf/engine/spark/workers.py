"""Validate the executors' Python and ship sparkcf to it, once per Spark context."""

import re
import sys
import tempfile
import weakref
from pathlib import Path

from py4j.protocol import Py4JJavaError
from pyspark import SparkContext, cloudpickle
from pyspark.errors import PySparkException

from sparkcf.engine.spark import worker_probe
from sparkcf.engine.spark.internals import get_temporary_directory, has_python_file
from sparkcf.engine.spark.session import PACKAGE_DIRECTORY, PACKAGE_ZIP_NAME, is_local, zip_package
from sparkcf.errors import UserError

ENVIRONMENT_HINT = (
    "Install the required packages on every executor, select a Python that has them with "
    "--conf spark.pyspark.python=PATH, or ship a packed environment with ./submit.sh --environment ARCHIVE."
)

# The probe runs on executors that may not have sparkcf yet.
cloudpickle.register_pickle_by_value(worker_probe)

_prepared_contexts: weakref.WeakSet[SparkContext] = weakref.WeakSet()


def prepare_workers(spark_context: SparkContext) -> None:
    """Validate the Python workers of `spark_context`, preload the kernels' libraries, and ship sparkcf if necessary.

    Raises:
        UserError: The executors' Python does not start, or a required package is missing or outdated.
    """
    if spark_context in _prepared_contexts:
        return
    reports = _probe_workers(spark_context)
    for python_description, problems, _ in reports:
        if problems:
            raise UserError(
                f"the executors' Python ({python_description}) {' and '.join(problems)}. {ENVIRONMENT_HINT}"
            )
    all_have_sparkcf = all(has_sparkcf for _, _, has_sparkcf in reports)
    # On a cluster, the installed sparkcf may be another version than the driver's.
    if not (is_local(spark_context.master or "") and all_have_sparkcf):
        _ship_package(spark_context)
    _prepared_contexts.add(spark_context)


def _probe_workers(spark_context: SparkContext) -> list[tuple[str, list[str], bool]]:
    """Run `probe_worker` once per task slot, and return the reports."""
    task_count = spark_context.defaultParallelism
    try:
        return spark_context.parallelize(range(task_count), task_count).map(worker_probe.probe_worker).collect()
    except (Py4JJavaError, PySparkException) as error:
        problem = _parse_startup_failure(str(error))
        if problem is None:
            raise
        raise UserError(f"the executors' Python {problem}. {ENVIRONMENT_HINT}") from None


def _parse_startup_failure(error_text: str) -> str | None:
    """Return why no Python worker could start, or None if Spark's `error_text` reports another failure."""
    if match := re.search(r"Python in worker has different version:? \(?(\d+)\D+(\d+)", error_text):
        driver_version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return f"is version {match[1]}.{match[2]}, and must be the driver's {driver_version}"
    if match := re.search(r'Cannot run program "(.*?)"', error_text):
        return f"({match[1]}) was not found"
    if match := re.search(r"Error from python worker:\s+(.*)", error_text):
        return f"did not start: {match[1]}"
    return None


def _ship_package(spark_context: SparkContext) -> None:
    """Add sparkcf to the executors' import path. A driver that runs from a zip file has already shipped that file."""
    if PACKAGE_DIRECTORY.is_dir() and not has_python_file(spark_context, PACKAGE_ZIP_NAME):
        zip_directory = Path(tempfile.mkdtemp(dir=get_temporary_directory(spark_context)))
        spark_context.addPyFile(str(zip_package(zip_directory)))
