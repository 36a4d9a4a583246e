"""The scorer of `bayes`: posterior means for predictions, and posterior variances for their intervals."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import ndtri

from sparkcf.data.distributed_matrix import ITEMS, USERS
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array
from sparkcf.models.bayes.time_biases import TimeBiases
from sparkcf.scorers.base import Pairs, UserBatch
from sparkcf.scorers.factorization import FactorizationScorer


@stored("posterior")
@dataclass(frozen=True)
class PosteriorScorer(FactorizationScorer):
    """A factor model with time biases and variances. Every per-user or per-item array ends with an unknown id's row."""

    time_biases: tuple[TimeBiases, ...]
    noise_factors: tuple[Array, ...] = field(metadata={"stored_name": "noise"})
    """For users and for items: the variance of a rating's noise is the product of the two."""
    row_variances: tuple[Array, ...] = field(metadata={"stored_name": "uncertainty"})
    """For users and for items: the variance that the uncertainty of the row adds to a prediction."""

    @property
    def supports_cold_start(self) -> bool:
        """True: an id with no ratings is scored by its prior mean."""
        return True

    def get_user_factors(self, users: UserBatch) -> Array:
        """Return the factors and bias of each of `users`. An unknown user with no new events gets the prior mean."""
        user_factors = super().get_user_factors(users)
        is_cold = (users.codes >= len(self.user_factors)) & ~users.has_new_events
        user_factors[is_cold] = self.user_factors[-1]
        return user_factors

    def score(self, users: UserBatch, pairs: Pairs) -> Array:
        """Return the posterior mean rating of each of `pairs`, whose rows index `users`."""
        codes = self._clip_codes(users, pairs)
        scores = self.score_cells(self.get_user_factors(users), pairs.rows, codes[ITEMS])
        if pairs.timestamps is not None:
            for biases in self.time_biases:
                scores += biases.means[biases.find_bins(codes[biases.axis], pairs.timestamps)]
        return scores

    def predict_interval(self, users: UserBatch, pairs: Pairs, scores: Array, level: float) -> tuple[Array, Array]:
        """Return the lower and upper bounds of Gaussian prediction intervals.

        Args:
            users: The users that the rows of `pairs` index.
            pairs: The pairs to predict.
            scores: The center of each interval.
            level: The probability that an interval contains the rating.
        """
        codes = self._clip_codes(users, pairs)
        variances = self.noise_factors[USERS][codes[USERS]] * self.noise_factors[ITEMS][codes[ITEMS]]
        variances += self.row_variances[USERS][codes[USERS]] + self.row_variances[ITEMS][codes[ITEMS]]
        for biases in self.time_biases:
            variances += biases.variances[biases.find_bins(codes[biases.axis], pairs.timestamps)]
        half_widths = ndtri((1 + level) / 2) * np.sqrt(variances)
        return scores - half_widths, scores + half_widths

    def _clip_codes(self, users: UserBatch, pairs: Pairs) -> tuple[Array, Array]:
        """Return each pair's user code and item code, with every unknown id mapped to the last row."""
        user_codes = np.minimum(users.codes, len(self.user_factors) - 1)[pairs.rows]
        item_codes = np.minimum(pairs.items, len(self.item_factors) - 1)
        return user_codes, item_codes
