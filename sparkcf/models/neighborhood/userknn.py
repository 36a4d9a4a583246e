"""`userknn`: user-based k-nearest-neighbor collaborative filtering (Resnick et al., 1994).

z = r − b is the residual from the baseline b, and s_uv is the shrunk cosine of rows u and v of z:

    r̂_ui = b_ui + Σ_v s_uv z_vi / (Σ_v s_uv + damping)      over the k neighbors v of u who have rated i
"""

from dataclasses import dataclass, field

from sparkcf.data.dataset import Dataset
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.kernels.similarity import compute_neighbor_means
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.factorization.first_stage import define_candidates_setting, fit_first_stage
from sparkcf.models.neighborhood.neighbor_pool import NeighborPool, NeighborPoolSettings
from sparkcf.models.neighborhood.residuals import build_residual_matrix, compute_residuals
from sparkcf.models.neighborhood.search import MAX_NEIGHBORS
from sparkcf.scorers.base import Pairs, UserBatch
from sparkcf.scorers.factorization import FactorizationScorer
from sparkcf.scorers.two_stage import RerankingScorer
from sparkcf.settings.base import setting


@dataclass(frozen=True)
class UserKnnSettings(NeighborPoolSettings):
    """User-based k-nearest neighbors, for ratings."""

    neighbours: int = setting(150, "Number of neighbors per user.", ge=1, le=MAX_NEIGHBORS, tune=(20, 500))
    shrinkage: float = setting(
        30.0, "Cosine shrinkage, as a number of additional ratings per user.", ge=0, tune=(1.0, 300.0)
    )
    damping: float = setting(
        0.2, "Weight of the baseline in the weighted mean of the neighbors' ratings.", ge=0, tune=(0.01, 2.0)
    )
    candidates: int = define_candidates_setting(100)


@stored("user_neighbours")
@dataclass(frozen=True)
class UserKnnScorer(RerankingScorer):
    """Predicts the baseline plus the damped weighted mean of the neighbors' residuals on the item."""

    baseline: FactorizationScorer
    pool: NeighborPool = field(metadata={"stored_name": "panel"})
    neighbor_count: int = field(metadata={"stored_name": "neighbours"})
    damping: float

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the predicted rating of each of `pairs`, whose rows index `users`."""
        residuals = compute_residuals(users, self.baseline).to_csr()
        neighbors = self.pool.find_nearest_by_cosine(users.codes, residuals, self.neighbor_count)
        mean_residuals = compute_neighbor_means(self.pool.by_item, pairs.items, neighbors, pairs.rows, self.damping)
        return self.baseline.score(users, pairs) + mean_residuals


def fit_userknn(dataset: Dataset, settings: UserKnnSettings, training: TrainingContext) -> UserKnnScorer:
    """Fit the baseline to `dataset`, and collect the residuals of the neighbor pool that `settings` selects."""
    baseline = training.fit("baseline", dataset)
    pool_users = settings.select_pool_users(dataset.ratings)
    pool = NeighborPool.from_residuals(build_residual_matrix(dataset, baseline), pool_users, settings.shrinkage)
    training.notes["panel_users"] = len(pool.codes)
    return UserKnnScorer(
        first_stage=fit_first_stage(dataset, training),
        candidate_count=settings.candidates,
        baseline=baseline,
        pool=pool,
        neighbor_count=settings.neighbours,
        damping=settings.damping,
    )


USERKNN = Algorithm(UserKnnSettings, fit_userknn, needs_ratings=True)
