"""`itemknn`: item-based k-nearest-neighbor collaborative filtering (Sarwar et al., 2001).

With ratings, z = r − b is the residual from the baseline b, and s_ij is the shrunk cosine of columns i and j of z:

    r̂_ui = b_ui + Σ_j s_ij z_uj / (Σ_j s_ij + damping)      over the k neighbors j of i that u has rated

Without ratings, s is the cosine of the columns of the positive interactions, and an item's score is the sum of s
over the user's positive interactions.
"""

from dataclasses import dataclass, field

from sparkcf.data.dataset import Dataset
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.similarity import compute_neighbor_means
from sparkcf.kernels.top_k import TopK, to_sparse_matrix
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.factorization.first_stage import define_candidates_setting, fit_first_stage
from sparkcf.models.neighborhood.residuals import build_residual_matrix, compute_residuals
from sparkcf.models.neighborhood.search import MAX_NEIGHBORS, build_item_similarity, find_nearest_items
from sparkcf.scorers.base import ItemSimilarity, Pairs, Scorer, UserBatch
from sparkcf.scorers.factorization import FactorizationScorer
from sparkcf.scorers.item_weights import ItemWeightScorer
from sparkcf.scorers.two_stage import RerankingScorer
from sparkcf.settings.base import setting

DEFAULT_RATING_SHRINKAGE = 50.0


@dataclass(frozen=True)
class ItemKnnSettings:
    """Item-based k-nearest neighbors, for ratings or implicit feedback."""

    neighbours: int = setting(150, "Number of neighbors per item.", ge=1, le=MAX_NEIGHBORS, tune=(20, 500))
    shrinkage: float | None = setting(
        None,
        "Cosine shrinkage, as a number of additional users per item. "
        f"Unset: {DEFAULT_RATING_SHRINKAGE:g} for ratings, 0 for implicit feedback.",
        ge=0,
        tune=(1.0, 300.0),
    )
    damping: float = setting(
        0.25, "Weight of the baseline in the weighted mean of the neighbors' ratings.", ge=0, tune=(0.01, 2.0)
    )
    candidates: int = define_candidates_setting(100)


@stored("item_neighbours")
@dataclass(frozen=True)
class ItemKnnScorer(RerankingScorer):
    """Predicts the baseline plus the damped weighted mean of the user's residuals on the item's neighbors."""

    baseline: FactorizationScorer
    neighbors: Array = field(metadata={"stored_name": "neighbours"})
    """Items × k item codes, padded with -1."""
    similarities: Array
    """Items × k."""
    damping: float

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the predicted rating of each of `pairs`, whose rows index `users`."""
        residuals = compute_residuals(users, self.baseline).to_csr()
        neighbors = TopK(self.neighbors, self.similarities)
        mean_residuals = compute_neighbor_means(residuals, pairs.rows, neighbors, pairs.items, self.damping)
        return self.baseline.score(users, pairs) + mean_residuals

    def get_item_similarity(self) -> ItemSimilarity:
        """Return the neighbors' similarities, symmetrized."""
        return build_item_similarity(TopK(self.neighbors, self.similarities), self.first_stage)


def fit_itemknn(dataset: Dataset, settings: ItemKnnSettings, training: TrainingContext) -> Scorer:
    """Fit the rating model if `dataset` has ratings that vary, and the implicit-feedback model otherwise."""
    if not dataset.has_ratings or not dataset.ratings.statistics.std:
        neighbors = find_nearest_items(dataset.positive_interactions, settings.neighbours, settings.shrinkage or 0.0)
        return ItemWeightScorer(to_sparse_matrix(neighbors, dataset.items.count))

    baseline = training.fit("baseline", dataset)
    shrinkage = DEFAULT_RATING_SHRINKAGE if settings.shrinkage is None else settings.shrinkage
    neighbors = find_nearest_items(build_residual_matrix(dataset, baseline), settings.neighbours, shrinkage)
    return ItemKnnScorer(
        first_stage=fit_first_stage(dataset, training),
        candidate_count=settings.candidates,
        baseline=baseline,
        neighbors=neighbors.columns,
        similarities=neighbors.scores,
        damping=settings.damping,
    )


ITEMKNN = Algorithm(ItemKnnSettings, fit_itemknn)
