import signal
from dataclasses import replace

import matplotlib
import pytest
from hypothesis import settings

from covary.auto.thresholds import Thresholds
from covary.estimators.base import GPEstimator

# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
matplotlib.use("Agg")
settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="module")
def brief_learning():
    """For tests of a fit's inputs and outputs, and not of its accuracy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GPEstimator, "_thresholds", Thresholds(step_counts=(12, 150)))
        yield


@pytest.fixture
def inject_thresholds(monkeypatch):
    """Return a function that gives all estimators other thresholds, to reach a plan on few rows."""

    def inject_changes(**changes):
        monkeypatch.setattr(GPEstimator, "_thresholds", replace(GPEstimator._thresholds, **changes))

    return inject_changes
