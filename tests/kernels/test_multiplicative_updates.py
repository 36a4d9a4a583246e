"""Tests of the multiplicative updates against the dense formulas for R ≈ A B Qᵀ."""

import numpy as np
import pytest

from sparkcf.kernels import multiplicative_updates
from sparkcf.kernels.arrays import append_zero_row
from sparkcf.kernels.multiplicative_updates import MultiplicativeUpdateRule, update_mixing, update_rows
from sparkcf.kernels.tiles import Tiles
from tests.helpers.blocks import generate_sparse_array, to_block

USER_COUNT = 40
ITEM_COUNT = 25
RANK = 3
RNG = np.random.default_rng(0)
RATINGS = generate_sparse_array(0, (USER_COUNT, ITEM_COUNT), 0.5)
IS_OBSERVED = RATINGS != 0
DEGREES = IS_OBSERVED.sum(axis=1)
LOADINGS = RNG.uniform(0.1, 1, (USER_COUNT, RANK)).astype(np.float32)
MIXING = RNG.uniform(0.1, 1, (RANK, RANK)).astype(np.float32)
ITEM_FACTORS = RNG.uniform(0.1, 1, (ITEM_COUNT, RANK)).astype(np.float32)


def run_updates(penalty, update_count, *, offset=0.0, bias_penalty=None, mixing=MIXING):
    rule = MultiplicativeUpdateRule(
        design=append_zero_row(np.column_stack([ITEM_FACTORS, np.ones(ITEM_COUNT, np.float32)])),
        column_offsets=append_zero_row(np.full(ITEM_COUNT, offset, np.float32)),
        rating_scale=1.0,
        mixing=mixing,
        base_penalty=0.0,
        per_rating_penalty=penalty,
        bias_penalty=bias_penalty,
        update_count=update_count,
    )
    return update_rows(Tiles.from_block(to_block(RATINGS)), LOADINGS, rule)


@pytest.mark.parametrize(("penalty", "update_count"), [(0.0, 1), (0.12, 1), (0.12, 3)])
def test_updates_without_biases_match_dense_formulas(penalty, update_count, monkeypatch):
    monkeypatch.setattr(multiplicative_updates, "GRAM_BATCH_SIZE", 100)
    numerator = RATINGS @ ITEM_FACTORS

    def compute_denominator(loadings):
        factors = loadings @ MIXING
        observed_predictions = np.where(IS_OBSERVED, factors @ ITEM_FACTORS.T, 0)
        return observed_predictions @ ITEM_FACTORS + penalty * DEGREES[:, None] * factors

    loadings = LOADINGS
    for _ in range(update_count):
        loadings = loadings * (numerator @ MIXING.T) / (compute_denominator(loadings) @ MIXING.T)
    expected_mixing = MIXING * (loadings.T @ numerator) / (loadings.T @ compute_denominator(loadings))
    expected_residuals = (RATINGS - loadings @ MIXING @ ITEM_FACTORS.T)[IS_OBSERVED]

    rows, mixing_terms, squared_error = run_updates(penalty, update_count)
    assert np.allclose(rows, np.column_stack([loadings, np.zeros(USER_COUNT)]), rtol=1e-4)
    assert np.allclose(update_mixing(MIXING, mixing_terms), expected_mixing, rtol=1e-4)
    assert squared_error[0] == pytest.approx((expected_residuals**2).sum(), rel=1e-4)


def test_update_rows_with_biases_decreases_loss_and_keeps_factors_positive():
    penalty = 0.05
    bias_penalty = 4.0
    offset = 3.0
    identity = np.eye(RANK, dtype=np.float32)
    losses = []
    for update_count in (1, 2, 4, 16):
        rows, _, squared_error = run_updates(
            penalty, update_count, offset=offset, bias_penalty=bias_penalty, mixing=identity
        )
        factors = rows[:, :-1]
        biases = rows[:, -1]
        residuals = np.where(IS_OBSERVED, RATINGS - offset - biases[:, None] - factors @ ITEM_FACTORS.T, 0)
        assert (factors > 0).all()
        # The gradient of the loss in the biases is 0.
        assert np.allclose(residuals.sum(axis=1), bias_penalty * biases, atol=1e-3)
        assert squared_error[0] == pytest.approx((residuals**2).sum(), rel=1e-4)
        regularization = penalty * DEGREES @ (factors**2).sum(axis=1) + bias_penalty * biases @ biases
        losses.append(squared_error[0] + regularization)
    assert (np.diff(losses) < 0).all()
