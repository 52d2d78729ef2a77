"""Forecast the CO2 above Mauna Loa: python -m examples.co2 CO2.csv [PICTURE]

The file has dates in its first column and ppm in its last, as NOAA's and Scripps' monthly means do
once their preamble is gone. The last ten years are held out.
"""

import sys

import pandas as pd
from matplotlib.figure import Figure

from covary import Forecaster, plots


def main(data, picture="co2.png"):
    table = pd.read_csv(data)
    months, ppm = pd.to_datetime(table.iloc[:, 0]), table.iloc[:, -1]
    model = Forecaster().fit(months[:-120], ppm[:-120])
    figure = Figure(figsize=(8, 7), layout="constrained")
    top, middle, bottom = figure.subplots(3, height_ratios=[2, 1, 1])
    top.plot(months[-120:], ppm[-120:], color="#d9671e", linewidth=1, label="What happened")
    plots.forecast(model, 120, top, history=180).set_ylabel("CO2 (ppm)")
    plots.component(model, "trend", middle, times=months)
    plots.component(model, "yearly", bottom, times=months[-168:-120])
    figure.savefig(picture, dpi=110)
    print(model.summary(), model.backtest(24).verdict, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
