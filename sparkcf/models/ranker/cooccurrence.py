"""Features that relate a candidate to the individual items of a user's history.

A source's score sums over the history, so it cannot distinguish one very similar item from many weakly similar ones.
"""

from dataclasses import dataclass, field

import numpy as np
import scipy.sparse as sp

from sparkcf.data.distributed_matrix import ITEMS, DistributedMatrix
from sparkcf.io.serialization import stored
from sparkcf.kernels.arrays import Array, Sparse, concatenate_ranges
from sparkcf.kernels.block import Block
from sparkcf.kernels.sparse_lookup import lookup_cells
from sparkcf.kernels.top_k import to_sparse_matrix
from sparkcf.models.neighborhood.search import find_nearest_items
from sparkcf.scorers.base import Pairs

# Bounds interactions × neighbors, which is the time to compute these features for every user.
MAX_NEIGHBOR_LOOKUPS = 300_000_000
# Bounds items × neighbors, which is the size of the stored matrix.
MAX_STORED_COSINES = 5_000_000
MIN_NEIGHBOR_COUNT = 40
MAX_NEIGHBOR_COUNT = 300


def choose_neighbor_count(interactions: DistributedMatrix) -> int:
    """Return the number of neighbors per item that the time and size bounds allow for `interactions`."""
    time_bound = MAX_NEIGHBOR_LOOKUPS / max(interactions.statistics.entry_count, 1)
    size_bound = MAX_STORED_COSINES / interactions.shape[ITEMS]
    return int(np.clip(min(time_bound, size_bound), MIN_NEIGHBOR_COUNT, MAX_NEIGHBOR_COUNT))


@stored("company")
@dataclass(frozen=True)
class ItemCooccurrence:
    """Each item's nearest items by cosine. For binary data, cos(j, i) ‖j‖ ‖i‖ users have both items j and i."""

    cosines: Sparse
    """Items × items. Row j holds the cosines of item j's neighbors."""
    item_norms: Array = field(metadata={"stored_name": "lengths"})
    """The Euclidean norm of each item's column."""

    @staticmethod
    def fit(interactions: DistributedMatrix, cosines: Sparse = None) -> ItemCooccurrence:
        """Find the nearest items in `interactions`, unless a source has already computed their `cosines`."""
        if cosines is None:
            neighbors = find_nearest_items(interactions, choose_neighbor_count(interactions), 0.0)
            cosines = to_sparse_matrix(neighbors, interactions.shape[ITEMS])
        squared_norms = interactions.by_user.sum(lambda block: block.sum_columns(block.strengths**2))
        return ItemCooccurrence(cosines, np.sqrt(squared_norms).astype(np.float32))

    def count_neighbors(self, history: Block) -> Array:
        """Return, for each row of `history`, the total number of neighbors of its items."""
        return history.sum_rows(np.diff(self.cosines.indptr)[history.columns])

    def extract_features(self, history: Block, pairs: Pairs) -> list[Array]:
        """Aggregate, for each pair (u, i), over the items j of u's history that have i as a neighbor.

        Args:
            history: The users' items. Each of its arrays is one weighting w of those items.
            pairs: The candidates, whose rows index `history`. A pair may repeat.

        Returns:
            One array per feature: the number of such j, that number as a fraction of the history, Σ P(i | j), the
            maximum co-occurrence count, max P(i | j) and max P(j | i). Then, for each weighting, the sum and the
            maximum of w_j cos(j, i).
        """
        pair_keys = pairs.rows.astype(np.int64) * history.column_count + pairs.items
        unique_keys, unique_indices = np.unique(pair_keys, return_inverse=True)
        rows, items = np.divmod(unique_keys, history.column_count)
        pair_indices, entry_indices, cosines = self._match_neighbors(history, rows, items)
        history_norms = self.item_norms[history.columns][entry_indices]
        candidate_norms = self.item_norms[items][pair_indices]

        def sum_by_pair(values: Array) -> Array:
            return np.bincount(pair_indices, values, len(unique_keys))

        def find_max_by_pair(values: Array) -> Array:
            maxima = np.zeros(len(unique_keys), np.float32)
            np.maximum.at(maxima, pair_indices, values)
            return maxima

        match_counts = np.bincount(pair_indices, minlength=len(unique_keys))
        candidate_probabilities = cosines * candidate_norms / history_norms
        features = [
            match_counts,
            match_counts / np.maximum(history.row_degrees, 1)[rows],
            sum_by_pair(candidate_probabilities),
            find_max_by_pair(cosines * candidate_norms * history_norms),
            find_max_by_pair(candidate_probabilities),
            find_max_by_pair(cosines * history_norms / candidate_norms),
        ]
        for weights in history.arrays.values():
            weighted_cosines = cosines * weights[entry_indices]
            features += [sum_by_pair(weighted_cosines), find_max_by_pair(weighted_cosines)]
        return [feature[unique_indices] for feature in features]

    def _match_neighbors(self, history: Block, rows: Array, items: Array) -> tuple[Array, Array, Array]:
        """Return the pair index, history entry index and cosine wherever a history item's neighbor is a candidate."""
        # Pairs are numbered from 1, because an empty cell reads as 0.
        pair_number_matrix = sp.csr_array(
            (np.arange(len(rows), dtype=np.int32) + 1, (rows, items)), shape=(history.row_count, history.column_count)
        )
        neighbor_counts = np.diff(self.cosines.indptr)[history.columns]
        cosine_indices = concatenate_ranges(self.cosines.indptr[history.columns], neighbor_counts)
        entry_indices = np.repeat(np.arange(len(neighbor_counts), dtype=np.int32), neighbor_counts)
        pair_numbers = lookup_cells(
            pair_number_matrix, np.repeat(history.rows, neighbor_counts), self.cosines.indices[cosine_indices]
        )
        matches = np.flatnonzero(pair_numbers)
        return pair_numbers[matches] - 1, entry_indices[matches], self.cosines.data[cosine_indices[matches]]
