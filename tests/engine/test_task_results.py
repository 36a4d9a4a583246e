"""Collecting results that exceed `spark.driver.maxResultSize`."""

import numpy as np
import pytest

from sparkcf.engine.spark.executor import SparkExecutor
from sparkcf.engine.spark.internals import get_jvm_conf

MAX_RESULT_SIZE_PROPERTY = "spark.driver.maxResultSize"
MIB = 1 << 20


@pytest.fixture
def limited_executor(spark):
    """An executor with a result limit of 16 MiB. The scheduler reads the limit from the live conf for every job."""
    conf = get_jvm_conf(spark.sparkContext)
    original_limit = conf.get(MAX_RESULT_SIZE_PROPERTY, "1g")
    conf.set(MAX_RESULT_SIZE_PROPERTY, "16m")
    yield SparkExecutor(spark)
    conf.set(MAX_RESULT_SIZE_PROPERTY, original_limit)


@pytest.fixture
def random_bytes_kernel():
    """A kernel that maps `(seed, byte_count)` to incompressible bytes. It is nested so that it is pickled by value."""

    def generate_bytes(shard):
        seed, byte_count = shard
        return np.random.default_rng(seed).bytes(byte_count)

    return generate_bytes


def test_collect_with_total_size_above_limit_returns_all_results(limited_executor, random_bytes_kernel):
    shards = list(enumerate([10, 3 * MIB, 3 * MIB, 6 * MIB] * 5))
    expected = [random_bytes_kernel(shard) for shard in shards]
    assert limited_executor.parallelize(shards).collect(random_bytes_kernel) == expected


def test_collect_with_one_result_above_limit_returns_it_whole(limited_executor, random_bytes_kernel):
    shards = list(enumerate([10, 20 * MIB, 300]))
    with pytest.raises(Exception, match=MAX_RESULT_SIZE_PROPERTY):
        limited_executor.parallelize(shards).map(random_bytes_kernel).rdd.collect()
    expected = [random_bytes_kernel(shard) for shard in shards]
    assert limited_executor.parallelize(shards).collect(random_bytes_kernel) == expected
