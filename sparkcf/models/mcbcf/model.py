"""`mcbcf`: broad collaborative filtering combined with matrix completion. `bcf` is the same without completion.

1. Complete the rating matrix R, giving D (`matrix_completion`).
2. Find each user's k and each item's l nearest neighbors, by cosine on D (`features`).
3. The input for (u, i) is [D[neighbors of u, i] | D[u, neighbors of i]], and the label is the rating, one-hot.
4. Train a broad learning system (`broad_learning`): Z = relu(input · W_z) and H = relu(Z · W_h) with random W_z and
   W_h, and the output weights W are the ridge solution of [Z | H] W = labels.
5. Predict the rating level with the largest output.

Exact completion fits the noise, and the most likely level has a high RMSE. So by default D is a regularized factor
model without its biases, the model's prediction for (u, i) is an additional input, training inputs are computed out
of fold, and the prediction is the expected level. conf/papers/mcbcf.toml restores the published method.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import DistributedMatrix
from sparkcf.engine.base import Shards
from sparkcf.engine.xgboost_training import TrainingExamples
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.block import Block
from sparkcf.kernels.broad_learning import create_random_layer, solve_output_weights
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.ensemble.folds import build_in_sample_examples, build_out_of_fold_examples
from sparkcf.models.factorization.first_stage import fit_first_stage
from sparkcf.models.mcbcf.broad_learning import BroadLearningSystem
from sparkcf.models.mcbcf.features import CompletedFeatures, NeighborFeatures, ObservedFeatures
from sparkcf.models.mcbcf.matrix_completion import complete_matrix
from sparkcf.models.mcbcf.settings import BcfSettings, McbcfSettings
from sparkcf.models.neighborhood.residuals import build_zero_scorer
from sparkcf.scorers.base import Pairs, UserBatch
from sparkcf.scorers.two_stage import RerankingScorer

# A rating scale with more distinct values than this is divided into this many bins.
MAX_LEVELS = 20

type FeatureFitter = Callable[[Dataset, TrainingContext], NeighborFeatures]


@stored("broad_filter")
@dataclass(frozen=True)
class BcfScorer(RerankingScorer):
    """Step 5: converts the outputs of the broad learning system to a rating."""

    features: NeighborFeatures = field(metadata={"stored_name": "inputs"})
    system: BroadLearningSystem
    predicts_expectation: bool = field(metadata={"stored_name": "expected"})
    """Whether to predict the expected level, rather than the most likely one."""

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the predicted rating of each of `pairs`, whose rows index `users`."""
        outputs = self.system.compute_outputs(self.features.compute_features(users, pairs))
        levels = self.system.levels
        if not self.predicts_expectation:
            return levels[outputs.argmax(axis=1)]
        # The outputs sum to slightly less than 1. The remaining probability goes to the mean rating.
        mean = np.float32(self.features.rating_mean)
        return mean + outputs @ (levels - mean)


def fit_mcbcf(dataset: Dataset, settings: McbcfSettings, training: TrainingContext) -> BcfScorer:
    """Fit MC+BCF to the ratings of `dataset`. The completion also generates the candidates for lists."""
    statistics = dataset.ratings.statistics

    def fit_features(subset: Dataset, training: TrainingContext) -> CompletedFeatures:
        if settings.completion == "ialm":
            completion = complete_matrix(
                subset.ratings,
                training,
                max_rank=settings.most_rank,
                max_iterations=settings.iterations,
                tolerance=settings.tolerance,
            )
        else:
            completion = training.fit("als", subset)
        return CompletedFeatures.fit(subset.ratings, completion, settings, statistics)

    features = fit_features(dataset, training)
    return BcfScorer(
        first_stage=features.base_model,
        candidate_count=settings.candidates,
        features=features,
        system=_fit_system(dataset, settings, training, features=features, fit_features=fit_features),
        predicts_expectation=settings.prediction == "expected",
    )


def fit_bcf(dataset: Dataset, settings: BcfSettings, training: TrainingContext) -> BcfScorer:
    """Fit BCF to the ratings of `dataset`: steps 2 to 4 on the observed matrix."""
    statistics = dataset.ratings.statistics

    def fit_features(subset: Dataset, training: TrainingContext) -> ObservedFeatures:
        baseline = training.fit("baseline", subset) if settings.residuals else build_zero_scorer(subset.items.count)
        return ObservedFeatures.fit(subset, baseline, settings, statistics)

    features = fit_features(dataset, training)
    return BcfScorer(
        first_stage=fit_first_stage(dataset, training),
        candidate_count=settings.candidates,
        features=features,
        system=_fit_system(dataset, settings, training, features=features, fit_features=fit_features),
        predicts_expectation=settings.prediction == "expected",
    )


def _fit_system(
    dataset: Dataset,
    settings: BcfSettings,
    training: TrainingContext,
    *,
    features: NeighborFeatures,
    fit_features: FeatureFitter,
) -> BroadLearningSystem:
    """Step 4: train the mapped nodes, then add the enhancement nodes incrementally.

    `features` was fitted to all of `dataset`, and `fit_features` refits it for each fold.
    """

    def fit_fold(subset: Dataset) -> NeighborFeatures:
        return fit_features(subset, training.without_notes)

    compute_features = NeighborFeatures.compute_features
    max_rows = settings.training_rows
    if settings.folds > 1:
        examples = build_out_of_fold_examples(
            dataset, settings.folds, training.seed, fit_fold, compute_features, max_rows
        )
    else:
        examples = build_in_sample_examples(dataset, training.seed, features, compute_features, max_rows).cache()

    rng = training.create_rng("nodes")
    mapped_count = settings.mapped_groups * settings.mapped_size
    mapping_layer = create_random_layer(features.feature_count, mapped_count, rng)
    enhancement_layer = create_random_layer(mapped_count, settings.enhanced_groups * settings.enhanced_size, rng)
    system = BroadLearningSystem.create_untrained(_find_rating_levels(dataset.ratings), mapping_layer, settings.ridge)
    system = system.with_examples(examples).with_enhancement_nodes(enhancement_layer, examples)

    # IALM's curve, if there is one, takes precedence.
    losses = _compute_losses_by_node(system, examples)
    training.notes.setdefault("curve", losses[mapped_count - 1 :: settings.enhanced_size].round(5).tolist())
    training.notes.setdefault("curve_of", "regularized squared error of the labels, by enhancement group count")
    return system


def _compute_losses_by_node(system: BroadLearningSystem, examples: Shards[TrainingExamples]) -> Array:
    """Return, at index j, the mean regularized squared error of the system's first j + 1 nodes."""
    example_count = max(examples.sum(lambda shard: len(shard.labels)), 1)
    _, loss_reductions = solve_output_weights(system.gram, system.moments, system.ridge)
    return 1 - np.cumsum(loss_reductions) / example_count


def _find_rating_levels(ratings: DistributedMatrix) -> Array:
    """Return the distinct ratings, or MAX_LEVELS evenly spaced values if there are more."""
    levels = np.unique(ratings.by_user.stack(_find_block_levels))
    if len(levels) > MAX_LEVELS:
        return np.linspace(ratings.statistics.minimum, ratings.statistics.maximum, MAX_LEVELS, dtype=np.float32)
    return levels


def _find_block_levels(block: Block) -> Array:
    """Return a block's distinct ratings, truncated to one more than MAX_LEVELS."""
    return np.unique(block.ratings)[: MAX_LEVELS + 1]


MCBCF = Algorithm(McbcfSettings, fit_mcbcf, needs_ratings=True)
BCF = Algorithm(BcfSettings, fit_bcf, needs_ratings=True)
