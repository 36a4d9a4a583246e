"""`mvfc` and `mvkfc`: the views, the clustering, the neighbor search and the scores."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sparkcf
from sparkcf.data.ingest import ingest
from sparkcf.engine.local import DriverExecutor
from sparkcf.errors import UserError
from sparkcf.job_context import create_context
from sparkcf.models.mvfc.clustering import detect_collapse
from sparkcf.models.mvfc.neighbors import compute_compared_fraction, find_cluster_neighbors
from sparkcf.models.mvfc.rating_views import SECONDS_PER_YEAR
from sparkcf.models.mvfc.settings import MvfcSettings
from sparkcf.models.mvfc.views import Views
from tests.helpers.blocks import to_block
from tests.helpers.logs import to_item_lists, to_pandas

CLUSTER_COUNT = 6
USER_COUNT = 600
ITEM_COUNT = 180
PAPER_CONFIG_DIRECTORY = Path(__file__).parents[2] / "conf" / "papers"

parametrize_algorithms = pytest.mark.parametrize("algorithm", ["mvfc", "mvkfc"])


def generate_shop_events():
    """User u mostly views the items of cluster u % 6. Some views lead to a cart, and most carts to a purchase."""
    rng = np.random.default_rng(0)
    same_cluster = np.arange(USER_COUNT)[:, None] % CLUSTER_COUNT == np.arange(ITEM_COUNT) % CLUSTER_COUNT
    users, items = np.nonzero(rng.random(same_cluster.shape) < np.where(same_cluster, 0.3, 0.01))
    pairs = pd.DataFrame({"user": users, "item": items})
    draws = rng.random(len(pairs))
    probabilities = {"view": 1, "cart": 0.3, "buy": 0.2}
    events = [pairs[draws < probability].assign(behavior=behavior) for behavior, probability in probabilities.items()]
    return pd.concat(events, ignore_index=True)


EVENTS = generate_shop_events()


@pytest.fixture(scope="module")
def train_model(parquet):
    """A function that trains an algorithm on EVENTS, by default with the planted number of clusters."""
    path = parquet(EVENTS)

    def train(algorithm="mvfc", **settings):
        return sparkcf.train(path, algorithm, settings={algorithm: {"clusters": CLUSTER_COUNT} | settings})

    return train


def get_notes(model):
    return model.summary["training"]


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("mvfc", {}),
        ("mvkfc", {}),
        ("mvfc", {"most_users": 300}),
        ("mvfc", {"clustering": "kmeans", "views": ["view"]}),
        ("mvfc", {"clustering": "fcm", "views": ["view"]}),
    ],
)
def test_clustering_recovers_planted_clusters(train_model, algorithm, settings):
    model = train_model(algorithm, searched=1, **settings)

    memberships = model.fitted_model.scorer.memberships
    assert np.allclose(memberships.sum(axis=1), 1)
    # Each column holds the items of one planted cluster.
    assignments = memberships.argmax(axis=1).reshape(-1, CLUSTER_COUNT)
    assert (assignments == assignments[0]).all()
    assert get_notes(model)["cluster_sizes"] == [ITEM_COUNT // CLUSTER_COUNT] * CLUSTER_COUNT
    assert get_notes(model)["pairs_compared"] == pytest.approx(1 / CLUSTER_COUNT, abs=1e-4)
    recommendations = to_pandas(model.recommend(5))
    assert (recommendations.user % CLUSTER_COUNT == recommendations.item % CLUSTER_COUNT).mean() > 0.85


@parametrize_algorithms
@pytest.mark.parametrize("gamma", [0.1, 100])
@pytest.mark.parametrize("alpha", [None, 1, 1.02, 2])
def test_objective_without_separation_never_increases(train_model, algorithm, gamma, alpha):
    settings = {"beta": 0, "start": "random", "tolerance": 0, "iterations": 10, "allow_collapse": True}
    curve = np.array(get_notes(train_model(algorithm, gamma=gamma, alpha=alpha, **settings))["curve"])
    assert (np.diff(curve) <= 1e-6 * curve[0]).all()
    assert curve[-1] < (1 - 1e-4) * curve[0]


def test_clustering_stops_when_the_objective_converges(train_model):
    assert 2 <= len(get_notes(train_model(iterations=500))["curve"]) < 20


def test_view_weights_follow_the_conversion_rates(train_model):
    notes = get_notes(train_model())
    weights = notes["view_weights"]
    assert weights["buy"] > weights["cart"] > weights["view"]
    assert sum(weights.values()) == pytest.approx(1, abs=1e-3)
    for behavior, weight in weights.items():
        assert any(f"{behavior}: {weight:.3f}" in line for line in notes["summary"])


def test_view_weights_with_a_small_gamma_depart_from_the_prior(train_model):
    near_prior = get_notes(train_model())["view_weights"]
    actual = get_notes(train_model(gamma=0.1, allow_collapse=True))["view_weights"]
    assert actual["view"] < 0.95 * near_prior["view"]


def test_kmeans_uses_only_the_target_view(train_model):
    assert get_notes(train_model(clustering="kmeans"))["view_weights"] == {"buy": 1}


def test_self_weight_recommends_carted_items_that_were_not_bought(train_model):
    last_events = EVENTS.drop_duplicates(["user", "item"], keep="last")
    carts = last_events[last_events.behavior == "cart"].drop_duplicates("user")

    def compute_hit_rate(self_weight):
        item_lists = to_item_lists(train_model(own=self_weight).recommend(3))
        return np.mean([item in item_lists[user] for user, item in zip(carts.user, carts.item, strict=True)])

    assert compute_hit_rate(self_weight=0) < 0.3
    assert compute_hit_rate(self_weight=None) > 0.8


@pytest.mark.parametrize("preference", ["sum", "mean"])
def test_predicted_preferences_match_the_dense_formula(train_model, parquet, preference):
    model = train_model(preference=preference, own=0, neighbours=10)
    fused = np.zeros((USER_COUNT, ITEM_COUNT))
    # Every count is 1, which saturates to 1/2.
    np.add.at(fused, (EVENTS.user, EVENTS.item), EVENTS.behavior.map(get_notes(model)["view_weights"]) / 2)
    similarities = model.fitted_model.scorer.get_item_similarity().weights.toarray()
    if preference == "sum":
        expected = fused @ similarities
    else:
        expected = fused @ similarities.T / ((fused > 0) @ similarities.T).clip(1e-20)

    users, items = np.divmod(np.arange(20 * ITEM_COUNT), ITEM_COUNT)
    predictions = to_pandas(model.predict(parquet({"user": users, "item": items})))
    assert np.allclose(predictions.prediction, expected[users, items], atol=1e-3)
    recommendations = to_pandas(model.recommend(2)).query("source == 'model'")
    assert np.allclose(recommendations.score, expected[recommendations.user, recommendations.item], atol=1e-3)


@parametrize_algorithms
def test_published_settings_collapse_and_raise_unless_allowed(train_model, algorithm):
    config = tomllib.loads((PAPER_CONFIG_DIRECTORY / f"{algorithm}.toml").read_text("utf-8"))
    with pytest.raises(UserError, match="collapsed"):
        train_model(config["algorithm"], **config[algorithm])
    assert get_notes(train_model(algorithm, **config[algorithm], allow_collapse=True))["collapsed"]


def test_detect_collapse_reports_a_dominant_cluster():
    assert "has 95%" in detect_collapse(np.eye(5)[np.arange(200) // 190])


def test_detect_collapse_reports_nearly_uniform_memberships():
    assert "top membership" in detect_collapse(0.189 + 0.05 * np.eye(5)[np.arange(200) % 5])


def test_detect_collapse_accepts_unequal_clusters_and_small_catalogs():
    assert detect_collapse(np.eye(2)[np.arange(200) // 150]) is None
    assert detect_collapse(np.full((20, 5), 0.2)) is None


@pytest.mark.parametrize("neighbor_count", [3, 50])
def test_find_cluster_neighbors_matches_a_brute_force_search(neighbor_count):
    user_count = 40
    item_count = 25
    rng = np.random.default_rng(0)
    preferences = rng.normal(0.3, 1, (user_count, item_count)) * (rng.random((user_count, item_count)) < 0.3)
    preferences[:, 4] = 0
    # No item searches cluster 1. Cluster 4 is searched, and has no members.
    searched_clusters = np.array([rng.permutation([0, 2, 3])[:2] for _ in range(item_count)])
    searched_clusters[:5, 1] = 4
    blocks = [to_block(preferences[:15]), to_block(preferences[:0], 15), to_block(preferences[15:], 15)]

    actual = find_cluster_neighbors(
        DriverExecutor(2).parallelize(blocks),
        searched_clusters,
        user_count=user_count,
        neighbor_count=neighbor_count,
        shrinkage=2.0,
    )

    normalized = preferences / np.linalg.norm(preferences, axis=0).clip(1e-9)
    indicator = (preferences != 0).astype(int)
    common_counts = indicator.T @ indicator
    similarities = normalized.T @ normalized * common_counts / (common_counts + 2)
    compared_count = 0
    for item in range(item_count):
        compared = np.flatnonzero(np.isin(searched_clusters[:, 0], searched_clusters[item]))
        compared_count += len(compared)
        candidates = [other for other in compared.tolist() if other != item and similarities[item, other] > 0]
        expected = sorted(candidates, key=similarities[item].item)[::-1][:neighbor_count]
        assert actual.columns[item].tolist() == expected + [-1] * (neighbor_count - len(expected))
        assert np.allclose(actual.scores[item, : len(expected)], similarities[item, expected], atol=1e-6)
    assert compute_compared_fraction(searched_clusters) == compared_count / item_count**2


@pytest.mark.parametrize(
    ("release_column", "item_columns", "ages"),
    [
        (None, {"Year": [1990, 1999, None]}, [10, 1, 0, 11]),
        ("released", {"released": pd.to_datetime(["1999-01-01", "1990-01-01", "2005-01-01"])}, [1, 10, 0, 2]),
        (None, {"other": [1, 2, 3]}, [0, 0, 0, 1]),
    ],
)
def test_views_of_timestamped_ratings_are_rating_and_promptness(parquet, release_column, item_columns, ages):
    events = pd.DataFrame({"user": [0, 0, 0, 1], "item": [0, 1, 2, 0], "rating": [1.0, 5, 3, 4]})
    events["timestamp"] = (np.array([30, 30, 30, 31]) * SECONDS_PER_YEAR).astype(int)
    dataset = ingest(parquet(events), create_context(None), items=parquet({"item": [0, 1, 2]} | item_columns))

    views = Views.from_dataset(dataset, MvfcSettings(release=release_column))

    assert views.names == ("rating", "promptness")
    values = np.column_stack([events.rating, np.negative(ages)])
    z_scores = (values - values.mean(axis=0)) / values.std(axis=0)
    actual = views.matrix.by_user.stack(lambda block: block.arrays["views"])
    assert np.allclose(actual, 1 / (1 + np.exp(-z_scores)), atol=1e-3)
    with pytest.raises(UserError, match="no release column 'born'"):
        Views.from_dataset(dataset, MvfcSettings(release="born"))


def test_train_with_an_unknown_view_raises(train_model):
    with pytest.raises(UserError, match="no view 'fav': its views are buy, cart, view"):
        train_model(views=["fav"])


@parametrize_algorithms
@pytest.mark.parametrize("settings", [{}, {"events.weights.view": 0}, {"events.cancels": "return"}])
def test_train_with_few_or_no_positive_interactions_succeeds(parquet, algorithm, settings):
    events = {"user": [1, 1, 2], "item": [1, 1, 2], "behavior": ["buy", "return", "view"]}
    settings = settings | {"events.weights.return": 0, f"{algorithm}.clusters": 9}
    model = sparkcf.train(parquet(events), algorithm, settings=settings)
    assert len(to_pandas(model.recommend())) == 3
