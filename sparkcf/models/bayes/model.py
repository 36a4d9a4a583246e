"""`bayes`: Bayesian matrix factorization by Gibbs sampling, the default for ratings.

    r_ui = μ + b_u + b_i + p_u · q_i + time biases + noise of precision τ w_u w_i

Each row (factors and bias) is Gaussian around a linear function of its features: its rating pattern, its degree and
its attributes (`priors.py`). The time biases are in `time_biases.py`. Sampling a row is the ridge solve of ALS with
perturbed targets and a perturbed center (`row_sampling.py`), so the sampler runs on the same tiles as `als`.

The posterior mean of p_u · q_i is not the product of the means, since the factors rotate slowly along the chain. So the
samples are averaged within a few consecutive segments, whose mean factors are concatenated into one factor model.
"""

from dataclasses import dataclass

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS, USERS
from sparkcf.models.base import Algorithm, TrainingContext
from sparkcf.models.bayes.posterior import PosteriorScorer
from sparkcf.models.bayes.sampler import GibbsSampler
from sparkcf.progress import iterate_with_progress
from sparkcf.scorers.factorization import Prior
from sparkcf.settings.base import MAX_RANK, setting

MAX_SEGMENT_COUNT = 4
# Bounds (users + items) × rank × segments, which is the size of the model.
MAX_FACTOR_VALUES = 64_000_000

# The default number of iterations is the maximum up to REFERENCE_RATING_COUNT ratings, then decays as a power law.
MAX_DEFAULT_ITERATIONS = 150
MIN_DEFAULT_ITERATIONS = 30
REFERENCE_RATING_COUNT = 100_000
ITERATION_DECAY_EXPONENT = 0.3
MIN_BURN_IN = 6


@dataclass(frozen=True)
class BayesSettings:
    """Bayesian matrix factorization with attributes and time biases. It learns its own regularization."""

    rank: int = setting(32, "The number of factors for each user and item.", ge=1, le=MAX_RANK, tune=(8, 64))
    sweeps: int | None = setting(
        None,
        "The number of Gibbs iterations. Unset: 150 up to 100,000 ratings, decreasing to about 40 at ten million.",
        ge=1,
        le=100_000,
    )
    directions: int = setting(
        256,
        "The maximum number of SVD components of the binary rating matrix that the priors use as features.",
        ge=0,
        le=2048,
        tune=(16, 512),
    )
    time_cells: int = setting(
        1_000_000, "The maximum number of time biases. The finest time bins are dropped first; 0 ignores time.", ge=0
    )


class _PosteriorAccumulator:
    """The posterior means over `sample_count` samples, in the ratings' own scale. Its lists are indexed by axis.

    Attributes:
        mean_rows: Ids × (segments × rank + 1): the mean factors of each segment and, last, the mean bias.
        mean_noise_factors: The mean of `GibbsSampler.compute_noise_factors`, in standardized units.
    """

    def __init__(self, dataset: Dataset, rank: int, sample_count: int) -> None:
        self._rank = rank
        affordable_count = MAX_FACTOR_VALUES // (sum(dataset.shape) * rank)
        self._segment_count = int(np.clip(affordable_count, 1, min(MAX_SEGMENT_COUNT, sample_count)))
        self._segment_indices = np.arange(sample_count) * self._segment_count // sample_count
        # The ids with no events follow the training rows, and the last row is for any unknown id.
        row_counts = [len(entities.ids) + 1 for entities in (dataset.users, dataset.items)]
        self.mean_rows = [np.zeros((count, self._segment_count * rank + 1), np.float32) for count in row_counts]
        self.mean_noise_factors = [np.zeros(count) for count in row_counts]

    def add_sample(self, sampler: GibbsSampler, sample_index: int) -> None:
        """Add the current state of `sampler`, which is the sample at `sample_index` after the burn-in."""
        sample_weight = 1 / len(self._segment_indices)
        segment_index = self._segment_indices[sample_index]
        segment_length = (self._segment_indices == segment_index).sum()
        segment_columns = slice(segment_index * self._rank, (segment_index + 1) * self._rank)
        # Each axis takes the square root, so that a dot product is `rating_std` × the mean over the segments.
        factor_weight = np.float32(np.sqrt(sampler.rating_std / self._segment_count) / segment_length)
        bias_weight = np.float32(sample_weight * sampler.rating_std)
        for axis in (USERS, ITEMS):
            rows = sampler.build_all_rows(axis)
            self.mean_rows[axis][:, segment_columns] += factor_weight * rows[:, :-1]
            self.mean_rows[axis][:, -1] += bias_weight * rows[:, -1]
            self.mean_noise_factors[axis] += sample_weight * sampler.compute_noise_factors(axis)
        sampler.time_bias_sampler.accumulate(sample_weight)


def choose_iteration_count(rating_count: int) -> int:
    """Return the default number of iterations. A larger `rating_count` narrows the posterior, so it needs fewer."""
    iteration_count = MAX_DEFAULT_ITERATIONS * (REFERENCE_RATING_COUNT / rating_count) ** ITERATION_DECAY_EXPONENT
    return int(np.clip(iteration_count, MIN_DEFAULT_ITERATIONS, MAX_DEFAULT_ITERATIONS))


def fit(dataset: Dataset, settings: BayesSettings, training: TrainingContext) -> PosteriorScorer:
    """Run the Gibbs sampler, and average its samples after the burn-in.

    Args:
        dataset: The training ratings, and the attributes of users and items.
        settings: The `bayes.*` settings.
        training: Seeds the chain, and receives the RMSE curve and the iteration count as notes.
    """
    statistics = dataset.ratings.statistics
    iteration_count = settings.sweeps or choose_iteration_count(statistics.entry_count)
    burn_in = _choose_burn_in(iteration_count)
    sampler = GibbsSampler(
        dataset,
        rank=settings.rank,
        max_component_count=settings.directions,
        max_time_bin_count=settings.time_cells,
        rng=training.create_rng("bayes"),
    )
    rating_std = sampler.rating_std
    accumulator = _PosteriorAccumulator(dataset, settings.rank, iteration_count - burn_in)

    rmse_curve = []
    for iteration in iterate_with_progress("bayes", iteration_count):
        rmse_curve.append(round(sampler.run_iteration() * rating_std, 5))
        if iteration >= burn_in:
            accumulator.add_sample(sampler, iteration - burn_in)
    training.notes.update(curve=rmse_curve, curve_of="training RMSE of each sample", sweeps=iteration_count)

    user_factors, item_factors = accumulator.mean_rows
    noise_variance = float(np.mean(rmse_curve[burn_in:]) ** 2)
    return PosteriorScorer(
        mean=statistics.mean,
        user_factors=user_factors,
        item_factors=item_factors,
        prior=Prior.fit(user_factors[: dataset.users.count], noise_variance),
        time_biases=sampler.time_bias_sampler.build_posterior(rating_std),
        noise_factors=tuple((rating_std * factors).astype(np.float32) for factors in accumulator.mean_noise_factors),
        row_variances=tuple(rating_std**2 * sampler.estimate_row_variances(axis) for axis in (USERS, ITEMS)),
    )


def _choose_burn_in(iteration_count: int) -> int:
    """Return a tenth of `iteration_count`, raised to `MIN_BURN_IN` as far as a quarter of the chain allows."""
    return max(iteration_count // 10, min(iteration_count // 4, MIN_BURN_IN))


BAYES = Algorithm(BayesSettings, fit, needs_ratings=True)
