"""Access to the private members of PySpark and Py4J. Review this file when upgrading Spark."""

from typing import Any

lazy from pyspark import SparkContext
lazy from pyspark.sql import SparkSession


def get_instantiated_session() -> SparkSession | None:
    """Return the session that any thread of this process has created. `getActiveSession` covers only this thread."""
    return SparkSession._instantiatedSession


def has_gateway() -> bool:
    """Return whether this process is connected to a JVM."""
    return SparkContext._gateway is not None


def initialize_gateway(gateway: Any = None) -> None:
    """Connect PySpark to a JVM unless it is connected: through `gateway`, or by default to that of spark-submit."""
    SparkContext._ensure_initialized(gateway=gateway)


def create_java_array(java_class: Any, elements: list[Any]) -> Any:
    """Return a Java array of type `java_class` that holds `elements`."""
    gateway: Any = SparkContext._gateway
    array = gateway.new_array(java_class, len(elements))
    for index, element in enumerate(elements):
        array[index] = element
    return array


def get_jvm(spark_context: SparkContext) -> Any:
    """Return the Py4J view of the JVM of `spark_context`, whose attributes are Java packages."""
    return spark_context._jvm


def get_java_context(spark_context: SparkContext) -> Any:
    """Return the `JavaSparkContext` behind `spark_context`, or None once it is stopped."""
    return spark_context._jsc


def is_stopped(spark_context: SparkContext) -> bool:
    """Return whether `spark_context` has been stopped."""
    return get_java_context(spark_context) is None


def get_jvm_conf(spark_context: SparkContext) -> Any:
    """Return the live Scala `SparkConf` of `spark_context`. Unlike PySpark's copy, it parses sizes such as "1g"."""
    return get_java_context(spark_context).sc().conf()


def get_hadoop_configuration(spark_context: SparkContext) -> Any:
    """Return the live Hadoop `Configuration` of `spark_context`."""
    return get_java_context(spark_context).hadoopConfiguration()


def get_max_concurrent_tasks(spark_context: SparkContext) -> int:
    """Return the number of tasks that the registered executors of `spark_context` can run at the same time."""
    scala_context = get_java_context(spark_context).sc()
    default_profile = scala_context.resourceProfileManager().resourceProfileFromId(0)
    return scala_context.maxNumConcurrentTasks(default_profile)


def has_python_file(spark_context: SparkContext, file_name: str) -> bool:
    """Return whether `file_name` was added to `spark_context` by `--py-files` or `addPyFile`."""
    return file_name in (spark_context._python_includes or ())


def get_temporary_directory(spark_context: SparkContext) -> str:
    """Return the driver's temporary directory for `spark_context`, which Spark deletes on exit."""
    return spark_context._temp_dir
