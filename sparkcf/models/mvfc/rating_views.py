"""The two views of rating data: the rating, and its promptness (minus the item's age when it was rated).

Each is standardized and passed through a sigmoid. Data without timestamps has only the first.
"""

import numpy as np
import pyarrow as pa
from scipy.special import expit

from sparkcf.data.dataset import Dataset
from sparkcf.engine.base import Shards
from sparkcf.errors import UserError
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.settings.base import SECONDS_PER_DAY

SECONDS_PER_YEAR = 365.2425 * SECONDS_PER_DAY
EPOCH_YEAR = 1970
# A numeric release column holds years if all its values are less than this, and seconds since 1970 otherwise.
MAX_YEAR = 3000
DEFAULT_RELEASE_COLUMN = "year"


def build_rating_views(dataset: Dataset, release_column: str | None) -> Shards[Block]:
    """Return the rating blocks of `dataset` with the array `views`. `release_column` is the setting `release`."""
    statistics = dataset.ratings.statistics
    blocks = dataset.ratings.by_user
    if not dataset.has_timestamps:
        return blocks.map(_compute_block_views, None, [statistics.mean], [statistics.std])
    release_times = _get_release_times(dataset, release_column)
    age_sum, squared_age_sum = blocks.sum(_sum_ages, release_times)
    mean_age = age_sum / statistics.entry_count
    age_std = np.sqrt(max(squared_age_sum / statistics.entry_count - mean_age**2, 0))
    return blocks.map(_compute_block_views, release_times, [statistics.mean, -mean_age], [statistics.std, age_std])


def _compute_ages(block: Block, release_times: Array) -> Array:
    return (block.timestamps - release_times[block.columns]).clip(0)


def _sum_ages(block: Block, release_times: Array) -> tuple[float, float]:
    """Return the sum of the ages and the sum of their squares."""
    ages = _compute_ages(block, release_times)
    return float(ages.sum()), float(ages @ ages)


def _compute_block_views(block: Block, release_times: Array | None, means: list[float], stds: list[float]) -> Block:
    columns = [block.ratings]
    if release_times is not None:
        columns.append(-_compute_ages(block, release_times))
    z_scores = (np.column_stack(columns) - means) / np.where(np.array(stds) > 0, stds, 1)
    return block.with_arrays(views=expit(z_scores))


def _get_release_times(dataset: Dataset, release_column: str | None) -> Array:
    """Return each item's release in seconds since 1970: from the items table, or else the time of its first rating."""
    first_rating_times = np.full(dataset.items.count, np.inf)
    for block_times in dataset.ratings.by_user.stream(_find_first_rating_times):
        np.minimum(first_rating_times, block_times, out=first_rating_times)

    table = dataset.items.table
    columns = {} if table is None else {name.lower(): table[name] for name in table.column_names}
    column = columns.get((release_column or DEFAULT_RELEASE_COLUMN).lower())
    if column is None:
        if release_column is None:
            return first_rating_times
        hint = f"its columns are {', '.join(columns)}" if columns else "train with --items"
        raise UserError(f"the items table has no release column '{release_column}': {hint}.")
    try:
        release_times = _to_epoch_seconds(column[: dataset.items.count])
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        if release_column is None:
            return first_rating_times
        raise UserError(
            f"the release column '{release_column}' must hold years, dates or seconds since 1970."
        ) from None
    return np.where(np.isfinite(release_times), release_times, first_rating_times)


def _find_first_rating_times(block: Block) -> Array:
    times = np.full(block.column_count, np.inf)
    np.minimum.at(times, block.columns, block.timestamps)
    return times


def _to_epoch_seconds(column: pa.ChunkedArray) -> Array:
    """Convert dates, years or seconds to seconds since 1970, with NaN for null."""
    if pa.types.is_temporal(column.type):
        seconds = column.cast(pa.timestamp("s"), safe=False).cast(pa.int64())
        return seconds.cast(pa.float64(), safe=False).to_numpy()
    numbers = column.cast(pa.float64(), safe=False).to_numpy()
    if (numbers >= MAX_YEAR).any():
        return numbers
    return (numbers - EPOCH_YEAR) * SECONDS_PER_YEAR
