"""The `Shards` contract, on both engines. Kernels are lambdas or nested, because workers cannot import this file."""

import gc
import uuid
import weakref
from collections import Counter

import numpy as np
import pytest

from sparkcf.engine.base import identity
from sparkcf.engine.local import DriverExecutor
from sparkcf.engine.spark.executor import unpersist_unreferenced_rdds
from sparkcf.engine.spark.internals import get_java_context
from sparkcf.errors import UserError


def create_uuid_shards(executor):
    """Return shards whose values differ every time they are computed."""
    return executor.parallelize(range(2)).map(lambda _: uuid.uuid4())


def get_persisted_rdd_ids(spark_executor):
    """Release all unreferenced caches, and return the ids of the RDDs that remain persisted."""
    gc.collect()
    unpersist_unreferenced_rdds()
    return set(get_java_context(spark_executor.spark_context).getPersistentRDDs())


def test_map_zip_union_and_zip_with_index_preserve_shard_order(executor):
    numbers = executor.parallelize([1, 2, 3]).map(lambda value, scale, offset: value * scale + offset, 10, offset=1)
    pairs = executor.parallelize([None, [], "c"]).zip(numbers.cache())
    actual = pairs.union(executor.parallelize([0])).zip_with_index()
    assert actual.count == 4
    assert actual.collect(identity) == [(0, (None, 11)), (1, ([], 21)), (2, ("c", 31)), (3, 0)]


def test_union_of_shuffles_keeps_shards_separate(executor):
    """Spark merges the partitions of a union whose inputs have the same partitioner."""
    left = executor.parallelize([[(0, "a"), (1, "aa")]]).shuffle(2)
    right = executor.parallelize([[(0, "b"), (1, "bb")]]).shuffle(2)
    assert left.union(right).collect(identity) == [["a"], ["aa"], ["b"], ["bb"]]


def test_shuffle_orders_records_by_source_shard_then_emission(executor):
    def emit_records(source_value):
        for emission_index, destination_index in enumerate([2, 0, 2]):
            yield destination_index, (source_value, emission_index)

    shuffled = executor.parallelize([2, 0, 1]).map(emit_records).shuffle(3)
    assert shuffled.zip(executor.parallelize("xyz")).collect(identity) == [
        ([(2, 1), (0, 1), (1, 1)], "x"),
        ([], "y"),
        ([(2, 0), (2, 2), (0, 0), (0, 2), (1, 0), (1, 2)], "z"),
    ]


def test_sum_adds_tuples_elementwise(executor):
    broadcast_array = np.arange(100_000)  # Above MAX_INLINE_CALL_BYTES.
    number, array, counter = executor.parallelize([2, 0, 1]).sum(
        lambda value, array: (value, array[-2:] * value, Counter(key=value)), broadcast_array
    )
    assert number == 3
    assert array.tolist() == [299_994, 299_997]
    assert counter == Counter(key=3)


def test_stack_concatenates_arrays_and_tuples_of_arrays(executor):
    shards = executor.parallelize([2, 0, 1])
    assert shards.stack(np.arange).tolist() == [0, 1, 0]
    indices, ones = shards.stack(lambda row_count: (np.arange(row_count), np.ones((row_count, 2))))
    assert indices.tolist() == [0, 1, 0]
    assert ones.shape == (3, 2)


def test_shards_are_recomputed_unless_cached_or_checkpointed(executor):
    uncached = create_uuid_shards(executor)
    assert uncached.collect(identity) != uncached.collect(identity)
    for cached in (uncached.cache(), uncached.checkpoint()):
        assert cached.collect(identity) == cached.map(identity).collect(identity)


def test_move_to_transfers_shards_in_both_directions(spark_executor):
    driver_executor = DriverExecutor(2)
    spark_shards = driver_executor.parallelize([[1], [], [2, 3]]).move_to(spark_executor)
    driver_shards = spark_shards.map(len).move_to(driver_executor)
    assert spark_shards.executor.name == "spark"
    assert driver_shards.executor.name == "driver"
    assert driver_shards.collect(identity) == [1, 0, 2]


def test_run_collective_omits_empty_shards(executor):
    actual = executor.run_collective(executor.parallelize("abc"), lambda shards, _: shards, nonempty_indices=[1])
    assert actual == ["b"]


@pytest.mark.parametrize("has_shuffle", [False, True])
def test_user_error_in_kernel_is_raised_on_driver_with_same_message(executor, has_shuffle):
    message = "row 3 of 'données.csv' is bad:\n  a,b"

    def fail_in_second_shard(shard_index):
        if shard_index == 1:
            raise UserError(message)
        return []

    shards = executor.parallelize([0, 1]).map(fail_in_second_shard)
    if has_shuffle:
        shards = shards.shuffle(1)
    with pytest.raises(UserError) as error_info:
        shards.collect(identity)
    assert str(error_info.value) == message


def test_other_error_in_kernel_is_not_user_error(executor):
    with pytest.raises(Exception, match="division by zero") as error_info:
        executor.parallelize([0]).collect(lambda value: 1 / value)
    assert not isinstance(error_info.value, UserError)


def test_spark_cache_is_unpersisted_when_unreferenced(spark_executor):
    initial_ids = get_persisted_rdd_ids(spark_executor)
    parent = create_uuid_shards(spark_executor).cache()
    expected_values = parent.collect(identity)
    child = parent.map(identity).cache()
    parent_id = parent.rdd.id()
    child_id = child.rdd.id()

    del parent  # The child still needs it, until the child has been computed.
    assert get_persisted_rdd_ids(spark_executor) - initial_ids == {parent_id, child_id}
    assert child.collect(identity) == expected_values
    assert get_persisted_rdd_ids(spark_executor) - initial_ids == {child_id}
    del child
    assert get_persisted_rdd_ids(spark_executor) <= initial_ids


def test_driver_cache_is_freed_when_unreferenced():
    parent = DriverExecutor(2).parallelize([3]).map(np.ones).cache()
    child = parent.map(np.cumsum).cache()
    (parent_array_reference,) = parent.collect(weakref.ref)

    del parent  # The child still needs it, until the child has been computed.
    assert parent_array_reference() is not None
    (child_array_reference,) = child.collect(weakref.ref)
    gc.collect()
    assert parent_array_reference() is None
    del child
    gc.collect()
    assert child_array_reference() is None
