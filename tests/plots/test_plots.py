import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from covary import GPClassifier, GPRegressor, kernels, load, plots
from tests import textbook
from tests.estimators.test_frames import OFFSETS, X_NEW, X, y, y_new


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def model():
    return GPRegressor().fit(X, y)


def test_the_fit_shows_the_mean_and_draws(ax):
    inputs, target = textbook.make_problem(40, 1)
    fitted = GPRegressor().fit(inputs, target)
    *draws, mean = plots.fit(fitted, inputs, target, ax).lines
    assert len(draws) == 3
    assert_allclose(mean.get_ydata(), fitted.predict(mean.get_xdata()[:, None]))


def test_effects_recover_the_truth_even_after_loading(model, ax, tmp_path):
    model.save(tmp_path / "m")
    x, effect = plots.effect(load(tmp_path / "m"), "x", ax=ax).lines[0].get_data()
    assert np.std(effect - np.sin(x)) < 0.06
    ax = plots.effect(model, "side", X, Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == sorted(OFFSETS, key=OFFSETS.get)
    assert_allclose(np.diff(ax.lines[0].get_xdata()), 2, atol=0.1)


def test_calibration_is_the_coverage_of_the_intervals(model, ax):
    levels, shares = plots.calibration(model, X_NEW, y_new, ax).lines[-1].get_data()
    lower, upper = model.predict_interval(X_NEW, levels[2])
    assert shares[2] == np.mean((lower <= y_new) & (y_new <= upper))


def test_a_classifiers_counts_add_up(ax):
    fitted = GPClassifier().fit(X[:80], y[:80] > 0)
    counts = plots.predicted_against_observed(fitted, X_NEW, y_new > 0, ax).images[0].get_array()
    assert np.trace(counts) == np.sum(fitted.predict(X_NEW) == (y_new > 0))


def test_a_kernels_matrix_and_the_history_are_drawn_as_they_are(model, ax):
    points = np.arange(5.0)
    assert_allclose(
        plots.kernel_matrix(kernels.RBF(), points, ax).images[0].get_array(), kernels.RBF()(points)
    )
    assert_allclose(plots.progress(model, ax).lines[0].get_ydata(), model.history_)


def test_a_picture_that_does_not_suit_the_model_says_which_does(model, ax):
    with pytest.raises(ValueError, match=r"use plots\.effect"):
        plots.fit(model, ax=ax)


@pytest.mark.slow
def test_maps_and_checks_take_a_target_by_name():
    sites = np.random.default_rng(0).uniform(0, 5, (60, 2))
    metals = pd.DataFrame({"zinc": np.sin(sites[:, 0]), "lead": 100 + np.cos(sites[:, 1])})
    fitted = GPRegressor(coordinates=(0, 1), outputs="independent").fit(sites, metals)
    axs = Figure().subplots(3)
    cells = plots.map(fitted, ax=axs[0], cells=10, target="zinc").collections[0].get_array()
    assert cells.max() < 2
    assert "zinc" in plots.variogram(fitted, axs[1], target="zinc").get_ylabel()
    plots.predicted_against_observed(fitted, sites, metals, axs[2], target="lead")
    assert axs[2].get_xlim()[0] > 90
    with pytest.raises(ValueError, match="'zinc', 'lead'"):
        plots.calibration(fitted, sites, metals, target="tin")
