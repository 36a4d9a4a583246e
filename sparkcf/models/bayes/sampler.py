"""The driver's part of the Gibbs sampler, on ratings standardized to mean 0 and variance 1."""

from collections.abc import Mapping

import numpy as np

from sparkcf.data.dataset import Dataset
from sparkcf.data.distributed_matrix import ITEMS, USERS
from sparkcf.kernels.arrays import Array, append_zero_row
from sparkcf.kernels.block import Block
from sparkcf.kernels.entry_arrays import VALUE_KEY
from sparkcf.kernels.ridge import DesignMatrix
from sparkcf.models.bayes.priors import RowPrior, compute_pattern_components
from sparkcf.models.bayes.row_sampling import RowConditional, sample_rows
from sparkcf.models.bayes.time_biases import TimeBiasSampler, TimeBins, assign_bins
from sparkcf.scorers.factorization import with_unit_bias

# The strength, in ratings, of the prior that a user's or an item's noise weight w is 1.
NOISE_WEIGHT_PRIOR_COUNTS = {USERS: 12, ITEMS: 48}
# With more ratings, a row is refined from its previous sample instead of solved: half the time, for about 0.0005 RMSE.
MAX_EXACT_RATINGS = 2_000_000
INITIAL_ROW_STD = 0.1
INITIAL_NOISE_PRECISION = 1.5


class GibbsSampler:
    """The state of the Markov chain. Its lists are indexed by axis: USERS or ITEMS.

    Args:
        dataset: The training ratings, and the attributes of users and items.
        rank: The number of factors.
        max_component_count: The maximum number of SVD components among the priors' features.
        max_time_bin_count: The maximum number of time biases.
        rng: The source of all of the chain's randomness.

    Attributes:
        rating_std: The unit of the standardized ratings.
        rows: For each axis, rows × (rank + 1): the current factors and, last, the bias.
        noise_precision: τ. The noise of the rating r_ui has the precision τ w_u w_i.
        noise_weights: For each axis, each row's w.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        rank: int,
        max_component_count: int,
        max_time_bin_count: int,
        rng: np.random.Generator,
    ) -> None:
        ratings = dataset.ratings
        statistics = ratings.statistics
        self._rng = rng
        self._degrees = statistics.degrees
        self.rating_std = statistics.std or 1.0
        self.time_bias_sampler = TimeBiasSampler(ratings, max_time_bin_count if dataset.has_timestamps else 0)
        self._tiles = ratings.build_tiles(
            ratings.by_user.map(_prepare_ratings, statistics.mean, self.rating_std, self.time_bias_sampler.finest_bins)
        )
        row_size = rank + 1
        components = compute_pattern_components(ratings, max_component_count, rng)
        self._priors = [
            RowPrior(dataset.users, self._degrees[USERS], components[USERS], row_size),
            RowPrior(dataset.items, self._degrees[ITEMS], components[ITEMS], row_size),
        ]
        self.rows = [INITIAL_ROW_STD * rng.standard_normal((count, row_size), np.float32) for count in dataset.shape]
        self.noise_weights = [np.ones(count, np.float32) for count in dataset.shape]
        self.noise_precision = INITIAL_NOISE_PRECISION

    def run_iteration(self) -> float:
        """Sample every variable, and return the sample's training RMSE in units of `rating_std`."""
        self._sample_axis(USERS)
        item_squared_errors = self._sample_axis(ITEMS)
        # The items' squared errors are weighted by the users' w.
        total_weight = self.noise_weights[USERS] @ self._degrees[USERS]
        return float(np.sqrt(item_squared_errors.sum() / total_weight))

    def build_all_rows(self, axis: int) -> Array:
        """Return the current rows of `axis`, then the prior means of the ids with no events and of an unknown id."""
        return np.vstack([self.rows[axis], self._priors[axis].compute_cold_means()])

    def compute_noise_factors(self, axis: int) -> Array:
        """Return, for each of `build_all_rows(axis)`, its factor 1 / (w √τ) in the variance of a rating's noise."""
        factors = 1 / (self.noise_weights[axis] * np.sqrt(self.noise_precision))
        return np.pad(factors, (0, self._priors[axis].cold_row_count), constant_values=factors.mean())

    def estimate_row_variances(self, axis: int) -> Array:
        """Return, for each of `build_all_rows(axis)`, the posterior variance of its score with a typical other row."""
        other_axis = 1 - axis
        prior = self._priors[axis]
        other_degrees = self._degrees[other_axis]
        other_rows = with_unit_bias(self.rows[other_axis]) * np.sqrt(other_degrees / other_degrees.mean())[:, None]
        # The prior variance of a score, split into uncorrelated components.
        prior_variances = DesignMatrix.from_factors(other_rows, prior.covariance_root).column_mean_squares
        total_precisions = self.noise_precision * self.noise_weights[axis] * self._degrees[axis]
        total_precisions = np.pad(total_precisions, (0, prior.cold_row_count)).astype(np.float32)
        return (prior_variances / (1 + np.outer(total_precisions, prior_variances))).sum(axis=1)

    def _sample_axis(self, axis: int) -> Array:
        """Sample the rows, prior, time biases and noise of `axis`. Return each row's weighted squared error."""
        conditional = self._build_conditional(axis)
        self.rows[axis], squared_errors, bin_sums = self._tiles[axis].stack(sample_rows, conditional)
        self._priors[axis].sample_parameters(self.rows[axis], self._rng)
        if axis in conditional.time_biases:
            weighted_residuals, precisions = bin_sums.T
            self.time_bias_sampler.sample(axis, weighted_residuals, precisions, self._rng)
        self._sample_noise(axis, squared_errors)
        return squared_errors

    def _sample_noise(self, axis: int, squared_errors: Array) -> None:
        """Sample τ, and then the w of each row of `axis`, from their Gamma conditionals."""
        degrees = self._degrees[axis]
        total_error = self.noise_weights[axis] @ squared_errors
        self.noise_precision = self._rng.gamma(shape=1 + degrees.sum() / 2, scale=2 / (1 + total_error))
        prior_count = NOISE_WEIGHT_PRIOR_COUNTS[axis]
        weights = self._rng.gamma(
            shape=(prior_count + degrees) / 2, scale=2 / (prior_count + self.noise_precision * squared_errors)
        )
        self.noise_weights[axis] = weights.astype(np.float32)

    def _build_conditional(self, axis: int) -> RowConditional:
        other_axis = 1 - axis
        prior = self._priors[axis]
        fixed_rows = self.rows[other_axis]
        column_scales = np.sqrt(self.noise_weights[other_axis])
        design = DesignMatrix.from_factors(with_unit_bias(fixed_rows) * column_scales[:, None], prior.covariance_root)
        seed = int(self._rng.integers(2**31))
        prior_centers = prior.sample_centers(self.rows[axis], self._rng)
        return RowConditional(
            axis=axis,
            design=design,
            column_biases=append_zero_row(fixed_rows[:, -1]),
            column_scales=append_zero_row(column_scales),
            row_precisions=np.float32(self.noise_precision) * self.noise_weights[axis],
            prior_centers=prior_centers,
            time_biases=dict(self.time_bias_sampler.total_biases),
            previous_rows=self.rows[axis],
            seed=seed,
            is_exact=self._degrees[axis].sum() <= MAX_EXACT_RATINGS,
        )


def _prepare_ratings(block: Block, mean: float, std: float, finest_bins: Mapping[int, TimeBins]) -> Block:
    """Return `block` with standardized ratings, and each rating's finest time bins."""
    standardized_ratings = (block.ratings - np.float32(mean)) / np.float32(std)
    return block.with_arrays(**{VALUE_KEY: standardized_ratings}, **assign_bins(block, finest_bins))
