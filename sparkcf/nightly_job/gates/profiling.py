"""Compute a run's profile, in one pass over its rows on the executors."""

import math
import zlib
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS, USERS
from sparkcf.engine.base import Shards
from sparkcf.io.arrow_types import factorize, hash_ids
from sparkcf.io.readers.validation import ValidatedBatch
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.hashing import hash_keys
from sparkcf.kernels.sketches import BottomKSketch, build_hyperloglogs, estimate_distinct_counts
from sparkcf.nightly_job.gates.profile import ACTIVE_USERS, DailyCounts, Profile, to_day
from sparkcf.nightly_job.window import Window
from sparkcf.settings.base import SECONDS_PER_DAY

MAX_PROFILED_DAYS = 400
FINGERPRINT_MODULUS = 2**64


@dataclass(frozen=True, kw_only=True)
class _RowSummary:
    """A summary of some rows, which `+` merges. The arrays have one element or row for each profiled day."""

    behavior_counts: dict[str, Array]
    user_registers: Array
    sketches: dict[str, BottomKSketch]
    fingerprint: int

    def __add__(self, other: _RowSummary) -> _RowSummary:
        behavior_counts = self.behavior_counts | other.behavior_counts
        for name in self.behavior_counts.keys() & other.behavior_counts.keys():
            behavior_counts[name] = self.behavior_counts[name] + other.behavior_counts[name]
        return _RowSummary(
            behavior_counts=behavior_counts,
            user_registers=np.maximum(self.user_registers, other.user_registers),
            sketches={name: sketch + other.sketches[name] for name, sketch in self.sketches.items()},
            fingerprint=(self.fingerprint + other.fingerprint) % FINGERPRINT_MODULUS,
        )


def profile_input(
    rows: Shards[ValidatedBatch], dataset: Dataset, window: Window, *, run_id: str, model_key: str
) -> Profile:
    """Return the profile of a run's input.

    Args:
        rows: The window's rows as they were read. Unlike those of `dataset`, a past day's are the same every night:
            repeated ratings are not merged, and no user is excluded by `input.min_events`.
        dataset: The ingested rows.
        window: The training window.
        run_id: See `Profile`.
        model_key: See `Profile`.
    """
    statistics = dataset.statistics
    end_day = to_day(window.end)
    first_day = end_day
    if dataset.has_timestamps:
        first_whole_day = math.ceil(window.start.timestamp() / SECONDS_PER_DAY)
        first_event_day = int(statistics.first_time // SECONDS_PER_DAY)
        first_day = min(max(end_day - MAX_PROFILED_DAYS, first_whole_day, first_event_day), end_day)
    summaries = rows.stream(_summarize_rows, first_day, end_day - first_day)
    summary = reduce(_RowSummary.__add__, filter(None, summaries))

    series = {name: counts.tolist() for name, counts in sorted(summary.behavior_counts.items())}
    series[ACTIVE_USERS] = estimate_distinct_counts(summary.user_registers).tolist()
    sketches = dict(summary.sketches)
    event_sketch = sketches.pop("events")
    return Profile(
        run_id=run_id,
        as_of=window.end,
        model_key=model_key,
        measures={
            "events": statistics.event_count,
            "users": dataset.users.count,
            "items": dataset.items.count,
            "top_user_fraction": float(statistics.degrees[USERS].max() / statistics.event_count),
            "top_item_fraction": float(statistics.degrees[ITEMS].max() / statistics.event_count),
            # The geometric mean doubles with every row too, and a few very frequent events barely move it.
            "copies_per_event": float(np.exp(np.log(event_sketch.row_counts).mean())),
        },
        daily_counts=DailyCounts(first_day=first_day, end_day=end_day, series=series),
        sketches=sketches,
        first_time=statistics.first_time if dataset.has_timestamps else None,
        fingerprint=summary.fingerprint,
    )


def build_list_sketch(recommendations: pa.Table) -> BottomKSketch:
    """Return a sample of the `user, item` pairs of `recommendations`."""
    user_hashes = _hash_column(recommendations["user"])
    return BottomKSketch.from_rows(hash_keys(0, user_hashes, _hash_column(recommendations["item"])))


def _summarize_rows(batch: ValidatedBatch, first_day: int, day_count: int) -> _RowSummary | None:
    """Summarize `batch`, with daily counts for `day_count` days from `first_day`. Return None if it has no rows."""
    table = batch.table
    if not len(table):
        return None
    times = table["timestamp"].to_numpy() if "timestamp" in table.column_names else np.zeros(len(table))
    ratings = table["rating"].to_numpy() if "rating" in table.column_names else np.zeros(len(table))
    behavior_names = [""]
    behavior_codes = np.zeros(len(table), np.intp)
    if "behavior" in table.column_names:
        distinct_behaviors, behavior_codes = factorize(table["behavior"])
        behavior_names = distinct_behaviors.to_pylist()

    user_hashes = _hash_column(table["user"])
    item_hashes = _hash_column(table["item"])
    pair_hashes = hash_keys(0, user_hashes, item_hashes)
    behavior_hashes = np.array([zlib.crc32(name.encode()) for name in behavior_names])[behavior_codes]
    rating_bits = np.nan_to_num(ratings).astype(float).view(np.uint64)
    event_hashes = hash_keys(0, pair_hashes, behavior_hashes, rating_bits, times.view(np.uint64))
    hashes_by_sketch = {"users": user_hashes, "items": item_hashes, "pairs": pair_hashes, "events": event_hashes}

    day_indices = (times // SECONDS_PER_DAY).astype(np.int64) - first_day
    is_profiled = (day_indices >= 0) & (day_indices < day_count)
    day_indices = day_indices[is_profiled]
    cell_indices = behavior_codes[is_profiled].astype(np.int64) * day_count + day_indices
    counts = np.bincount(cell_indices, minlength=len(behavior_names) * day_count)
    return _RowSummary(
        behavior_counts=dict(zip(behavior_names, counts.reshape(len(behavior_names), day_count), strict=True)),
        user_registers=build_hyperloglogs(user_hashes[is_profiled], day_indices, day_count),
        sketches={name: BottomKSketch.from_rows(hashes, times) for name, hashes in hashes_by_sketch.items()},
        fingerprint=int(event_hashes.sum()),
    )


def _hash_column(ids: pa.ChunkedArray) -> Array:
    """Return a uniform uint64 hash of each of `ids`."""
    if not len(ids):
        return np.zeros(0, np.uint64)
    distinct_ids, codes = factorize(ids)
    return hash_keys(0, hash_ids(distinct_ids))[codes]
