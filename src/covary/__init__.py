"""Gaussian processes on raw tables: `GPRegressor().fit(X, y).predict(X_new, return_std=True)`."""

# Imports are lazy, so that `covary --help` loads no numerical library.
lazy import covary.kernels as kernels
lazy import covary.likelihoods as likelihoods
lazy import covary.methods as methods
lazy import covary.optuna as optuna  # noqa: F401  (needs an extra, so it is not in __all__)
lazy import covary.plots as plots
lazy from covary.estimators.classifier import GPClassifier
lazy from covary.estimators.regressor import GPRegressor
lazy from covary.forecast.forecaster import Forecaster
lazy from covary.persistence import load
lazy from covary.suggest.campaign import Campaign

__all__ = [
    "Campaign",
    "Forecaster",
    "GPClassifier",
    "GPRegressor",
    "kernels",
    "likelihoods",
    "load",
    "methods",
    "plots",
]
__version__ = "0.2.0"


def __dir__() -> list[str]:
    return __all__
