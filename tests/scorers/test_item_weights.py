"""Tests of `ItemWeightScorer` against the dense product."""

import numpy as np
import pytest
import scipy.sparse as sp

from sparkcf.data.feedback import FeedbackRules
from sparkcf.scorers import item_weights
from sparkcf.scorers.base import ItemFilter, Pairs, UserBatch
from sparkcf.scorers.item_weights import ItemWeightScorer
from sparkcf.settings.feedback import EventSettings
from tests.helpers.blocks import generate_sparse_array, to_block

USER_COUNT = 30
ITEM_COUNT = 16
INTERACTIONS = (generate_sparse_array(0, (USER_COUNT, ITEM_COUNT), 0.2) > 0).astype(np.float32)
HAS_WEIGHT = generate_sparse_array(2, (ITEM_COUNT, ITEM_COUNT), 0.3) > 0
WEIGHTS = np.where(HAS_WEIGHT, np.random.default_rng(1).normal(size=HAS_WEIGHT.shape), 0).astype(np.float32)
USERS = UserBatch.from_block(to_block(INTERACTIONS).with_arrays(), FeedbackRules.from_settings(("",), EventSettings()))


@pytest.fixture(params=["one_batch", "many_batches", "prepared"])
def scorer_factory(request, monkeypatch):
    """A function from `self_weight` to a scorer, for each of the scorer's three code paths."""
    if request.param == "many_batches":
        monkeypatch.setattr(item_weights, "SCORE_BATCH_SIZE", 20)

    def create_scorer(self_weight=0.0):
        scorer = ItemWeightScorer(sp.csr_array(WEIGHTS), self_weight)
        return scorer.prepare(USERS) if request.param == "prepared" else scorer

    return create_scorer


@pytest.mark.parametrize("self_weight", [0.0, 0.5])
def test_score_equals_interactions_times_weights(scorer_factory, self_weight):
    rows, items = np.random.default_rng(3).integers([[USER_COUNT], [ITEM_COUNT]], size=(2, 300))
    expected = INTERACTIONS @ WEIGHTS + self_weight * INTERACTIONS
    actual = scorer_factory(self_weight).score(USERS, Pairs(rows, items))
    assert np.allclose(actual, expected[rows, items], atol=1e-5)


def test_select_top_k_returns_only_eligible_items_with_positive_scores(scorer_factory):
    k = 4
    allowed = np.arange(ITEM_COUNT) % 4 > 0
    scores = np.where((INTERACTIONS == 0) & allowed, INTERACTIONS @ WEIGHTS, 0)
    top_items = np.argsort(-scores, axis=1)[:, :k]
    expected = np.where(np.take_along_axis(scores, top_items, axis=1) > 0, top_items, -1)
    assert (expected < 0).any(), "the data must produce a padded list"
    assert (expected[:, -1] >= 0).any(), "the data must produce a full list"

    actual = scorer_factory().select_top_k(USERS, k, ItemFilter(sp.csr_array(INTERACTIONS), allowed))
    assert np.array_equal(actual.columns, expected)
