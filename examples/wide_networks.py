"""Random networks become a GP as they widen: python -m examples.wide_networks [PICTURE]"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import special, stats

from covary import kernels

ACTIVATIONS = {"relu": lambda z: np.maximum(z, 0), "erf": special.erf}


def outputs(kernel, X, width, count, rng):
    """Return the (count, rows) outputs of `count` random networks of the kernel's shape.

    Given one layer, the next one's units are exactly Gaussian over the rows. Drawing them so takes
    rows × width numbers in place of width² weights, and is the same network.
    """
    layer = np.broadcast_to(X, (count, *X.shape))
    for units in [width] * kernel.depth + [1]:
        products = layer @ layer.transpose(0, 2, 1) / layer.shape[2]
        values, vectors = np.linalg.eigh(kernel.weight_variance * products + kernel.bias_variance)
        root = vectors * np.sqrt(np.maximum(values, 0))[:, None]
        sums = root @ rng.standard_normal((count, len(X), units))
        layer = ACTIVATIONS[kernel.activation](sums)
    return sums[:, :, 0]


def main(picture="wide_networks.png", count=20_000):
    rng, kernel = np.random.default_rng(0), kernels.NNGP(3, weight_variance=2.0, bias_variance=0.1)
    X = rng.normal(size=(4, 3))
    K, widths = kernel(X), [2, 4, 8, 16, 32, 64, 128, 256]
    draws = [outputs(kernel, X, width, int(count), rng) for width in widths]
    distances = [stats.kstest(own[:, 0] / np.sqrt(K[0, 0]), "norm").statistic for own in draws]
    gaps = [np.linalg.norm(own.T @ own / len(own) - K) / np.linalg.norm(K) for own in draws]

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    grid = np.linspace(-4, 4, 81)
    for i in (0, 2, 7):
        left.hist(
            draws[i][:, 0] / np.sqrt(K[0, 0]),
            grid,
            density=True,
            histtype="step",
            label=f"Width {widths[i]}",
        )
    left.plot(grid, stats.norm.pdf(grid), "k--", linewidth=1, label="The GP")
    left.set(xlabel="Output at one input, in the GP's standard deviations", ylabel="Density")
    right.loglog(widths, gaps, "o-", label="Covariance (relative error)")
    right.loglog(widths, distances, "s-", label="Distribution (Kolmogorov distance)")
    right.set(xlabel="Width", ylabel="Gap from the GP")
    left.legend(frameon=False), right.legend(frameon=False)
    figure.savefig(picture, dpi=110)
    for line in zip(widths, gaps, distances, strict=True):
        print("Width {:3}: covariance off by {:.3f}, distribution by {:.3f}".format(*line))


if __name__ == "__main__":
    main(*sys.argv[1:])
