"""Reject, before training, a model that does not fit in the memory of the driver or of the Python workers."""

import math
from typing import Any, Literal

lazy from pyspark.sql import SparkSession

from sparkcf.engine.spark.internals import get_jvm_conf
from sparkcf.engine.spark.session import GIB, MIB, get_machine_memory
from sparkcf.errors import UserError

# The interpreter, the libraries and one block with its temporary arrays.
BASE_PROCESS_BYTES = 400 * MIB
# The arrays themselves, their pickle, and the copy that a kernel prepares.
MODEL_COPY_COUNT = 3
# Spark's default `memoryOverhead` is a tenth of the heap, and at least this.
MIN_OVERHEAD_MIB = 384


def require_memory(spark: SparkSession, model_bytes: int, on_executors: bool) -> None:
    """Raise a `UserError` that lists the Spark options to set if the model does not fit in memory.

    Args:
        spark: The session whose memory limits apply.
        model_bytes: The size of the arrays that the driver holds and every Python worker receives a copy of.
        on_executors: Whether training runs on Spark's executors. If not, only the driver is checked.
    """
    conf = get_jvm_conf(spark.sparkContext)
    process_bytes = BASE_PROCESS_BYTES + MODEL_COPY_COUNT * model_bytes
    fixes = _suggest_driver_fixes(conf, process_bytes)
    if on_executors:
        fixes += _suggest_executor_fixes(conf, process_bytes)
    if fixes:
        raise UserError(
            f"this model needs about {process_bytes / GIB:.1f} GB in the driver and in each Python worker. Use:\n  "
            + "\n  ".join(fixes)
        )


def _suggest_driver_fixes(conf: Any, process_bytes: int) -> list[str]:
    """Return the changes that let the driver hold `process_bytes`, or an empty list if it already can."""
    required_gib = math.ceil(process_bytes / GIB)
    if _has_containers(conf) and conf.get("spark.submit.deployMode", "client") == "cluster":
        if process_bytes > _estimate_container_python_bytes(conf, "driver"):
            return [f"--conf spark.driver.memoryOverhead={required_gib}g"]
    elif process_bytes > get_machine_memory():
        return [f"a driver machine with {required_gib} GB, or a smaller rank"]
    return []


def _suggest_executor_fixes(conf: Any, process_bytes: int) -> list[str]:
    """Return the changes that let an executor hold `process_bytes` per task slot, or an empty list if it can."""
    task_cpus = max(1, int(float(conf.get("spark.task.cpus", "1"))))
    worker_count = max(1, int(conf.get("spark.executor.cores", "1")) // task_cpus)
    required_bytes = process_bytes * worker_count
    required_gib = math.ceil(required_bytes / GIB)
    python_limit_bytes = conf.getSizeAsMb("spark.executor.pyspark.memory", "0") * MIB
    if python_limit_bytes:
        if required_bytes > python_limit_bytes:
            return [f"--conf spark.executor.pyspark.memory={required_gib}g"]
    elif _has_containers(conf) and required_bytes > _estimate_container_python_bytes(conf, "executor"):
        return [f"--conf spark.executor.memoryOverhead={required_gib}g"]
    return []


def _has_containers(conf: Any) -> bool:
    """Return whether the cluster manager enforces a memory limit on each container."""
    return conf.get("spark.master").startswith(("yarn", "k8s"))


def _estimate_container_python_bytes(conf: Any, role: Literal["driver", "executor"]) -> int:
    """Return the memory available to Python: the overhead, plus the half of the heap that cached blocks leave free."""
    heap_mib = conf.getSizeAsMb(f"spark.{role}.memory", "1g")
    default_overhead_mib = max(MIN_OVERHEAD_MIB, heap_mib // 10)
    overhead_mib = conf.getSizeAsMb(f"spark.{role}.memoryOverhead", f"{default_overhead_mib}m")
    return (overhead_mib + heap_mib // 2) * MIB
