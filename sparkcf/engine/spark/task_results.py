"""Fetch task results and task errors to the driver.

`spark.driver.maxResultSize` limits the total size of a job's results, so large results are fetched by several jobs.
"""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark import RDD, SparkContext, StorageLevel
from pyspark.errors import PySparkException

from sparkcf.engine.spark.internals import get_jvm_conf
from sparkcf.errors import UserError
from sparkcf.redaction import redact

# Bounds the driver's heap and Python memory even where `spark.driver.maxResultSize` is 0, which means unlimited.
MAX_RESULT_BYTES = 128 << 20

# In a worker's traceback, the message follows the qualified class name and ends at a blank line or a Java stack frame.
_USER_ERROR_NAME = f"{UserError.__module__}.{UserError.__qualname__}"
_USER_ERROR_PATTERN = re.compile(rf"{re.escape(_USER_ERROR_NAME)}: (.*?)\n(?:\n|\tat |$)", re.DOTALL)


def get_max_result_bytes(spark_context: SparkContext) -> int:
    """Return how many bytes of results one job of `spark_context` may fetch, with a margin for Spark's overhead."""
    max_result_size = get_jvm_conf(spark_context).getSizeAsBytes("spark.driver.maxResultSize", "1g")
    if not max_result_size:
        return MAX_RESULT_BYTES
    return min(max_result_size // 2, MAX_RESULT_BYTES)


def fetch_results[R](rdd: RDD[R], partition_count: int, max_job_bytes: int) -> Iterator[R]:
    """Yield the element of every partition, in order.

    The elements are pickled and cached on the executors. The first job fetches the small ones, usually all, and the
    sizes of the others. Later jobs fetch the others in batches, and an element above `max_job_bytes` in chunks.

    Args:
        rdd: An RDD with one element per partition.
        partition_count: The number of partitions of `rdd`.
        max_job_bytes: The maximum size of the results of one Spark job.
    """
    max_small_bytes = max_job_bytes // partition_count
    payload_rdd = rdd.map(lambda value: pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    payload_rdd.persist(StorageLevel.MEMORY_AND_DISK)
    try:
        with translate_user_errors():
            # An entry is the payload's size until it is fetched, then its bytes, and None once it has been yielded.
            payloads: list[Any] = payload_rdd.map(
                lambda payload: payload if len(payload) <= max_small_bytes else len(payload)
            ).collect()
            for index in range(partition_count):
                if isinstance(payloads[index], int):
                    _fetch_batch(payload_rdd, payloads, index, max_job_bytes)
                yield pickle.loads(payloads[index])
                payloads[index] = None
    finally:
        payload_rdd.unpersist()


def _fetch_batch(payload_rdd: RDD[bytes], payloads: list[Any], first_index: int, max_job_bytes: int) -> None:
    """Replace the size at `payloads[first_index]`, and as many later sizes as fit in one job, by the payloads."""

    def fetch_chunks(partition_indices: list[int], offset: int) -> list[bytes]:
        end = offset + max_job_bytes
        return payload_rdd.context.runJob(
            payload_rdd, lambda partition: [payload[offset:end] for payload in partition], partition_indices
        )

    first_size = payloads[first_index]
    batch_indices = _select_batch_indices(payloads, first_index, max_job_bytes)
    for index, chunk in zip(batch_indices, fetch_chunks(batch_indices, 0), strict=True):
        payloads[index] = chunk
    # Only the first payload of a batch can be larger than one chunk.
    remaining_offsets = range(max_job_bytes, first_size, max_job_bytes)
    payloads[first_index] += b"".join(fetch_chunks([first_index], offset)[0] for offset in remaining_offsets)


def _select_batch_indices(payloads: list[Any], first_index: int, max_job_bytes: int) -> list[int]:
    """Return `first_index` and the next unfetched indices, for as long as the total size fits in one job."""
    batch_indices = [first_index]
    total_bytes = payloads[first_index]
    for index in range(first_index + 1, len(payloads)):
        if isinstance(payloads[index], int):
            total_bytes += payloads[index]
            if total_bytes > max_job_bytes:
                break
            batch_indices.append(index)
    return batch_indices


@contextmanager
def translate_user_errors() -> Iterator[None]:
    """Re-raise on the driver the `UserError` that failed a task, which Spark reports only as traceback text.

    Any other Spark error is re-raised unchanged or, if its text contains credentials, as a redacted `RuntimeError`.
    """
    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        error_text = str(error)
        match = _USER_ERROR_PATTERN.search(f"{error_text}\n")
        if match:
            raise UserError(match[1]) from None
        redacted_text = redact(error_text)
        if redacted_text != error_text:
            raise RuntimeError(redacted_text) from None
        raise
