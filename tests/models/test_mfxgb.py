"""`mfxgb`: its features against correlations of the materialized filled matrix, and its use of attributes."""

import numpy as np
import pandas as pd
import pytest

import sparkcf
from sparkcf.models.mfxgb import compute_pearson_correlations
from sparkcf.scorers.base import Pairs, UserBatch
from tests.helpers.blocks import to_block
from tests.helpers.logs import GROUP_COUNT, compute_rmse, generate_planted_ratings, split_randomly, to_pandas

USER_COUNT = 60
ITEM_COUNT = 24
# The groups are so well separated that k-means always recovers them.
RATINGS = generate_planted_ratings(USER_COUNT, ITEM_COUNT).eval(
    f"rating = 1 + 3 * (user % {GROUP_COUNT} == item % {GROUP_COUNT}) + rating / 10"
)
RATING_MATRIX = RATINGS.pivot(index="user", columns="item", values="rating").fillna(0).to_numpy()


def compute_features_and_filled_matrix(parquet, **mfxgb_settings):
    """Train as in the paper. Return the correlation features as users × items × features, and the filled matrix."""
    settings = {"blocks": 1, "svdpp.reg_base": 1, "mfxgb": {"prediction_feature": False, "trees": 1, **mfxgb_settings}}
    model = sparkcf.train(parquet(RATINGS), "mfxgb", settings=settings).fitted_model
    users = UserBatch.from_block(model.history.collect(lambda block: block)[0], model.feedback_rules)
    pairs = Pairs(*np.indices(RATING_MATRIX.shape).reshape(2, -1))

    features = model.scorer.feature_extractor.extract_features(users, pairs).reshape(USER_COUNT, ITEM_COUNT, -1)
    if mfxgb_settings.get("fill") == "zeros":
        filled_matrix = RATING_MATRIX
    else:
        predictions = model.scorer.first_stage.score(users, pairs).reshape(RATING_MATRIX.shape)
        filled_matrix = np.where(RATING_MATRIX > 0, RATING_MATRIX, predictions)
    # The first feature is the constant base prediction.
    return features[..., 1:], filled_matrix


def compute_reference_correlations(rows, centroids):
    return np.array([[np.corrcoef(row, centroid)[0, 1] for centroid in centroids] for row in rows])


def assert_same_columns(actual, expected):
    """Compare the columns in any order, because clusters have none."""
    assert actual.shape == expected.shape
    distances = np.abs(actual[:, :, None] - expected[:, None]).max(axis=0)
    assert distances.min(axis=0).max() < 1e-3
    assert distances.min(axis=1).max() < 1e-3


@pytest.mark.parametrize("fill", ["svdpp", "zeros"])
def test_features_without_clustering_are_correlations_with_every_row_and_column(fill, parquet):
    features, filled = compute_features_and_filled_matrix(
        parquet, fill=fill, user_clusters=USER_COUNT, item_clusters=ITEM_COUNT
    )

    assert_same_columns(features[:, 0, :USER_COUNT], compute_reference_correlations(filled, filled))
    assert_same_columns(features[0, :, USER_COUNT:], compute_reference_correlations(filled.T, filled.T))


def test_features_with_planted_groups_are_correlations_with_the_group_means(parquet):
    features, filled = compute_features_and_filled_matrix(parquet, user_clusters=GROUP_COUNT, item_clusters=GROUP_COUNT)

    user_features = features[:, 0, :GROUP_COUNT]
    item_features = features[0, :, GROUP_COUNT:]
    for actual, rows in ((user_features, filled), (item_features, filled.T)):
        centroids = [rows[group::GROUP_COUNT].mean(axis=0) for group in range(GROUP_COUNT)]
        assert_same_columns(actual, compute_reference_correlations(rows, centroids))


def test_pearson_correlation_of_a_constant_row_is_zero():
    row_factors = np.float32([[3]])
    column_factors = np.ones((4, 1), np.float32)
    centroids = np.float32([[0.5], [-0.5], [0.5], [-0.5]])

    actual = compute_pearson_correlations(to_block([[3, 0, 3, 0]]), row_factors, column_factors, centroids)

    assert actual.tolist() == [[0]]


@pytest.mark.parametrize("prediction_feature", [True, False])
def test_mfxgb_with_attributes_has_lower_rmse(prediction_feature, parquet):
    """The ratings are too sparse for a factor model: only the attributes show that young users like comedies."""
    rng = np.random.default_rng(0)
    id_count = 1500
    rating_count = 5000
    ages = rng.integers(10, 70, id_count)
    is_comedy = rng.random(id_count) < 0.5
    users, items = np.divmod(rng.choice(id_count**2, rating_count, replace=False), id_count)
    ratings = np.where((ages[users] < 30) == is_comedy[items], 4.0, 2.0) + rng.normal(0, 0.3, rating_count)
    train, test = split_randomly(pd.DataFrame({"user": users, "item": items, "rating": ratings}))
    train_path = parquet(train)
    test_path = parquet(test)
    users_path = parquet({"user": range(id_count), "age": ages})
    items_path = parquet({"item": range(id_count), "genre": np.where(is_comedy, "comedy", "drama")})
    settings = {
        "mfxgb": {"prediction_feature": prediction_feature, "user_clusters": 2, "item_clusters": 2, "folds": 2},
        "svdpp.rank": 2,
    }

    def compute_test_rmse(**attribute_paths):
        model = sparkcf.train(train_path, "mfxgb", settings=settings, **attribute_paths)
        predictions = to_pandas(model.predict(test_path)).query("source == 'model'")
        return compute_rmse(predictions.prediction, predictions.rating)

    assert compute_test_rmse(users=users_path, items=items_path) < 0.7 * compute_test_rmse()
