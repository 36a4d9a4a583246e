"""Similar items and the `because` column, compared with plain loops."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse as sp

from sparkcf.data.feedback import FeedbackRules
from sparkcf.data.id_map import IdMap
from sparkcf.inference import explain
from sparkcf.inference.explain import NO_REASON, explain_recommendations
from sparkcf.inference.similar_items import build_similar_items_table
from sparkcf.scorers.base import ItemSimilarity, UserBatch
from tests.helpers.blocks import generate_sparse_array, to_block

USER_COUNT = 12
ITEM_COUNT = 15
ZERO_VECTOR_ITEM = 4
POSITIVE_THRESHOLD = 3.0


def generate_similarity(representation):
    """Return an `ItemSimilarity` of `weights` or `vectors`, and its dense items × items scores."""
    rng = np.random.default_rng(0)
    shape = (ITEM_COUNT, ITEM_COUNT)
    weights = rng.integers(-2, 4, shape).astype(np.float32) * (rng.random(shape) < 0.5)
    if representation == "weights":
        return ItemSimilarity(weights=sp.csr_array(weights)), weights
    vectors = rng.standard_normal((ITEM_COUNT, 3), np.float32)
    vectors[ZERO_VECTOR_ITEM] = 0
    unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)
    return ItemSimilarity(vectors=vectors), unit_vectors @ unit_vectors.T


@pytest.mark.parametrize("list_length", [2, 40])
@pytest.mark.parametrize("representation", ["weights", "vectors"])
def test_similar_items_match_loop(representation, list_length):
    similarity, scores = generate_similarity(representation)
    is_related = scores > 0 if representation == "weights" else scores != 0
    allowed_items = np.arange(ITEM_COUNT) % 5 > 0
    expected = []
    for item in range(ITEM_COUNT):
        neighbors = [other for other in np.flatnonzero(allowed_items & is_related[item]) if other != item]
        neighbors.sort(key=lambda other: -scores[item, other])
        for rank, neighbor in enumerate(neighbors[:list_length], 1):
            expected.append((f"i{item}", f"i{neighbor}", rank, pytest.approx(scores[item, neighbor], abs=1e-6)))

    item_ids = IdMap(pa.array([f"i{code}" for code in range(ITEM_COUNT)]))
    item_slices = [slice(start, stop) for start, stop in pairwise([0, 0, 6, 6, ITEM_COUNT, ITEM_COUNT])]
    actual = pa.concat_tables(
        build_similar_items_table(
            item_slice, similarity, item_ids, list_length=list_length, allowed_items=allowed_items
        )
        for item_slice in item_slices
    )
    assert [tuple(row.values()) for row in actual.to_pylist()] == expected


@pytest.mark.parametrize("batch_size", [3, 1000])
@pytest.mark.parametrize("representation", ["weights", "vectors"])
def test_explanations_match_loop(representation, batch_size, monkeypatch):
    monkeypatch.setattr(explain, "PAIR_BATCH_SIZE", batch_size)
    similarity, scores = generate_similarity(representation)
    ratings = generate_sparse_array(1, (USER_COUNT, ITEM_COUNT), np.linspace(0, 0.7, USER_COUNT)[:, None])
    feedback_rules = FeedbackRules(
        behaviors=("",),
        target_index=0,
        seen_indices=(0,),
        cancel_indices=(),
        weights=(1.0,),
        positive_threshold=POSITIVE_THRESHOLD,
    )
    users = UserBatch.from_block(to_block(ratings, start=100), feedback_rules)

    def find_reason(row, item):
        candidates = np.flatnonzero(ratings[row] >= POSITIVE_THRESHOLD).tolist()
        if item in candidates:
            return item
        if representation == "weights":
            candidates = [candidate for candidate in candidates if scores[candidate, item] > 0]
        return max(candidates, key=lambda candidate: scores[candidate, item], default=NO_REASON)

    rows, items = np.divmod(np.random.default_rng(0).permutation(USER_COUNT * ITEM_COUNT), ITEM_COUNT)
    expected = list(map(find_reason, rows, items, strict=True))
    assert explain_recommendations(similarity, users, rows, items).tolist() == expected
    assert explain_recommendations(similarity, users, rows[:0], items[:0]).tolist() == []
    assert set(explain_recommendations(None, users, rows, items)) == {NO_REASON}
