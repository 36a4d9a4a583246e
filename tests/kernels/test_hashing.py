"""Tests of the seeded hash of integer keys."""

import numpy as np
import pytest

from sparkcf.kernels.hashing import hash_keys, hash_to_uniform


def compute_reference_hash(seed, *keys):
    """SplitMix64 on Python integers."""
    state = (seed + 1) * 0xD1B54A32D192ED03 % 2**64
    for key in keys:
        state = (state + key * 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return state


@pytest.mark.parametrize("seed", [0, 2**32 - 1, np.int64(7)])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_hash_keys_of_any_dtype_matches_reference(seed, dtype):
    rows = [0, 1, 2**31 - 1, -1]
    columns = [0, 0, 5, 9]
    expected = [compute_reference_hash(int(seed), row, column) for row, column in zip(rows, columns, strict=True)]
    assert hash_keys(seed, np.array(rows, dtype), np.array(columns, dtype)).tolist() == expected
    assert hash_keys(seed, np.array([], dtype)).shape == (0,)


def test_hash_to_uniform_is_uniform_and_uncorrelated():
    rows, columns = np.divmod(np.arange(90_000), 300)
    samples = hash_to_uniform(0, rows, columns)
    assert 0 <= samples.min() <= samples.max() < 1
    assert len(np.unique(samples)) == len(samples)
    decile_fractions = np.bincount((samples * 10).astype(int)) / len(samples)
    assert np.abs(decile_fractions - 0.1).max() < 0.005

    with_other_seed = hash_to_uniform(1, rows, columns)
    with_swapped_keys = hash_to_uniform(0, columns, rows)
    with_next_row = hash_to_uniform(0, rows + 1, columns)
    for other_samples in (with_other_seed, with_swapped_keys, with_next_row):
        assert abs(np.corrcoef(samples, other_samples)[0, 1]) < 0.02
