"""Over-relaxed Gaussian sampling (Adler, 1981).

It has the same stationary distribution as plain Gibbs sampling. Consecutive samples fall on opposite sides of the
conditional mean, so their average converges in fewer iterations.
"""

from sparkcf.kernels.arrays import Array

# α, the correlation between consecutive samples of one conditional distribution.
RELAXATION = -0.8


def compute_overrelaxed_sample(mean: Array, previous: Array, noise: Array) -> Array:
    """Return mean + α (previous − mean) + √(1 − α²) noise.

    Args:
        mean: The conditional mean.
        previous: The previous sample.
        noise: A zero-mean draw with the conditional covariance. A plain Gibbs sample would be `mean + noise`.
    """
    return mean + RELAXATION * (previous - mean) + (1 - RELAXATION**2) ** 0.5 * noise
