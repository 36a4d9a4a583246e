"""Limit the number of items of one category in a list (`recommend.per_category`)."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from sparkcf.kernels.arrays import Array, Sparse


@dataclass(frozen=True, kw_only=True)
class CategoryCap:
    """A limit on the items of each category in one list.

    Attributes:
        categories: An items × categories indicator matrix. An item may have any number of categories.
        max_items: The maximum number of items of one category.
    """

    categories: Sparse
    max_items: int

    def compute_max_list_length(self, allowed_items: Array | None) -> int:
        """Return an upper bound on the length of a list of the items in the mask `allowed_items`, or of all items."""
        categories = self.categories if allowed_items is None else self.categories[allowed_items]
        uncategorized_count = (np.diff(categories.indptr) == 0).sum()
        return int(np.minimum(categories.sum(axis=0), self.max_items).sum() + uncategorized_count)

    def select_positions(self, rankings: Array, list_length: int) -> Array:
        """Select greedily from each ranking, skipping the items that have a full category.

        Args:
            rankings: (users, depth) item codes from best to worst, padded with -1.
            list_length: The number of items to select for each user.

        Returns:
            (users, list_length) increasing positions in `rankings`, padded with -1.
        """
        user_count, depth = rankings.shape
        selected_positions = np.full((user_count, list_length), -1)
        is_available = rankings >= 0
        candidate_counters = self._build_counter_matrix(rankings)
        counts = np.zeros(candidate_counters.shape[1])
        for rank in range(min(list_length, depth)):
            active_rows = np.flatnonzero(is_available.any(axis=1))
            positions = is_available[active_rows].argmax(axis=1)
            selected_positions[active_rows, rank] = positions
            is_available[active_rows, positions] = False
            counts += candidate_counters[active_rows * depth + positions].sum(axis=0)
            is_full = (counts >= self.max_items).astype(np.float32)
            is_available &= (candidate_counters @ is_full == 0).reshape(user_count, depth)
        return selected_positions

    def _build_counter_matrix(self, rankings: Array) -> Sparse:
        """Return a (users · depth) × counters indicator matrix, with a counter for each (user, category) present."""
        user_count, depth = rankings.shape
        memberships = self.categories[rankings.clip(0).ravel()].tocoo()
        counter_keys = memberships.row // depth * np.int64(self.categories.shape[1]) + memberships.col
        _, counter_indices = np.unique(counter_keys, return_inverse=True)
        shape = (user_count * depth, counter_indices.max(initial=0) + 1)
        return sp.csr_array((np.ones(len(counter_indices), np.float32), (memberships.row, counter_indices)), shape)
