"""The datasets that `filter`, `compact` and `without_ratings` derive."""

import weakref

import numpy as np
import pandas as pd
import pytest

from sparkcf.data.ingest import ingest
from sparkcf.engine.base import identity
from sparkcf.job_context import create_context


def collect_strengths(dataset):
    return dataset.positive_interactions.by_user.stack(lambda block: block.to_csr().toarray())


@pytest.fixture(scope="module")
def ratings_path(parquet):
    """Six users who each rate four items with 5."""
    return parquet({"user": np.arange(24) // 4, "item": np.arange(24) % 4, "rating": np.full(24, 5.0)})


@pytest.mark.parametrize("block_count", [1, 4, 50])
def test_compact_after_filter_equals_ingest_of_same_events(parquet, block_count):
    rng = np.random.default_rng(0)
    events = pd.DataFrame(
        {"user": np.arange(600) % 20, "item": rng.permutation(600) % 15, "behavior": rng.choice(["buy", "view"], 600)}
    )
    context = create_context({"blocks": block_count})
    dataset = ingest(parquet(events), context)

    subset = dataset.filter(lambda block: (block.row_codes % 3 > 0) & (block.columns % 4 > 0))
    assert subset.shape == dataset.shape
    assert subset.feedback_rules == dataset.feedback_rules

    actual = subset.compact()
    expected = ingest(parquet(events.query("user % 3 > 0 and item % 4 > 0")), context)
    assert actual.users.ids == expected.users.ids
    assert actual.items.ids == expected.items.ids
    assert actual.feedback_rules == expected.feedback_rules != dataset.feedback_rules
    assert np.array_equal(collect_strengths(actual), collect_strengths(expected))
    assert [block.start for block in actual.events.collect(identity)] == actual.statistics.block_bounds[:-1].tolist()


def test_without_ratings_shares_cached_views_and_releases_parent(ratings_path):
    dataset = ingest(ratings_path, create_context({}))
    view = dataset.without_ratings()

    assert dataset.has_ratings
    assert not view.has_ratings
    assert view.statistics is dataset.statistics
    assert view.positive_interactions is dataset.positive_interactions
    assert view.feedback_rules is dataset.feedback_rules
    parent_reference = weakref.ref(dataset)
    del dataset
    assert parent_reference() is None


def test_without_ratings_then_filter_or_compact_recomputes_views(ratings_path):
    view = ingest(ratings_path, create_context({})).without_ratings()

    subset = view.filter(lambda block: block.columns < 1)
    assert subset.statistics.event_count == 6
    assert subset.positive_interactions.statistics.entry_count == 6
    assert view.compact().positive_interactions is not view.positive_interactions
