"""The neighborhood models and the papers' rating models, each against its formulas on a dense matrix."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

import sparkcf
from sparkcf.models.elmcf import imputer
from sparkcf.models.elmcf import model as elmcf
from sparkcf.models.mcbcf import matrix_completion
from sparkcf.scorers.base import Pairs, UserBatch
from tests.helpers.logs import GROUP_COUNT, compute_rmse, generate_planted_ratings, split_randomly, to_pandas

USER_COUNT = 60
ITEM_COUNT = 24
# Continuous noise, so that no two neighbors tie.
EVENTS = generate_planted_ratings(USER_COUNT, ITEM_COUNT)
EVENTS["rating"] += np.random.default_rng(0).uniform(0, 0.3, len(EVENTS))
RATINGS = EVENTS.pivot(index="user", columns="item", values="rating").fillna(0).to_numpy()
OBSERVED = RATINGS != 0
PAPER_CONFIG_DIRECTORY = Path(__file__).parents[2] / "conf" / "papers"


@pytest.fixture(scope="module")
def train_model(parquet):
    """A function that trains an algorithm in three blocks, with keyword arguments as its settings."""

    def train(algorithm, events=EVENTS, **settings):
        return sparkcf.train(parquet(events), algorithm, settings={"blocks": 3, algorithm: settings})

    return train


def score_all_cells(model, score=None):
    """Return `score(users, pairs)`, by default the model's scores, as users × items (× features)."""
    fitted_model = model.fitted_model
    score = score or fitted_model.scorer.score
    block_scores = []
    for block in fitted_model.history.collect(lambda block: block):
        users = UserBatch.from_block(block, fitted_model.feedback_rules)
        rows, items = np.divmod(np.arange(len(users) * ITEM_COUNT), ITEM_COUNT)
        scores = score(users, Pairs(rows, items))
        block_scores.append(scores.reshape(len(users), ITEM_COUNT, *scores.shape[1:]))
    return np.concatenate(block_scores)


def compute_cosines(rows, shrinkage=0.0):
    norms = np.sqrt((rows**2).sum(axis=1) + shrinkage)
    return rows @ rows.T / np.outer(norms, norms)


def find_neighbors(similarities, neighbor_count):
    """Return the columns of each row's highest values, excluding the diagonal."""
    off_diagonal = np.where(np.eye(len(similarities)), -np.inf, similarities)
    return np.argsort(-off_diagonal, axis=1, kind="stable")[:, :neighbor_count]


def prune_similarities(similarities, neighbor_count):
    """Keep the positive similarities of each row's neighbors."""
    is_neighbor = np.zeros_like(similarities)
    np.put_along_axis(is_neighbor, find_neighbors(similarities, neighbor_count), 1, axis=1)
    return is_neighbor * similarities.clip(0)


@pytest.mark.parametrize("algorithm", ["itemknn", "userknn"])
def test_knn_with_ratings_predicts_a_damped_mean_of_residuals(algorithm, train_model):
    model = train_model(algorithm, neighbours=5, shrinkage=3, damping=0.2)
    baseline = score_all_cells(model, model.fitted_model.scorer.baseline.score)
    # The neighbors are rows of the oriented matrix.
    orient = np.transpose if algorithm == "itemknn" else np.asarray
    residuals = orient((RATINGS - baseline) * OBSERVED)
    mean_square = (residuals**2).sum() / OBSERVED.sum()
    weights = prune_similarities(compute_cosines(residuals, 3 * mean_square), 5)
    expected = baseline + orient(weights @ residuals / (weights @ orient(OBSERVED) + 0.2))
    assert np.allclose(score_all_cells(model), expected, atol=1e-4)


def test_itemknn_without_ratings_sums_plain_cosines(train_model):
    model = train_model("itemknn", EVENTS[["user", "item"]])
    similarities = compute_cosines(OBSERVED.T.astype(float)) - np.eye(ITEM_COUNT)
    assert np.allclose(score_all_cells(model), OBSERVED @ similarities, atol=1e-4)


@pytest.mark.parametrize(
    "limit", [{"panel_users": 10}, {"panel_ratings": np.sort(OBSERVED.sum(axis=1))[-10:].sum().item()}]
)
def test_neighbor_pool_with_a_limit_holds_the_most_active_users(limit, train_model):
    pool = train_model("userknn", **limit).fitted_model.scorer.pool
    assert pool.codes.tolist() == sorted(np.argsort(-OBSERVED.sum(axis=1), kind="stable")[:10])
    assert np.array_equal(pool.residuals.toarray() != 0, OBSERVED[pool.codes])


def test_lrcf_predicts_the_weighted_mean_of_least_squares_regressions(train_model):
    damping = 0.1
    shrinkage = 5
    model = train_model("lrcf", residuals=False, neighbours=4, shrinkage=shrinkage, damping=damping)
    item_means = RATINGS.sum(axis=0) / OBSERVED.sum(axis=0)
    weighted_sums = np.tile(damping * item_means, (USER_COUNT, 1))
    weight_sums = np.full(RATINGS.shape, damping)
    for (item, _), neighbor in np.ndenumerate(model.fitted_model.scorer.neighbors):
        rated_both = OBSERVED[:, item] & OBSERVED[:, neighbor]
        degrees_of_freedom = rated_both.sum() - 2
        if neighbor < 0 or degrees_of_freedom <= 0:
            continue
        x = RATINGS[rated_both, neighbor]
        y = RATINGS[rated_both, item]
        weight = np.corrcoef(x, y)[0, 1] ** 2 * degrees_of_freedom / (degrees_of_freedom + shrinkage)
        user_weights = weight * OBSERVED[:, neighbor]
        weighted_sums[:, item] += user_weights * np.polyval(np.polyfit(x, y, 1), RATINGS[:, neighbor])
        weight_sums[:, item] += user_weights
    assert np.allclose(score_all_cells(model), weighted_sums / weight_sums, atol=1e-3)


@pytest.mark.parametrize("algorithm", ["nmf", "nmfd"])
def test_plain_nmf_with_negative_ratings_has_nonnegative_factors(algorithm, train_model):
    events = EVENTS.assign(rating=EVENTS.rating - 3)
    model = train_model(algorithm, events, biases=False, reg=0, reg_base=0, updates=1, tolerance=0)

    scorer = model.fitted_model.scorer
    assert (scorer.user_factors >= 0).all()
    assert (scorer.item_factors >= 0).all()
    curve = model.summary["training"]["curve"]
    assert len(curve) == 20
    assert (np.diff(curve) < 0).all()
    rmse = compute_rmse(score_all_cells(model)[OBSERVED], RATINGS[OBSERVED] - 3)
    assert rmse == pytest.approx(curve[-1], abs=0.02)


def test_nmfd_stops_at_the_first_change_below_the_tolerance(train_model):
    curve = train_model("nmfd", tolerance=0.002, iterations=500).summary["training"]["curve"]
    changes = np.abs(np.diff(curve))
    assert changes[-1] < 0.002 < changes[:-1].min()


def get_completed_matrix(model):
    return score_all_cells(model, model.fitted_model.scorer.first_stage.score)


def test_ialm_with_a_full_svd_matches_the_dense_algorithm(train_model, monkeypatch):
    monkeypatch.setattr(matrix_completion, "OVERSAMPLING_RANK", ITEM_COUNT)
    model = train_model("mcbcf", completion="ialm", iterations=12, folds=1)

    errors = np.zeros_like(RATINGS)
    multipliers = np.zeros_like(RATINGS)
    mu = 1 / np.linalg.norm(RATINGS, 2)
    for _ in range(12):
        left, singular_values, right = np.linalg.svd(RATINGS - errors + multipliers / mu, full_matrices=False)
        expected = left * (singular_values - 1 / mu).clip(0) @ right
        errors = (RATINGS - expected + multipliers / mu) * ~OBSERVED
        multipliers += mu * (RATINGS - expected - errors)
        mu *= 1.2

    assert np.abs(get_completed_matrix(model) - expected).max() < 2e-3
    expected_residual = np.linalg.norm((RATINGS - expected) * OBSERVED) / np.linalg.norm(RATINGS)
    assert model.summary["training"]["curve"][-1] == pytest.approx(expected_residual, rel=1e-2)


def test_ialm_at_convergence_reproduces_the_observed_ratings(train_model):
    model = train_model("mcbcf", completion="ialm", folds=1)
    assert np.allclose(get_completed_matrix(model)[OBSERVED], RATINGS[OBSERVED], atol=0.02)


def test_ialm_with_a_maximum_rank_does_not_exceed_it(train_model):
    model = train_model("mcbcf", completion="ialm", folds=1, most_rank=3, iterations=20)
    assert model.summary["training"]["rank"] == 3


@pytest.mark.parametrize(("algorithm", "settings"), [("mcbcf", {"completion": "ialm"}), ("bcf", {})])
def test_bcf_inputs_are_the_cells_of_the_nearest_users_and_items(algorithm, settings, train_model):
    model = train_model(
        algorithm, residuals=False, folds=1, user_neighbours=3, item_neighbours=2, prediction="likeliest", **settings
    )
    scorer = model.fitted_model.scorer
    matrix = get_completed_matrix(model).astype(float) if algorithm == "mcbcf" else RATINGS
    user_neighbors = find_neighbors(compute_cosines(matrix), 3)
    item_neighbors = find_neighbors(compute_cosines(matrix.T), 2)

    actual = score_all_cells(model, scorer.features.gather_neighbor_ratings)
    assert np.allclose(actual[..., :3], matrix[user_neighbors].transpose(0, 2, 1), atol=1e-4)
    assert np.allclose(actual[..., 3:], matrix[:, item_neighbors], atol=1e-4)
    assert len(scorer.system.levels) == 20
    assert set(score_all_cells(model).ravel()) <= set(scorer.system.levels)


@pytest.mark.parametrize(
    ("fill", "anchor", "targets"), [("als", "fill", "observed"), ("knn", "mean", "observed"), ("knn", "fill", "filled")]
)
def test_elmcf_matches_a_separate_elm_for_each_item(fill, anchor, targets, train_model, monkeypatch):
    monkeypatch.setattr(elmcf, "GRAM_BATCH_BYTES", 5000)
    monkeypatch.setattr(imputer, "KNN_USER_BATCH_SIZE", 7)
    unit_count = 20
    # Some items have more ratings than hidden units, and some fewer.
    assert OBSERVED.sum(axis=0).min() < unit_count <= OBSERVED.sum(axis=0).max()
    model = train_model(
        "elmcf", hidden_units=unit_count, ridge=2, fill=fill, neighbours=4, anchor=anchor, targets=targets
    )
    scorer = model.fitted_model.scorer
    imputed = score_all_cells(model, scorer.imputer.model.score)
    if fill == "knn":
        squared_distances = ((RATINGS[:, None] - RATINGS) ** 2).sum(axis=2)
        neighbors = find_neighbors(-squared_distances, 4)
        imputed = (RATINGS[neighbors].sum(axis=1) + imputed) / (OBSERVED[neighbors].sum(axis=1) + 1)
    filled = np.where(OBSERVED, RATINGS, imputed)

    actual = score_all_cells(model)
    for item in range(ITEM_COUNT):
        is_other = np.arange(ITEM_COUNT) != item
        hidden = np.tanh(filled[:, is_other] @ scorer.input_weights[is_other] + scorer.hidden_biases)
        anchors = imputed[:, item] if anchor == "fill" else RATINGS[OBSERVED[:, item], item].mean()
        is_training_row = OBSERVED[:, item] | (targets == "filled")
        design = hidden[is_training_row]
        residuals = (filled[:, item] - anchors)[is_training_row]
        output_weights = np.linalg.solve(design.T @ design + 2 * np.eye(unit_count), design.T @ residuals)
        assert np.allclose(actual[:, item], anchors + hidden @ output_weights, atol=1e-3)


@pytest.mark.parametrize(
    ("config_name", "algorithm"),
    [
        ("nmfd", "nmfd"),
        ("nmfd", "nmf"),
        ("nmfd-unregularised", "nmfd"),
        ("mcbcf", "mcbcf"),
        ("mcbcf", "bcf"),
        ("elmcf", "elmcf"),
        ("elmcf", "lrcf"),
        ("elmcf-filled", "elmcf"),
    ],
)
def test_published_config_trains_saves_and_folds_in(config_name, algorithm, cli, parquet, tmp_path):
    train, test = split_randomly(generate_planted_ratings())
    config_path = PAPER_CONFIG_DIRECTORY / f"{config_name}.toml"
    command = ["train", "--input", parquet(train), "--output", tmp_path / "model", "--config", config_path]
    if tomllib.loads(config_path.read_text("utf-8"))["algorithm"] != algorithm:
        command += ["--algorithm", algorithm]
    assert cli(*command).code == 0

    model = sparkcf.load(tmp_path / "model")
    assert model.algorithm == algorithm
    predictions = to_pandas(model.predict(parquet(test)))
    assert np.corrcoef(predictions.prediction, test.rating)[0, 1] > 0.5

    new_events = generate_planted_ratings(seed=5).query("user < 40").eval("user = user + 1000")
    recommendations = to_pandas(model.recommend(3, users=parquet(new_events[["user"]]), fresh=parquet(new_events)))
    assert (recommendations.user % GROUP_COUNT == recommendations.item % GROUP_COUNT).mean() > 0.5


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("mcbcf", {"completion": "ialm", "iterations": 3, "folds": 1}), ("elmcf", {"fill": "knn"})],
)
def test_published_method_on_spark_matches_the_driver(algorithm, settings, parquet):
    path = parquet(EVENTS)
    on_driver = sparkcf.train(path, algorithm, settings={algorithm: settings, "engine": "driver"})
    on_spark = sparkcf.train(path, algorithm, settings={algorithm: settings, "engine": "spark"})
    assert np.allclose(score_all_cells(on_spark), score_all_cells(on_driver), atol=0.02)
