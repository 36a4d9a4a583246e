"""`ranker`: candidates from several sources, reranked by XGBoost and a linear model. The default for lists.

1. Hold out some events, the latest if they have timestamps (`holdout.py`), and fit each source on the rest.
2. Take each source's top items and the user's own unconverted ones (`candidates.py`), and extract their features
   (`features.py`). Small datasets use several holdouts (`training_set.py`).
3. Train trees and a linear model to rank the held-out candidates first (`reranker.py`).
4. Refit the sources on all events.

A single source becomes the model if it beats the reranker on the validation lists, or if the dataset is too small to
validate a reranker. The first source is also the model where lists may repeat items and no holdout can show when.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.feedback import FeedbackRules
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.kernels.entry_arrays import VALUE_KEY
from sparkcf.kernels.top_k import TopK, select_top_k_of_sparse
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.ensemble.boosting import (
    LEARNING_RATE_DESCRIPTION,
    MIN_CHILD_WEIGHT_DESCRIPTION,
    TREE_COUNT_DESCRIPTION,
    BoostSettings,
    record_feature_importances,
)
from sparkcf.models.ranker.candidates import CandidateBatch, CandidateGenerator, allows_history_items
from sparkcf.models.ranker.cooccurrence import choose_neighbor_count
from sparkcf.models.ranker.features import FEATURE_GROUP_NAMES, count_features_by_group, extract_features
from sparkcf.models.ranker.holdout import allows_repeats, can_validate
from sparkcf.models.ranker.reranker import Reranker, RerankerTrainer
from sparkcf.models.ranker.sources import fit_source
from sparkcf.models.ranker.training_set import build_training_set
from sparkcf.models.registry import load_algorithm, validate_algorithm_name
from sparkcf.progress import logger, measure_seconds
from sparkcf.scorers.base import ItemFilter, ItemSimilarity, Pairs, Scorer, UserBatch
from sparkcf.settings.base import setting

# With fewer lists than this, validation cannot distinguish the reranker from a source.
MIN_RERANKER_LISTS = 150
# Fewer lists suffice to compare the sources, since nothing is fitted to them.
MIN_COMPARISON_LISTS = 30
# The maximum number of holdouts. Each one refits the sources.
MAX_HOLDOUT_COUNT = 6
# A source replaces the default model if its mean NDCG is higher by this many standard errors.
SIGNIFICANCE_Z = 1.5


@dataclass(frozen=True)
class RankerSettings(BoostSettings):
    """XGBoost reranks the candidates of several sources. Each source takes its own settings."""

    trees: int = setting(250, TREE_COUNT_DESCRIPTION, ge=1, le=100_000)
    learning_rate: float = setting(0.1, LEARNING_RATE_DESCRIPTION, gt=0, le=1, tune=(0.02, 0.3))
    least_leaf: float = setting(10.0, MIN_CHILD_WEIGHT_DESCRIPTION, ge=0, tune=(1.0, 300.0))
    sources: tuple[str, ...] = setting(
        ("ease", "ials", "itemknn", "popular"),
        "The algorithms that generate candidates. The first is the model if the dataset is too small for validation.",
        min_length=1,
    )
    candidates: int = setting(
        40, "The number of candidates from the first source. Each other source gives half as many.", ge=2, le=10_000
    )

    def __post_init__(self) -> None:
        for name in self.sources:
            if self.sources.count(name) > 1:
                raise ValueError(f"sources lists '{name}' more than once")
        for name in self.sources:
            validate_algorithm_name(name)
            if name in ("auto", "ranker") or load_algorithm(name).needs_ratings:
                raise ValueError(f"'{name}' cannot be a source: a source is a single-stage model of implicit feedback")


@stored("ranked")
@dataclass(frozen=True)
class RankerScorer(Scorer):
    """Generates candidates and scores them with the reranker."""

    generator: CandidateGenerator = field(metadata={"stored_name": "stage"})
    reranker: Reranker = field(metadata={"stored_name": "judge"})

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the reranker's score for each of `pairs`, whose rows index `users`. They need not be candidates."""
        scores = np.empty(len(pairs), np.float32)
        for row_slice, batch in self._iterate_batches(users):
            pair_indices = np.flatnonzero((pairs.rows >= row_slice.start) & (pairs.rows < row_slice.stop))
            batch_pairs = Pairs(pairs.rows[pair_indices] - row_slice.start, pairs.items[pair_indices])
            scores[pair_indices] = self.reranker.predict(extract_features(batch, batch_pairs))
        return scores

    def select_top_k(self, users: UserBatch, k: int, item_filter: ItemFilter) -> TopK:
        """Return, for each of `users`, the `k` candidates with the highest scores among those in `item_filter`."""
        top_k = TopK.create_empty(len(users), k)
        for row_slice, batch in self._iterate_batches(users):
            batch_filter = ItemFilter(item_filter.excluded[row_slice], item_filter.allowed)
            pairs = batch.generate_candidates(batch_filter, min_count=k)
            scores = Block(
                start=0,
                column_count=users.events.column_count,
                indptr=np.searchsorted(pairs.rows, np.arange(len(batch.users) + 1)),
                columns=pairs.items,
                arrays={VALUE_KEY: self.reranker.predict(extract_features(batch, pairs))},
            )
            top_k.set_rows(row_slice, select_top_k_of_sparse(scores.to_csr(), k))
        return top_k

    def get_item_similarity(self) -> ItemSimilarity | None:
        """Return the first item vectors and the first item weights that the sources have."""
        optional_similarities = [source.get_item_similarity() for source in self.generator.sources]
        similarities = [similarity for similarity in optional_similarities if similarity is not None]
        if not similarities:
            return None
        vectors = next((similarity.vectors for similarity in similarities if similarity.vectors is not None), None)
        weights = next((similarity.weights for similarity in similarities if similarity.weights is not None), None)
        return ItemSimilarity(vectors, weights)

    def _iterate_batches(self, users: UserBatch) -> Iterator[tuple[slice, CandidateBatch]]:
        # `events.seen` may differ from training, so the layout comes from the number of fitted weights.
        base_feature_count = sum(count_features_by_group(self.generator, users, has_novel_features=False))
        has_novel_features = len(self.reranker.linear.weights) > base_feature_count
        return self.generator.iterate_batches(users, has_novel_features)


def fit(dataset: Dataset, settings: RankerSettings, training: TrainingContext) -> Scorer:
    """Fit the two-stage ranker, or the single source that validation prefers.

    Args:
        dataset: The training events.
        settings: The `ranker.*` settings.
        training: Receives the chosen model, the validation NDCG and the feature importances as notes.
    """
    # These come from the whole dataset, so that the features have the same scale in every holdout.
    neighbor_count = choose_neighbor_count(dataset.positive_interactions)
    time_span = _compute_time_span(dataset)

    def fit_generator(subset: Dataset, source_training: TrainingContext) -> CandidateGenerator:
        sources = {name: fit_source(name, subset, neighbor_count, source_training) for name in settings.sources}
        with measure_seconds(training.seconds, "item features"):
            return CandidateGenerator.fit(subset, sources, settings.candidates, time_span)

    def fit_single_source(name: str, reason: str) -> Scorer:
        training.notes.update(chosen=name, summary=[f"Lists come from {name} without reranking: {reason}"])
        return fit_source(name, dataset, neighbor_count, training)

    if not can_validate(dataset):
        reason = "events.seen allows repeats, and the reranker learns those only from unmerged events with timestamps"
        return fit_single_source(settings.sources[0], reason)

    # Sources differ most in how they rank a user's own items, so with repeats even a small dataset compares them.
    min_list_count = MIN_COMPARISON_LISTS if allows_repeats(dataset.feedback_rules) else MIN_RERANKER_LISTS
    training_set = build_training_set(
        dataset,
        lambda subset: fit_generator(subset, training.without_notes),
        training,
        min_list_count=min_list_count,
        max_holdout_count=MAX_HOLDOUT_COUNT,
    )
    if training_set is None:
        return fit_single_source(settings.sources[0], "the dataset is too small to validate a reranker")

    trainer = RerankerTrainer(
        training_set=training_set, source_names=settings.sources, settings=settings, training=training
    )
    if training_set.list_count < MIN_RERANKER_LISTS:
        best_source = _select_model(settings.sources, trainer.evaluate_sources(), training)
        reason = "the dataset is too small to validate a reranker, so only the sources were compared"
        return fit_single_source(best_source, reason)

    reranker, validation_ndcg = trainer.fit_and_validate()
    if len(validation_ndcg) > 1:
        best_model = _select_model(("ranker", *settings.sources), validation_ndcg, training)
        if best_model != "ranker":
            return fit_single_source(best_model, "its validation NDCG is higher than the reranker's")
    if training_set.holdout_count > 1:
        reranker = trainer.refit(reranker)

    logger.info("ranker: fitting the sources on all events")
    generator = fit_generator(dataset, training)
    training.notes.update(
        chosen="ranker", lists=training_set.list_count, trees=reranker.trees.tree_count, tree_share=reranker.tree_weight
    )
    group_sizes = dataset.events.collect(_count_block_features, generator, dataset.feedback_rules)[0]
    record_feature_importances(reranker.trees, [*settings.sources, *FEATURE_GROUP_NAMES], group_sizes, training)
    return RankerScorer(generator, reranker)


def _compute_time_span(dataset: Dataset) -> float:
    """Return the seconds from the first event to the last, at least 1, or 0 without timestamps."""
    if not dataset.has_timestamps:
        return 0.0
    return max(dataset.statistics.last_time - dataset.statistics.first_time, 1.0)


def _select_model(names: tuple[str, ...], ndcg: Array, training: TrainingContext) -> str:
    """Record the means of `ndcg` (lists × `names`). Return the first name, unless another is significantly better."""
    training.notes["validation"] = dict(zip(names, ndcg.mean(axis=0).round(4).tolist(), strict=True))
    differences = ndcg - ndcg[:, :1]
    standard_errors = differences.std(axis=0) / np.sqrt(len(differences))
    lower_bounds = differences.mean(axis=0) - standard_errors * SIGNIFICANCE_Z
    return names[int(lower_bounds.argmax())]


def _count_block_features(events: Block, generator: CandidateGenerator, feedback_rules: FeedbackRules) -> list[int]:
    """Return the number of features in each group, which is the same for every block of `events`."""
    users = UserBatch.from_block(events, feedback_rules)
    return count_features_by_group(generator, users, allows_history_items(feedback_rules))


RANKER = Algorithm(RankerSettings, fit)
