"""Pictures of fitted models. Each function draws on `ax`, or on new axes, and returns them."""

from covary.plots.experiments import campaign, pareto
from covary.plots.explanations import effect, interaction, waterfall
from covary.plots.functions import fit, surface
from covary.plots.maps import map, variogram
from covary.plots.model import kernel_matrix, progress, relevance
from covary.plots.quality import calibration, predicted_against_observed
from covary.plots.series import backtest, component, forecast

__all__ = [
    "backtest",
    "calibration",
    "campaign",
    "component",
    "effect",
    "fit",
    "forecast",
    "interaction",
    "kernel_matrix",
    "map",
    "pareto",
    "predicted_against_observed",
    "progress",
    "relevance",
    "surface",
    "variogram",
    "waterfall",
]
