"""Run a function in a barrier stage whose tasks form one XGBoost collective."""

import json
import socket
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from pyspark import RDD, BarrierTaskContext, SparkContext
lazy from xgboost.collective import CommunicatorContext
lazy from xgboost.tracker import RabitTracker

from sparkcf.engine.spark.internals import get_max_concurrent_tasks


def get_task_cpus(spark_context: SparkContext) -> int:
    """Return `spark.task.cpus` of `spark_context`, rounded down to at least 1."""
    return max(1, int(float(spark_context.getConf().get("spark.task.cpus") or 1)))


def has_dynamic_allocation(spark_context: SparkContext) -> bool:
    """Return whether `spark_context` uses dynamic allocation, under which Spark rejects barrier stages."""
    value = spark_context.getConf().get("spark.dynamicAllocation.enabled") or ""
    return value.strip().lower() == "true"


def count_task_slots(spark_context: SparkContext) -> int:
    """Return how many tasks `spark_context` can start at once. A barrier stage with more tasks would never start."""
    return max(1, get_max_concurrent_tasks(spark_context))


def run_barrier_stage[T, R](shard_groups: RDD[list[T]], function: Callable[[list[T], int], R], thread_count: int) -> R:
    """Run `function` in one barrier task per partition, and return the result of the first task.

    Args:
        shard_groups: An RDD whose every partition holds one element: the list of that task's shards.
        function: Called with a task's shards and `thread_count`, while the task is connected to the collective.
        thread_count: The number of threads that each task may use.
    """
    run_task = partial(_run_barrier_task, function=function, thread_count=thread_count)
    return shard_groups.barrier().mapPartitions(run_task).collect()[0]


def _run_barrier_task[T, R](
    partition: Iterable[list[T]], *, function: Callable[[list[T], int], R], thread_count: int
) -> list[R]:
    """Join the collective and call `function`. Only the first task, the leader, returns its result."""
    (shards,) = partition
    task_context = BarrierTaskContext.get()
    is_leader = task_context.partitionId() == 0
    tracker_args: dict[str, Any] = {}
    # The tracker runs in the leader and not on the driver, so that a retried stage gets a new one.
    if is_leader:
        tracker = _start_tracker(task_context)
        tracker_args = tracker.worker_args()
    leader_message = task_context.allGather(json.dumps(tracker_args))[0]
    with CommunicatorContext(**json.loads(leader_message), dmlc_task_id=f"{task_context.partitionId():06d}"):
        result = function(shards, thread_count)
    if not is_leader:
        return []
    tracker.wait_for()
    return [result]


def _start_tracker(task_context: BarrierTaskContext) -> RabitTracker:
    """Start XGBoost's tracker on the host of the first task."""
    tasks = task_context.getTaskInfos()
    host_name = tasks[0].address.rsplit(":", 1)[0]
    tracker = RabitTracker(len(tasks), socket.gethostbyname(host_name), sortby="task")
    tracker.start()
    return tracker
