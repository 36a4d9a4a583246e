"""Pseudorandom numbers that depend only on a seed and on integer keys, and so not on the partitioning."""

from enum import IntEnum, unique

import numpy as np

from sparkcf.kernels.arrays import Array

SEED_MULTIPLIER = 0xD1B54A32D192ED03
# The increment of SplitMix64, and the (shift, multiplier) rounds of its finalizer.
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
FLOAT64_PRECISION_BITS = 53


@unique
class SeedOffset(IntEnum):
    """Added to a job's seed, so that each use of `hash_to_uniform` draws independently of the others."""

    EARLY_STOPPING = 1
    RANKER_USERS = 3
    NEGATIVE_SAMPLING = 5
    CROSS_VALIDATION = 101
    RANDOM_HOLDOUT = 211
    LAST_EVENTS_HOLDOUT = 212
    OUTLIER_USERS = 977
    TUNING_SPLIT = 1_000_003
    EVALUATION_SPLIT = 7_368_787


def hash_keys(seed: int, *keys: Array) -> Array:
    """Return a uint64 SplitMix64 hash of `seed` and of the corresponding elements of the integer arrays `keys`."""
    state = np.array([(int(seed) + 1) * SEED_MULTIPLIER % 2**64], np.uint64)
    for key in keys:
        state = state + key.astype(np.uint64) * np.uint64(SPLITMIX_INCREMENT)
        for shift, multiplier in SPLITMIX_ROUNDS:
            state ^= state >> np.uint64(shift)
            state *= np.uint64(multiplier)
    return state


def hash_to_uniform(seed: int, *keys: Array) -> Array:
    """Return a uniform number in [0, 1), determined by `seed` and by the corresponding elements of `keys`."""
    discarded_bits = np.uint64(64 - FLOAT64_PRECISION_BITS)
    return (hash_keys(seed, *keys) >> discarded_bits) * 2.0**-FLOAT64_PRECISION_BITS
