"""`Executor` and `Shards`: the interface that the driver engine and the Spark engine both implement.

A shard is one partition of a distributed collection, held as a single Python object such as a block of the
interaction matrix. A kernel is a function whose first parameter is a shard.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, Concatenate

import numpy as np


class Executor(ABC):
    """A backend that runs kernels: a thread pool on the driver, or a Spark cluster."""

    name: str
    """Either "driver" or "spark"."""
    parallelism: int
    """The number of kernels that run concurrently."""

    @abstractmethod
    def parallelize[T](self, values: Sequence[T]) -> Shards[T]:
        """Return one shard for each element of `values`, which should be small."""

    @abstractmethod
    def run_collective[T, R](
        self, shards: Shards[T], function: Callable[[list[T], int], R], nonempty_indices: Sequence[int]
    ) -> R:
        """Run `function` on workers that form one XGBoost collective, and return the first worker's result.

        Args:
            shards: The data to distribute among the workers.
            function: Called once on each worker, with that worker's shards and its thread count.
            nonempty_indices: The indices of the shards that hold data. Only these are distributed, so that every
                worker receives data.
        """

    @property
    def supports_barrier(self) -> bool:
        """Whether `run_collective` can use more than one task."""
        return True


class Shards[T](ABC):
    """An ordered collection of shards, each stored where its kernels run.

    A method that takes a `kernel` calls `kernel(shard, *args, **kwargs)` for every shard. Pass the kernel's inputs as
    arguments, which are sent once to each worker. A kernel must not mutate its shard or its arguments. `map`, `zip`
    and `shuffle` are lazy, so the caller must not mutate the arguments afterwards either.
    """

    executor: Executor
    count: int
    """The number of shards."""

    @abstractmethod
    def map[**P, R](self, kernel: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> Shards[R]:
        """Apply `kernel` lazily to every shard. The results are recomputed at every use unless they are cached."""

    @abstractmethod
    def cache(self) -> Shards[T]:
        """Return the same shards, cached at their first use until the returned object is garbage collected."""

    @abstractmethod
    def checkpoint(self) -> Shards[T]:
        """Like `cache`, but compute the shards now and truncate the lineage. Use it for iteratively updated state."""

    @abstractmethod
    def zip_with_index(self) -> Shards[tuple[int, T]]:
        """Return `(index, shard)` for every shard."""

    @abstractmethod
    def zip[S](self, other: Shards[S]) -> Shards[tuple[T, S]]:
        """Pair every shard with the shard of `other` at the same index."""

    @abstractmethod
    def union[S](self, other: Shards[S]) -> Shards[T | S]:
        """Return these shards followed by those of `other`."""

    @abstractmethod
    def shuffle[S](self: Shards[Iterable[tuple[int, S]]], count: int) -> Shards[list[S]]:
        """Regroup shards of `(destination_index, record)` pairs into `count` new shards.

        Each new shard lists its records by the index of their source shard, and then in the order of emission.
        """

    @abstractmethod
    def stream[**P, R](self, kernel: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        """Run `kernel` on every shard, and fetch the results to the driver in shard order, in bounded batches."""

    def collect[**P, R](self, kernel: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Run `kernel` on every shard, and return the results in shard order."""
        return list(self.stream(kernel, *args, **kwargs))

    def sum[**P, R](self, kernel: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run `kernel` on every shard, and add up the results: numbers, arrays, counters or tuples of those."""
        return reduce(_add_elementwise, self.stream(kernel, *args, **kwargs))

    def stack[**P, R](self, kernel: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run `kernel` on every shard, and concatenate the results, arrays or tuples of arrays, along axis 0."""
        results: Any = self.collect(kernel, *args, **kwargs)
        if isinstance(results[0], tuple):
            return tuple(np.concatenate(arrays) for arrays in zip(*results, strict=True))  # type: ignore[return-value]
        return np.concatenate(results)  # type: ignore[return-value]

    def move_to(self, executor: Executor) -> Shards[T]:
        """Return the same shards on `executor`. A move collects them on the driver, so the data must be small."""
        if executor.name == self.executor.name:
            return self
        return executor.parallelize(range(self.count)).map(_get_element, self.collect(identity))


def identity[T](value: T) -> T:
    """Return `value`. As a kernel, this fetches the shards themselves."""
    return value


def _get_element[T](index: int, values: Sequence[T]) -> T:
    return values[index]


def _add_elementwise(left: Any, right: Any) -> Any:
    """Return `left + right`, but add tuples element by element."""
    if isinstance(left, tuple):
        return tuple(map(_add_elementwise, left, right, strict=True))
    return left + right
