"""The ranker's second stage: a blend of boosted trees and a linear ranker, weighted by validation NDCG.

A list is the candidates of one user in one hold-out. Its examples share a key, and are positive if they were held out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import expit

from sparkcf.engine.base import Shards
from sparkcf.engine.xgboost_training import BoostedTrees, TrainingExamples
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.hashing import SeedOffset, hash_to_uniform
from sparkcf.kernels.ranking_metrics import compute_ndcg
from sparkcf.models.base import TrainingContext
from sparkcf.models.ensemble.boosting import VALIDATION_FRACTION, BoostSettings, train_trees
from sparkcf.models.ranker.features import SourceFeature
from sparkcf.models.ranker.linear import LinearRanker, index_lists
from sparkcf.models.ranker.sources import get_source_spec
from sparkcf.models.ranker.training_set import RerankerTrainingSet, set_validation_flag
from sparkcf.progress import measure_seconds

# A small training set gets trees of at most this depth, and keeps every negative example.
MAX_SMALL_SET_DEPTH = 3
# Any other training set keeps this fraction of its negative examples.
NEGATIVE_SAMPLE_FRACTION = 0.3
XGBOOST_PARAMETERS = {"objective": "binary:logistic", "reg_lambda": 60.0, "colsample_bynode": 0.3}
# All else being equal, a source's higher score or lower rank never lowers the trees' output. This reduces overfitting.
MONOTONE_DIRECTIONS = {SourceFeature.SCORE: 1, SourceFeature.RELATIVE_SCORE: 1, SourceFeature.RANK: -1}
# Validation chooses the trees' weight in the blend from these.
TREE_WEIGHT_GRID = (0.15, 0.5, 0.85)
NDCG_CUTOFF = 10
SIGMOID_TEMPERATURE = 2


# The stored names are fixed by model format 1.
@stored("ranker_judge")
@dataclass(frozen=True)
class Reranker:
    """Scores candidates by `tree_weight` × the trees' margin + (1 − `tree_weight`) × the linear ranker's score."""

    trees: BoostedTrees
    linear: LinearRanker
    tree_weight: float = field(metadata={"stored_name": "tree_share"})

    def predict(self, features: Array) -> Array:
        """Return a score in [0, 1] for each row of `features`. Scores rank one user's items, and are not calibrated."""
        blend = _blend_scores(self.trees.predict(features), self.linear.predict(features), self.tree_weight)
        return expit(blend / SIGMOID_TEMPERATURE).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class RerankerTrainer:
    """Fits and validates rerankers on one training set."""

    training_set: RerankerTrainingSet
    source_names: tuple[str, ...]
    """The algorithms whose features the examples hold, in order."""
    settings: BoostSettings
    training: TrainingContext

    def fit_and_validate(self) -> tuple[Reranker, Array]:
        """Fit a reranker without the validation lists, and choose its tree weight on them.

        Returns:
            The reranker, and validation lists × (1 + sources): the NDCG of the reranker, then of each source.
        """
        examples = self.training_set.examples
        trees, linear = self._fit_models(examples, self.settings)
        ndcg = examples.stack(
            _evaluate_blends, trees=trees, linear=linear, source_count=len(self.source_names), seed=self.training.seed
        )
        blend_ndcg, source_ndcg = np.hsplit(ndcg, [len(TREE_WEIGHT_GRID)])
        best_index = int(blend_ndcg.sum(axis=0).argmax())
        reranker = Reranker(trees, linear, TREE_WEIGHT_GRID[best_index])
        return reranker, np.column_stack([blend_ndcg[:, best_index], source_ndcg])

    def refit(self, reranker: Reranker) -> Reranker:
        """Fit a reranker on all lists, with the tree count and the tree weight of the validated `reranker`."""
        # The flag overrides the random validation fraction, so no list is held out and there is no early stopping.
        examples = self.training_set.examples.map(set_validation_flag, is_validation=False)
        trees, linear = self._fit_models(examples, replace(self.settings, trees=reranker.trees.tree_count))
        return Reranker(trees, linear, reranker.tree_weight)

    def evaluate_sources(self) -> Array:
        """Return the NDCG as lists × sources. No source was fitted on the held-out events, so all lists count."""
        return self.training_set.examples.stack(_evaluate_lists, len(self.source_names))

    def _fit_models(
        self, examples: Shards[TrainingExamples], settings: BoostSettings
    ) -> tuple[BoostedTrees, LinearRanker]:
        """Fit the trees, which stop early on the validation lists, and the linear ranker, which excludes them."""
        seed = self.training.seed
        if self.training_set.is_small:
            settings = replace(settings, depth=min(settings.depth, MAX_SMALL_SET_DEPTH))
        else:
            examples = examples.map(_sample_negatives, seed).cache()
        parameters = XGBOOST_PARAMETERS | {"monotone_constraints": _build_monotone_constraints(self.source_names)}
        trees = train_trees(examples, settings, self.training, parameters)
        with measure_seconds(self.training.seconds, "linear"):
            linear = LinearRanker.fit(examples.map(_drop_validation_lists, seed).cache())
        return trees, linear


def _build_monotone_constraints(source_names: Sequence[str]) -> tuple[int, ...]:
    """Return XGBoost's constraint for each of the sources' features. The later features are unconstrained."""
    constraints = []
    for name in source_names:
        is_monotone = get_source_spec(name).is_monotone
        constraints += [MONOTONE_DIRECTIONS[feature] if is_monotone else 0 for feature in SourceFeature]
    return tuple(constraints)


def _blend_scores(tree_scores: Array, linear_scores: Array, tree_weight: float) -> Array:
    return tree_weight * tree_scores + (1 - tree_weight) * linear_scores


def _sample_negatives(examples: TrainingExamples, seed: int) -> TrainingExamples:
    """Keep every positive example, and `NEGATIVE_SAMPLE_FRACTION` of the negative ones."""
    _, positions = index_lists(examples.keys)
    draws = hash_to_uniform(seed + SeedOffset.NEGATIVE_SAMPLING, examples.keys, positions)
    return examples.take((draws < NEGATIVE_SAMPLE_FRACTION) | (examples.labels > 0))


def _drop_validation_lists(examples: TrainingExamples, seed: int) -> TrainingExamples:
    return examples.take(~examples.get_validation_mask(VALIDATION_FRACTION, seed))


def _evaluate_blends(
    examples: TrainingExamples, *, trees: BoostedTrees, linear: LinearRanker, source_count: int, seed: int
) -> Array:
    """Return a row for each validation list: the NDCG at each of `TREE_WEIGHT_GRID`, then of each source."""
    validation_examples = examples.take(examples.get_validation_mask(VALIDATION_FRACTION, seed))
    tree_scores = trees.predict(validation_examples.features)
    linear_scores = linear.predict(validation_examples.features)
    blends = [_blend_scores(tree_scores, linear_scores, tree_weight) for tree_weight in TREE_WEIGHT_GRID]
    return _evaluate_lists(validation_examples, source_count, blends)


def _evaluate_lists(examples: TrainingExamples, source_count: int, model_scores: Sequence[Array] = ()) -> Array:
    """Return a row for each list: the NDCG among its candidates of each of `model_scores`, then of each source."""
    list_indices, positions = index_lists(examples.keys)
    relevant_counts = np.bincount(list_indices, examples.labels).astype(int)
    source_scores = [-examples.features[:, SourceFeature.RANK.get_column(index)] for index in range(source_count)]
    ndcg_columns = []
    for scores in (*model_scores, *source_scores):
        ranked_labels = examples.labels[np.lexsort((-scores, list_indices))]
        ndcg = compute_ndcg(
            list_indices=list_indices,
            positions=positions,
            is_relevant=ranked_labels,
            relevant_counts=relevant_counts,
            cutoff=NDCG_CUTOFF,
        )
        ndcg_columns.append(ndcg)
    return np.column_stack(ndcg_columns)
