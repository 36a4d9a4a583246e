"""The state that every step of a job shares, and the choice of executor and block count for a data size."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

lazy from pyspark.sql import SparkSession

from sparkcf.engine.base import Executor
from sparkcf.engine.local import DriverExecutor, get_thread_pools
from sparkcf.engine.spark.session import count_cores
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import compute_balanced_bounds
from sparkcf.settings.config import Config
lazy from sparkcf.engine.spark.executor import SparkExecutor

# Up to these sizes the driver's threads finish before Spark's stages would, and the data fits in the driver's memory.
MAX_DRIVER_ROWS = 2_000_000
MAX_DRIVER_FILE_BYTES = 32 << 20
# Additional threads only contend for the interpreter lock.
MAX_DRIVER_THREADS = 8

# Costs are in matrix entries. The fixed overhead of one row of a block equals about ROW_COST entries.
ROW_COST = 32
MAX_BLOCK_COST = 6_000_000
MIN_BLOCK_COST = 30_000

# `dataclass` evaluates field annotations, even quoted ones, which would import PySpark. An alias is evaluated lazily.
type LazySparkSession = SparkSession


class BadRow(NamedTuple):
    """An invalid input row that was skipped. The field names are the columns of the bad rows file."""

    file: str
    row: str
    """The text of the row."""
    cause: str
    """Why the row is invalid."""


@dataclass(frozen=True)
class Context:
    """The Spark session and the settings of one job."""

    spark: LazySparkSession
    config: Config
    bad_rows: list[BadRow] = field(default_factory=list)
    """The rows that this job has skipped so far under `input.bad_rows = "skip"`."""

    @property
    def spark_executor(self) -> SparkExecutor:
        """An executor for the Spark session, regardless of the `engine` setting."""
        return SparkExecutor(self.spark)

    def select_executor(self, row_count: int = 0, file_bytes: int = 0) -> Executor:
        """Return the executor that the `engine` setting names. `engine = "auto"` selects the driver for small data.

        Args:
            row_count: The number of rows to process, if known.
            file_bytes: The total size of the files to read, if known.
        """
        engine = self.config.engine
        fits_on_driver = row_count <= MAX_DRIVER_ROWS and file_bytes <= MAX_DRIVER_FILE_BYTES
        if engine == "driver" or (engine == "auto" and fits_on_driver):
            return _get_driver_executor()
        return self.spark_executor


def compute_block_bounds(degrees: Array, executor: Executor, block_count: int | None) -> Array:
    """Split the rows of a matrix into contiguous blocks of similar cost.

    Args:
        degrees: The number of entries in each row, shape (rows,).
        executor: The executor that will process the blocks.
        block_count: The number of blocks. If None, it is the smallest multiple of `executor.parallelism` that keeps
            a block under MAX_BLOCK_COST, reduced where blocks would fall below MIN_BLOCK_COST.

    Returns:
        Row offsets, shape (blocks + 1,). Block `i` holds the rows from `bounds[i]` to `bounds[i + 1]`, exclusive.
    """
    row_costs = degrees + ROW_COST
    if not block_count:
        total_cost = int(row_costs.sum())
        blocks_per_slot = _divide_rounding_up(total_cost, executor.parallelism * MAX_BLOCK_COST)
        max_block_count = _divide_rounding_up(total_cost, MIN_BLOCK_COST)
        block_count = max(min(executor.parallelism * blocks_per_slot, max_block_count), 1)
    return compute_balanced_bounds(row_costs, block_count)


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context manager that limits BLAS on the driver to one thread.

    The driver's own linear algebra is small, and idle BLAS threads busy-wait on cores that the kernels need.
    """
    return get_thread_pools().limit(limits=1, user_api="blas")


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@cache
def _get_driver_executor() -> DriverExecutor:
    return DriverExecutor(min(count_cores(), MAX_DRIVER_THREADS))
