"""Quantile binning: round each feature down to one of a fixed set of bin edges."""

import numpy as np

from sparkcf.kernels.arrays import Array

# A value is frequent if it has more occurrences than this many bins of average size.
FREQUENT_VALUE_BINS = 4


def compute_bin_edges(sample: Array, max_bins: int) -> list[Array]:
    """Return the ascending bin edges of each feature: finite values of `sample`, at about even quantiles.

    Args:
        sample: Feature values, shape (row_count, feature_count).
        max_bins: The maximum number of edges per feature.
    """
    # Adding 0 converts -0.0 to 0.0. Otherwise the row order would determine which of them becomes an edge.
    return [_compute_column_edges(column[np.isfinite(column)] + 0, max_bins) for column in sample.T]


def quantize_features(features: Array, bin_edges: list[Array]) -> Array:
    """Replace each value by the greatest edge at or below it, or by the first edge if there is none.

    Args:
        features: Feature values, shape (row_count, feature_count). NaN is preserved.
        bin_edges: The result of `compute_bin_edges`. A feature with no edges becomes NaN.
    """
    quantized = np.full(features.shape, np.nan, np.float32, order="F")
    for feature_index, edges in enumerate(bin_edges):
        if not len(edges):
            continue
        column = np.ascontiguousarray(features[:, feature_index])
        lower_edges = edges.take(np.searchsorted(edges, column, "right") - 1, mode="clip")
        quantized[:, feature_index] = np.where(np.isnan(column), np.nan, lower_edges)
    return np.ascontiguousarray(quantized)


def _compute_column_edges(values: Array, max_bins: int) -> Array:
    unique_values, counts = np.unique(values, return_counts=True)
    if len(unique_values) <= max_bins:
        return unique_values

    # A frequent value gets its own bin. Otherwise a column that is nearly always 0 would have no other edge.
    is_frequent = counts > FREQUENT_VALUE_BINS * len(values) / max_bins
    follows_frequent = np.r_[False, is_frequent[:-1]]
    is_edge = is_frequent | follows_frequent
    # The extremes are always edges: a tree separates present from missing values by a threshold above the last
    # edge, which real values must not exceed.
    is_edge[[0, -1]] = True

    # The remaining edges are even quantiles of the infrequent values.
    remaining_edge_count = max_bins - int(is_edge.sum())
    cumulative_counts = np.cumsum(np.where(is_frequent, 0, counts))
    quantile_ranks = cumulative_counts[-1] * np.arange(1, remaining_edge_count + 1) // (remaining_edge_count + 1)
    is_edge[np.searchsorted(cumulative_counts, quantile_ranks, "right")] = True
    return unique_values[is_edge]
