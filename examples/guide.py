"""Draw the pictures of the guide: python -m examples.guide [FOLDER]"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from covary import GPRegressor, kernels, methods, plots

BLUE, ORANGE = "#1f5fa8", "#d9671e"
GRID = np.linspace(0, 1, 250)[:, None]


def sine(n, noise=0.2):
    rng = np.random.default_rng(4)
    X = rng.uniform(0, 1, (n, 1))
    return X, np.sin(6 * X[:, 0]) + noise * rng.normal(size=n)


def known(lengthscale, noise_std, **settings):
    """A GP whose parameters are given, not learned."""
    kernel = kernels.RBF(lengthscale, variance=1.0)
    return GPRegressor(kernel, noise_std=noise_std, mean="zero", optimize=False, **settings)


def show(ax, gp, X, y, title, draws=0):
    mean, std = gp.predict(GRID, return_std=True, latent=True)
    ax.fill_between(GRID[:, 0], mean - 1.96 * std, mean + 1.96 * std, color=BLUE, alpha=0.2, lw=0)
    if draws:
        ax.plot(GRID, gp.sample(GRID, draws), color=ORANGE, linewidth=0.7)
    ax.plot(GRID, mean, color=BLUE)
    ax.plot(X, y, "o", color="black", markersize=4 if len(y) < 50 else 1, alpha=0.7)
    ax.set(title=title, xlabel="x", ylim=(-2.6, 2.6))


def coin(figure):
    probability = np.linspace(0, 1, 300)
    axes = figure.subplots(1, 3, sharey=True)
    for ax, (heads, tails) in zip(axes, ((0, 0), (3, 1), (28, 12)), strict=True):
        posterior = stats.beta(2 + heads, 2 + tails)
        ax.fill_between(probability, posterior.pdf(probability), color=BLUE, alpha=0.4, lw=0)
        ax.axvline(posterior.mean(), color=ORANGE, label=f"Next is heads: {posterior.mean():.2f}")
        ax.set(
            title=f"{heads} heads, {tails} tail{'s' * (tails != 1)}", xlabel="Probability of heads"
        )
        ax.legend(loc="upper left", framealpha=1)
    axes[0].set(ylabel="Density", ylim=(0, 7))


def growing(figure):
    line = GPRegressor(kernels.Linear() + kernels.Constant())
    cases = ("A line", line, 300), ("A GP", GPRegressor(), 12), ("A GP", GPRegressor(), 300)
    for ax, (name, gp, n) in zip(figure.subplots(1, 3, sharey=True), cases, strict=True):
        X, y = sine(n, 0.1)
        y += 0.3 * np.sin(30 * X[:, 0])
        show(ax, gp.fit(X, y), X, y, f"{name}, {n} rows")


def prior(figure):
    figure.set_figheight(5.2)
    for (top, bottom), length in zip(figure.subplots(2, 3).T, (0.03, 0.15, 0.6), strict=True):
        gp = known(length, 0)
        top.axhspan(-1.96, 1.96, color=BLUE, alpha=0.2, lw=0)
        top.plot(GRID, gp.sample(GRID, 3), linewidth=1)
        top.set(title=f"Lengthscale {length}", xlabel="x", ylim=(-3.2, 3.2))
        plots.kernel_matrix(gp.kernel, GRID, bottom)


def conditioning(figure):
    X = np.array([[0.3], [0.8], [0.1], [0.55], [0.95], [0.42]])
    y = np.sin(6 * X[:, 0])
    for ax, n in zip(figure.subplots(1, 3, sharey=True), (1, 3, 6), strict=True):
        gp = known(0.15, 0).fit(X[:n], y[:n])
        show(ax, gp, X[:n], y[:n], f"{n} point{'s' * (n > 1)}", draws=3)


def noise(figure):
    X, y = sine(30)
    cases = {
        "Too wiggly": known(0.02, 0.05),
        "Too stiff": known(1.0, 0.5),
        "Learned": GPRegressor(kernels.RBF()),
    }
    for ax, (name, gp) in zip(figure.subplots(1, 3, sharey=True), cases.items(), strict=True):
        evidence = gp.fit(X, y).log_marginal_likelihood_
        show(ax, gp, X, y, f"{name}: log p(y) = {evidence:.0f}")
        ax.plot(GRID, np.sin(6 * GRID), "--", color=ORANGE, linewidth=1)


def inducing(figure):
    X, y = sine(400)
    exact = known(0.2, 0.2).fit(X, y).log_marginal_likelihood_
    for ax, m in zip(figure.subplots(1, 3, sharey=True), (3, 5, 9), strict=True):
        Z = (np.arange(m)[:, None] + 0.5) / m
        gp = known(0.2, 0.2, method=methods.Sparse(inducing_points=Z)).fit(X, y)
        gap = exact - gp.log_marginal_likelihood_
        show(ax, gp, X, y, f"{m} points: bound {gap:,.{int(gap < 10)}f} too low")
        ax.plot(Z, np.full(m, -2.4), "^", color=ORANGE)


def gradients(figure):
    """With one inducing point, q(u) is a mean m and a variance S, so its path can be drawn."""
    (X, y), Z, noise_std = sine(30), np.array([[0.25]]), 0.5
    gp = known(0.2, noise_std, method=methods.Sparse(inducing_points=Z)).fit(X, y)
    best_mean, best_std = gp.predict(Z, return_std=True, latent=True)
    a = gp.kernel_(X, Z)[:, 0] / noise_std
    precision, shift = 1 + a @ a, a @ y / noise_std

    def ordinary(m, S):
        return m + 0.004 * (shift - precision * m), S + 0.004 * (1 / S - precision) / 2

    def natural(m, S):
        blended = 0.7 / S + 0.3 * precision
        return (0.7 * m / S + 0.3 * shift) / blended, 1 / blended

    m, S = np.meshgrid(np.linspace(-1.2, 1.4, 99), np.geomspace(0.01, 1.5, 99))
    bound = shift * m - precision * (m**2 + S) / 2 + np.log(S) / 2
    for ax, step in zip(figure.subplots(1, 2, sharey=True), (ordinary, natural), strict=True):
        path = [(-1.0, 1.0)]
        for _ in range(10):
            path.append(step(*path[-1]))
        ax.contour(m, S, np.log(bound.max() - bound + 0.02), 9, colors="silver", linestyles="-")
        ax.plot(*np.transpose(path), "o-", color=BLUE, markersize=4)
        ax.plot(best_mean, best_std**2, "*", color=ORANGE, markersize=14, zorder=1.9)
        ax.set(title=f"Ten {step.__name__} steps", xlabel="Mean of q(u)", yscale="log")
    figure.axes[0].set_ylabel("Variance of q(u)")


def main(folder="docs/pictures"):
    for draw in (coin, growing, prior, conditioning, noise, inducing, gradients):
        draw(figure := Figure(figsize=(9.6, 3), layout="constrained"))
        figure.savefig(Path(folder) / f"guide_{draw.__name__}.png", dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
