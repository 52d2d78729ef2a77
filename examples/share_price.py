"""Why a share price needs a kernel that wanders: python -m examples.share_price [PICTURE]

A stationary kernel believes in a level to come back to, so its forecast slides to the mean, and its
band stops growing. The prices are Google's, from the sample data that Matplotlib ships.
"""

import sys

from matplotlib import cbook
from matplotlib.figure import Figure

from covary import Forecaster, kernels, plots


def closing_prices():
    prices = cbook.get_sample_data("goog.npz")["price_data"]
    return prices["date"], prices["adj_close"]


def main(picture="share_price.png"):
    days, prices = (column[:180] for column in closing_prices())
    models = {
        "Stationary (RBF): slides back": Forecaster(kernels.RBF()),
        "Default: wanders": Forecaster(),
    }
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for ax, (title, model) in zip(figure.subplots(1, 2, sharey=True), models.items(), strict=True):
        ax.plot(days[120:], prices[120:], color="#d9671e", linewidth=1, label="What happened")
        plots.forecast(model.fit(days[:120], prices[:120]), 60, ax).set_title(title, pad=22)
    figure.axes[0].set_ylabel("Closing price ($)")
    figure.savefig(picture, dpi=110)
    print(models["Default: wanders"].backtest(10).verdict)


if __name__ == "__main__":
    main(*sys.argv[1:])
