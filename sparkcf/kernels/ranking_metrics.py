"""Normalized discounted cumulative gain, which both evaluation and the ranker's validation use."""

import numpy as np

from sparkcf.kernels.arrays import Array


def compute_ndcg(
    list_indices: Array, positions: Array, is_relevant: Array, relevant_counts: Array, cutoff: int
) -> Array:
    """Return NDCG@`cutoff` with binary relevance for each list, or 0 for a list with no relevant item.

        DCG = Σ_{k < cutoff} relevant_k / log₂(k + 2)        NDCG = DCG / (the DCG of the ideal list)

    Args:
        list_indices: For each listed item, the index of its list.
        positions: For each listed item, its position k in the list, from 0.
        is_relevant: For each listed item, whether it is relevant.
        relevant_counts: For each list, the number of relevant items, listed or not.
        cutoff: The number of positions that count.
    """
    gains = is_relevant * (positions < cutoff) / np.log2(positions + 2)
    dcg = np.bincount(list_indices, gains, len(relevant_counts))
    ideal_dcg = np.cumsum(1 / np.log2(np.arange(cutoff) + 2))
    return dcg / ideal_dcg[relevant_counts.clip(1, cutoff) - 1]
