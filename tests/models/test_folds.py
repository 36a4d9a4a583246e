"""Out-of-fold and in-sample examples for a second stage."""

import numpy as np
import pandas as pd
import pytest

from sparkcf.data.ingest import ingest
from sparkcf.job_context import create_context
from sparkcf.models.ensemble.folds import build_in_sample_examples, build_out_of_fold_examples
from tests.helpers.logs import generate_planted_ratings

RATINGS = generate_planted_ratings(60, 24)


@pytest.fixture(scope="module")
def dataset(parquet):
    return ingest(parquet(RATINGS), create_context({"blocks": 3}))


def fit_indicator_matrix(dataset):
    """Return, as a first stage, the users × items matrix that has 1 for each pair of `dataset`."""
    return dataset.ratings.by_user.stack(lambda block: block.to_indicator_matrix().toarray())


def extract_leakage_features(indicator_matrix, users, pairs):
    """Return each pair's codes, whether the first stage and the history contain it, and the first stage's size."""
    user_codes = users.codes[pairs.rows]
    in_training = indicator_matrix[user_codes, pairs.items]
    in_history = users.ratings.to_indicator_matrix().toarray()[pairs.rows, pairs.items]
    training_sizes = np.full(len(pairs), indicator_matrix.sum())
    return np.column_stack([user_codes, pairs.items, in_training, in_history, training_sizes])


def collect_examples(examples):
    values = examples.stack(lambda shard: np.column_stack([shard.features, shard.labels]))
    frame = pd.DataFrame(values, columns=["user", "item", "in_training", "in_history", "training_size", "rating"])
    return frame.sort_values(["user", "item"], ignore_index=True)


def test_out_of_fold_examples_contain_each_rating_once_without_leakage(dataset):
    examples = build_out_of_fold_examples(
        dataset, fold_count=4, seed=0, fit_first_stage=fit_indicator_matrix, extract_features=extract_leakage_features
    )

    actual = collect_examples(examples)
    assert np.array_equal(actual[["user", "item", "rating"]], RATINGS)
    assert not actual.in_training.any()
    assert not actual.in_history.any()
    assert actual.training_size.between(0.68 * len(RATINGS), 0.82 * len(RATINGS)).all()


def test_out_of_fold_examples_above_max_count_use_one_small_fold(dataset):
    fitted_subsets = []

    def fit_and_record(subset):
        fitted_subsets.append(subset)
        return fit_indicator_matrix(subset)

    examples = build_out_of_fold_examples(
        dataset,
        fold_count=4,
        seed=0,
        fit_first_stage=fit_and_record,
        extract_features=extract_leakage_features,
        max_example_count=60,
    )

    actual = collect_examples(examples)
    assert len(fitted_subsets) == 1
    assert 40 < len(actual) < 80
    assert not actual.in_training.any()
    assert (actual.training_size == len(RATINGS) - len(actual)).all()


def test_in_sample_examples_are_in_the_first_stage_and_the_history(dataset):
    examples = build_in_sample_examples(dataset, 0, fit_indicator_matrix(dataset), extract_leakage_features)

    actual = collect_examples(examples)
    assert np.array_equal(actual[["user", "item", "rating"]], RATINGS)
    assert actual.in_training.all()
    assert actual.in_history.all()
