"""The Spark engine, which stores shards as an RDD with exactly one element per partition."""

import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Concatenate

from pyspark import RDD, SparkContext, StorageLevel, TaskContext, cloudpickle
from pyspark.sql import SparkSession

from sparkcf.engine.base import Executor, Shards, identity
from sparkcf.engine.local import get_thread_pools
from sparkcf.engine.spark.barrier import count_task_slots, get_task_cpus, has_dynamic_allocation, run_barrier_stage
from sparkcf.engine.spark.internals import is_stopped
from sparkcf.engine.spark.task_results import fetch_results, get_max_result_bytes
from sparkcf.engine.spark.workers import prepare_workers

# A pickled kernel call up to this size is sent inside its task, which is faster than a broadcast.
MAX_INLINE_CALL_BYTES = 1 << 16

# A finalizer can run in the middle of another call to the JVM, so it only queues its RDD here.
_unreferenced_rdds: deque[RDD[Any]] = deque()


def unpersist_unreferenced_rdds() -> None:
    """Unpersist the RDDs of the cached shards that have been garbage collected."""
    while _unreferenced_rdds:
        rdd = _unreferenced_rdds.popleft()
        if not is_stopped(rdd.context):
            rdd.unpersist()


class SparkExecutor(Executor):
    """Runs kernels as tasks of the session `spark`, after validating and preparing its Python workers."""

    name = "spark"

    def __init__(self, spark: SparkSession) -> None:
        self.spark = spark
        self.spark_context = spark.sparkContext
        prepare_workers(self.spark_context)
        self.parallelism = max(1, self.spark_context.defaultParallelism // get_task_cpus(self.spark_context))

    @cached_property
    def max_result_bytes(self) -> int:
        """The maximum size of the results that one Spark job may return to the driver."""
        return get_max_result_bytes(self.spark_context)

    @property
    def supports_barrier(self) -> bool:
        return not has_dynamic_allocation(self.spark_context)

    def parallelize[T](self, values: Sequence[T]) -> SparkShards[T]:
        return SparkShards(self, self.spark_context.parallelize(list(values), len(values)), len(values))

    def run_collective[T, R](
        self, shards: Shards[T], function: Callable[[list[T], int], R], nonempty_indices: Sequence[int]
    ) -> R:
        worker_count = 1
        if self.supports_barrier:
            worker_count = min(count_task_slots(self.spark_context), len(nonempty_indices))
        worker_by_shard = {shard_index: rank % worker_count for rank, shard_index in enumerate(nonempty_indices)}
        shard_groups = shards.zip_with_index().map(_route_to_worker, worker_by_shard).shuffle(worker_count)
        thread_count = get_task_cpus(self.spark_context)
        if worker_count == 1:
            return shard_groups.collect(function, thread_count)[0]
        assert isinstance(shard_groups, SparkShards)
        return run_barrier_stage(shard_groups.rdd, function, thread_count)


class SparkShards[T](Shards[T]):
    """Shards that are the elements of an RDD.

    Args:
        executor: The executor that runs the kernels.
        rdd: An RDD with one element per partition.
        count: The number of partitions of `rdd`.
        *parents: The shards from which `rdd` is computed. The references keep their caches alive.
    """

    executor: SparkExecutor

    def __init__(self, executor: SparkExecutor, rdd: RDD[T], count: int, *parents: SparkShards[Any]) -> None:
        self.executor = executor
        self.rdd = rdd
        self.count = count
        self._parents = parents
        self._is_cached = False

    def map[**P, R](self, kernel: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> SparkShards[R]:
        # The call's broadcast is part of the lineage, and recomputing a lost shard needs it. Spark's cleaner frees it.
        kernel_call = _KernelCall(self.executor.spark_context, kernel, args, kwargs)
        return self._create_child(self.rdd.map(kernel_call))

    def cache(self) -> SparkShards[T]:
        cached = self._create_child(self.rdd.map(identity).persist(StorageLevel.MEMORY_AND_DISK))
        cached._is_cached = True
        weakref.finalize(cached, _unreferenced_rdds.append, cached.rdd)
        return cached

    def checkpoint(self) -> SparkShards[T]:
        cached = self.cache()
        # Without a checkpoint directory the lineage remains. Recovery from a lost executor is slower, but possible.
        if self.executor.spark_context.getCheckpointDir():
            cached.rdd.checkpoint()
        cached.collect(lambda _: None)
        return cached

    def zip_with_index(self) -> SparkShards[tuple[int, T]]:
        return self._create_child(self.rdd.mapPartitionsWithIndex(_attach_partition_index))

    def zip[S](self, other: Shards[S]) -> SparkShards[tuple[T, S]]:
        assert isinstance(other, SparkShards)
        return SparkShards(self.executor, self.rdd.zip(other.rdd), self.count, self, other)

    def union[S](self, other: Shards[S]) -> SparkShards[T | S]:
        assert isinstance(other, SparkShards)
        return SparkShards(self.executor, self.rdd.union(other.rdd), self.count + other.count, self, other)

    def shuffle[S](self: SparkShards[Iterable[tuple[int, S]]], count: int) -> SparkShards[list[S]]:
        shuffle_records = self.zip_with_index().rdd.flatMap(_attach_source_index)
        shuffled_rdd = shuffle_records.partitionBy(count, identity).mapPartitions(_sort_by_source_index)
        return SparkShards(self.executor, shuffled_rdd, count, self)

    def stream[**P, R](self, kernel: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        unpersist_unreferenced_rdds()
        kernel_call = _KernelCall(self.executor.spark_context, kernel, args, kwargs)
        try:
            yield from fetch_results(self.rdd.map(kernel_call), self.count, self.executor.max_result_bytes)
        finally:
            kernel_call.destroy_broadcast()
        self._release_parents_of_caches()

    def _create_child[R](self, rdd: RDD[R]) -> SparkShards[R]:
        """Wrap an RDD that is computed partition by partition from these shards."""
        return SparkShards(self.executor, rdd, self.count, self)

    def _release_parents_of_caches(self) -> None:
        """Drop the parents of every cache in the lineage. Once computed, a cache no longer needs upstream caches."""
        for parent in self._parents:
            parent._release_parents_of_caches()
        if self._is_cached:
            self._parents = ()


def _route_to_worker[T](indexed_shard: tuple[int, T], worker_by_shard: dict[int, int]) -> list[tuple[int, T]]:
    """Return the shuffle input that sends a shard to its worker, or nothing if it has no worker."""
    shard_index, shard = indexed_shard
    if shard_index not in worker_by_shard:
        return []
    return [(worker_by_shard[shard_index], shard)]


def _attach_partition_index[T](partition_index: int, partition: Iterable[T]) -> Iterator[tuple[int, T]]:
    for shard in partition:
        yield partition_index, shard


def _attach_source_index[S](indexed_shard: tuple[int, Iterable[tuple[int, S]]]) -> Iterator[tuple[int, tuple[int, S]]]:
    """Yield `(destination_index, (source_index, record))` for every record of a shard."""
    source_index, keyed_records = indexed_shard
    for destination_index, record in keyed_records:
        yield destination_index, (source_index, record)


def _sort_by_source_index[S](shuffle_records: Iterable[tuple[int, tuple[int, S]]]) -> list[list[S]]:
    """Return a partition whose one shard lists the records in a stable order by source index."""
    indexed_records = [indexed_record for _, indexed_record in shuffle_records]
    indexed_records.sort(key=lambda indexed_record: indexed_record[0])
    return [[record for _, record in indexed_records]]


class _CloudPickled:
    """A wrapper that unpickles as `value` itself. It lets a broadcast, which uses plain pickle, carry closures."""

    def __init__(self, value: object) -> None:
        self.payload = cloudpickle.dumps(value, protocol=pickle.HIGHEST_PROTOCOL)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.payload,)


class _KernelCall[R]:
    """A kernel with its arguments, broadcast if large. It runs with as many BLAS threads as its task has CPUs."""

    def __init__(
        self, spark_context: SparkContext, kernel: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        pickled_call = _CloudPickled((kernel, args, kwargs))
        self._is_broadcast = len(pickled_call.payload) > MAX_INLINE_CALL_BYTES
        self._call: Any = spark_context.broadcast(pickled_call) if self._is_broadcast else pickled_call

    def __call__(self, shard: object) -> R:
        kernel, args, kwargs = self._call.value if self._is_broadcast else self._call
        task_context = TaskContext.get()
        thread_count = max(1, int(task_context.cpus())) if task_context else 1
        get_thread_pools().limit(limits=thread_count)
        return kernel(shard, *args, **kwargs)

    def destroy_broadcast(self) -> None:
        """Free the broadcast, if there is one. The call cannot run afterwards."""
        if self._is_broadcast:
            self._call.destroy()
