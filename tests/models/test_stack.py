"""`stack`: feature importances, leakage, time windows and the validation of its members."""

import numpy as np
import pytest

import sparkcf
from sparkcf.errors import UserError
from sparkcf.kernels.entry_arrays import TIMESTAMP_KEY
from sparkcf.kernels.hashing import hash_keys
from sparkcf.models.ensemble.boosting import BoostedResidualScorer
from sparkcf.models.ensemble.time_windows import WINDOW_RADII_SECONDS, WINDOW_RATING_COUNTS, compute_window_statistics
from tests.helpers.blocks import generate_sparse_array, to_block
from tests.helpers.logs import compute_rmse, generate_planted_ratings, split_randomly, to_pandas


def add_timestamps(ratings):
    """Spread `ratings` over three sessions of three seconds each."""
    rng = np.random.default_rng(0)
    session_starts = 10**9 + 200_000 * rng.integers(0, 3, len(ratings))
    return ratings.assign(timestamp=session_starts + rng.integers(0, 3, len(ratings)))


def train_stack(path, members, **settings):
    return sparkcf.train(path, "stack", settings={"stack.members": members, "stack.folds": 3, **settings})


def compute_mean_or_nan(values):
    return values.mean() if len(values) else np.nan


def test_stack_with_one_informative_member_gives_it_the_importance(parquet):
    train, test = split_randomly(generate_planted_ratings())

    model = train_stack(parquet(train), ["baseline", "als", "popular"])

    notes = model.summary["training"]
    importances = notes["contributions"]
    assert set(importances) == {"baseline", "als", "popular", "counts"}
    assert sum(importances.values()) == pytest.approx(1, abs=0.01)
    assert importances["als"] > 0.8
    assert f"als {importances['als']:.0%}" in notes["summary"][-1]
    predictions = to_pandas(model.predict(parquet(test))).prediction
    assert compute_rmse(predictions, test.rating) < 0.6 * test.rating.std()


def test_stack_example_features_do_not_depend_on_their_own_rating(parquet, monkeypatch):
    recorded_examples = []
    fit_trees = BoostedResidualScorer.fit_trees

    def record_and_fit_trees(examples, *arguments):
        recorded_examples.append(examples.stack(lambda shard: (shard.features, shard.labels, shard.keys)))
        return fit_trees(examples, *arguments)

    monkeypatch.setattr(BoostedResidualScorer, "fit_trees", record_and_fit_trees)
    ratings = add_timestamps(generate_planted_ratings(60, 24))
    changed_row = ratings.query("rating == 2").iloc[[0]]
    changed_ratings = ratings.assign(rating=ratings.rating.mask(ratings.index == changed_row.index[0], 5))

    for frame in (ratings, changed_ratings):
        train_stack(parquet(frame), ["bayes", "itemknn"], bayes={"sweeps": 4, "rank": 2})

    features, labels, keys = recorded_examples[0]
    changed_features, changed_labels, _ = recorded_examples[1]
    is_changed = keys == hash_keys(0, changed_row.user.to_numpy(), changed_row.item.to_numpy())
    assert labels[is_changed].tolist() == [2]
    assert changed_labels[is_changed].tolist() == [5]
    assert np.array_equal(features[is_changed], changed_features[is_changed], equal_nan=True)
    assert not np.array_equal(features[~is_changed], changed_features[~is_changed], equal_nan=True)


def test_window_statistics_match_a_reference_loop():
    rng = np.random.default_rng(0)
    matrix = generate_sparse_array(0, (6, 30), 0.5)
    matrix[2] = 0
    block = to_block(matrix)
    timestamps = 1e9 + rng.permutation(np.geomspace(1, 1e8, len(block.columns)).cumsum().round())
    # The queries are at each rating, near each rating, for a user with no ratings, and before and after all ratings.
    query_rows = np.r_[block.rows, block.rows, 2, 0, 5]
    query_timestamps = np.r_[timestamps, timestamps + rng.integers(-100, 100, len(timestamps)), 1e9, 0, 9e9]

    windows = compute_window_statistics(
        block.with_arrays(**{TIMESTAMP_KEY: timestamps}), block.ratings[:, None], query_rows, query_timestamps
    )

    for query_index, (row, query_timestamp) in enumerate(zip(query_rows, query_timestamps, strict=True)):
        entries = np.flatnonzero(block.rows == row)
        entries = entries[np.argsort(timestamps[entries])]
        offsets = timestamps[entries] - query_timestamp
        ratings = block.ratings[entries]

        expected_windows = [ratings[np.abs(offsets) <= radius] for radius in WINDOW_RADII_SECONDS]
        actual_sizes = [window.sizes[query_index] for window in windows[: len(WINDOW_RADII_SECONDS)]]
        assert actual_sizes == [len(window) for window in expected_windows]

        for count in WINDOW_RATING_COUNTS:
            expected_windows += [ratings[offsets < 0][-count:], ratings[offsets >= 0][:count]]
        actual_means = [window.means[query_index, 0] for window in windows]
        expected_means = [compute_mean_or_nan(window) for window in expected_windows]
        assert np.allclose(actual_means, expected_means, equal_nan=True)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (["ials", "als"], "must predict ratings"),
        (["als", "stack"], "own member"),
        (["als", "svd"], "unknown algorithm"),
    ],
)
def test_stack_with_invalid_members_raises(members, message, parquet):
    with pytest.raises(UserError, match=message):
        train_stack(parquet(generate_planted_ratings(20, 12)), members)
