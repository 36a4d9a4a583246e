"""The driver engine: a thread pool, for data so small that scheduling a Spark stage would cost more than its work."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Concatenate

import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that ThreadpoolController finds it)
from threadpoolctl import ThreadpoolController

from sparkcf.engine.base import Executor, Shards, identity

type ShardGetter[T] = Callable[[int], T]
"""Computes or looks up the shard at an index."""


@cache
def get_thread_pools() -> ThreadpoolController:
    """Return the controller of this process's BLAS and OpenMP thread pools."""
    return ThreadpoolController()


class DriverExecutor(Executor):
    """Runs kernels in `thread_count` threads of the driver process."""

    name = "driver"

    def __init__(self, thread_count: int) -> None:
        self.parallelism = thread_count
        self._pool = ThreadPoolExecutor(thread_count)

    def parallelize[T](self, values: Sequence[T]) -> DriverShards[T]:
        return DriverShards(self, len(values), lambda: values.__getitem__)

    def run_collective[T, R](
        self, shards: Shards[T], function: Callable[[list[T], int], R], nonempty_indices: Sequence[int]
    ) -> R:
        values = shards.collect(identity)
        return function([values[index] for index in nonempty_indices], self.parallelism)

    def run_tasks[R](self, task: Callable[[int], R], count: int) -> list[R]:
        """Return `task(index)` for every index below `count`, computed in the pool with one BLAS thread per task."""
        with get_thread_pools().limit(limits=1):
            return list(self._pool.map(task, range(count)))


class DriverShards[T](Shards[T]):
    """Lazily computed shards in the driver's memory.

    Args:
        executor: The executor that runs the kernels.
        count: The number of shards.
        prepare: Runs the upstream steps that must finish first, such as a shuffle, and returns a function that
            computes one shard. It is called from outside the thread pool, at every use of the shards.
    """

    executor: DriverExecutor

    def __init__(self, executor: DriverExecutor, count: int, prepare: Callable[[], ShardGetter[T]]) -> None:
        self.executor = executor
        self.count = count
        self._prepare = prepare

    def map[**P, R](self, kernel: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> DriverShards[R]:
        def prepare() -> ShardGetter[R]:
            get_shard = self._prepare()
            return lambda index: kernel(get_shard(index), *args, **kwargs)

        return DriverShards(self.executor, self.count, prepare)

    def cache(self) -> DriverShards[T]:
        source: DriverShards[T] | None = self
        cached_values: list[T] = []

        def prepare() -> ShardGetter[T]:
            nonlocal source
            if source is not None:
                cached_values.extend(source.collect(identity))
                source = None  # Releases the upstream shards and their caches.
            return cached_values.__getitem__

        return DriverShards(self.executor, self.count, prepare)

    def checkpoint(self) -> DriverShards[T]:
        return self.executor.parallelize(self.collect(identity))

    def zip_with_index(self) -> Shards[tuple[int, T]]:
        return self.executor.parallelize(range(self.count)).zip(self)

    def zip[S](self, other: Shards[S]) -> DriverShards[tuple[T, S]]:
        def prepare() -> ShardGetter[tuple[T, S]]:
            assert isinstance(other, DriverShards) and other.count == self.count
            get_left = self._prepare()
            get_right = other._prepare()
            return lambda index: (get_left(index), get_right(index))

        return DriverShards(self.executor, self.count, prepare)

    def union[S](self, other: Shards[S]) -> DriverShards[T | S]:
        def prepare() -> ShardGetter[T | S]:
            assert isinstance(other, DriverShards)
            get_left = self._prepare()
            get_right = other._prepare()
            return lambda index: get_left(index) if index < self.count else get_right(index - self.count)

        return DriverShards(self.executor, self.count + other.count, prepare)

    def shuffle[S](self: DriverShards[Iterable[tuple[int, S]]], count: int) -> DriverShards[list[S]]:
        def prepare() -> ShardGetter[list[S]]:
            records_by_destination: list[list[S]] = [[] for _ in range(count)]
            for keyed_records in self.stream(list):
                for destination_index, record in keyed_records:
                    records_by_destination[destination_index].append(record)
            return records_by_destination.__getitem__

        return DriverShards(self.executor, count, prepare)

    def stream[**P, R](self, kernel: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        compute_result = self.map(kernel, *args, **kwargs)._prepare()
        return iter(self.executor.run_tasks(compute_result, self.count))
