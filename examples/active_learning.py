"""Watch the band close as runs are chosen: python -m examples.active_learning [PICTURE]

The top row goes where the model is least sure, and the bottom row chooses at random.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from covary import Campaign, plots

SPACE, STAGES = {"x": (0, 1)}, (4, 7, 11)


def truth(x):
    return np.sin(12 * x) * (1 + x)


def main(picture="active_learning.png"):
    figure, rng, grid = (
        Figure(figsize=(9, 5), layout="constrained"),
        np.random.default_rng(0),
        np.linspace(0, 1, 200),
    )
    for axes, rule in zip(
        figure.subplots(2, 3, sharex=True, sharey=True),
        ("By uncertainty", "At random"),
        strict=True,
    ):
        campaign = Campaign(SPACE, "explore", strategy="uncertainty", noise_std=0)
        for ax, count in zip(axes, STAGES, strict=True):
            while len(campaign.results) < count:
                [run] = [{"x": rng.random()}] if rule == "At random" else campaign.ask()
                campaign.tell(run, truth(run["x"]))
            plots.campaign(campaign, ax).get_legend().remove()
            ax.plot(grid, truth(grid), "--", color="#d9671e", linewidth=1, label="Truth")
            ax.set_title(f"{rule}: {count} runs", fontsize="medium")
            ax.label_outer()
        error = campaign.predict(grid[:, None])["mean"] - truth(grid)
        print(f"{rule}: RMSE {np.sqrt(np.mean(error**2)):.3f}")
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
