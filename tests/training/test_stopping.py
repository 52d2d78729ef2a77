"""Early stopping by SIGINT, raised from the progress callback, and by `time_limit`."""

import contextlib
import itertools
import signal

import numpy as np
import pytest

from covary import Forecaster, GPClassifier, GPRegressor
from covary.estimators import base
from covary.forecast import forecaster
from covary.methods import SVGP, Sparse
from covary.training import context
from tests import textbook

X, y = textbook.make_problem(100)


@pytest.fixture
def schedule_interrupt(monkeypatch):
    """Raise `signal_count` SIGINTs at the first progress call that satisfies `predicate`."""

    def install_callback(predicate, signal_count=1):
        counter, pending_signals = itertools.count(), [signal.SIGINT] * signal_count

        def handle_progress(stage, *_):
            if predicate(stage, next(counter)):
                while pending_signals:
                    with contextlib.suppress(KeyboardInterrupt if pending_signals[1:] else ()):
                        signal.raise_signal(pending_signals.pop())

        for module in (base, forecaster):
            monkeypatch.setattr(
                module, "report_progress", lambda _: contextlib.nullcontext(handle_progress)
            )

    yield install_callback
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("method", "call_count"),
    [("exact", 8), (Sparse(30), 20), (SVGP(30), 120), ("vecchia", 20)],
    ids=str,
)
def test_interrupt_warns_and_keeps_the_best_model(method, call_count, schedule_interrupt):
    schedule_interrupt(lambda _, count: count == call_count)
    with pytest.warns(UserWarning, match="interrupted"):
        model = GPRegressor(method=method).fit(X, y)
    assert "Interrupted" in model.summary()
    assert textbook.compute_rmse(model.predict(X), textbook.evaluate_signal(X)) < 0.15


@pytest.mark.parametrize(
    ("method", "stage"),
    [("auto", "Calibrating intervals"), ("vecchia", "Choosing"), (Sparse(20), "Passing")],
    ids=str,
)
def test_interrupt_after_learning_preserves_accuracy(method, stage, schedule_interrupt):
    schedule_interrupt(lambda name, _: name.startswith(stage))
    with pytest.warns(UserWarning, match="interrupted"):
        model = GPRegressor(method=method).fit(X, y)
    assert textbook.compute_rmse(model.predict(X), textbook.evaluate_signal(X)) < 0.1


@pytest.mark.parametrize("stage", ["Learning", "Calibrating", "Training"])
def test_interrupt_is_reported_in_each_binary_classifier_stage(
    stage, schedule_interrupt, inject_thresholds
):
    inject_thresholds(sample_rows=10)
    schedule_interrupt(lambda name, _: name.startswith(stage))
    likelihood = "bernoulli" if stage == "Training" else "auto"
    with pytest.warns(UserWarning, match="interrupted"):
        model = GPClassifier(likelihood=likelihood).fit(X, y > 0)
    assert "Interrupted" in model.summary() and model.score(X, y > 0) > 0.7


def test_regressor_raises_on_second_interrupt_and_forecaster_on_first(schedule_interrupt):
    schedule_interrupt(lambda *_: True, signal_count=2)
    with pytest.raises(KeyboardInterrupt):
        GPRegressor().fit(X, y)
    schedule_interrupt(lambda *_: True)
    with pytest.raises(KeyboardInterrupt):
        Forecaster().fit(np.arange(100), y)


@pytest.mark.parametrize("method", ["exact", Sparse(30), SVGP(30), "vecchia"], ids=str)
@pytest.mark.parametrize("time_limit", [1, 25])
def test_time_limit_keeps_the_best_model(method, time_limit, monkeypatch):
    class FakeClock:
        monotonic = itertools.count().__next__

    monkeypatch.setattr(context, "time", FakeClock)
    model = GPRegressor(method=method, time_limit=time_limit).fit(X, y)
    assert "time limit" in model.summary()
    assert textbook.compute_rmse(model.predict(X), y) < 0.8 * y.std()


def test_interrupted_default_fit_resumes_from_its_last_round(schedule_interrupt, tmp_path):
    expected, stages = GPRegressor().fit(X, y).predict(X), []
    model = GPRegressor(checkpoint=tmp_path / "progress")
    schedule_interrupt(lambda _, count: count == 30)
    with pytest.warns(UserWarning, match="interrupted"):
        model.fit(X, y)
    schedule_interrupt(lambda stage, _: stages.append(stage))
    np.testing.assert_array_equal(model.fit(X, y).predict(X), expected)
    resumed_count = len(stages)
    GPRegressor().fit(X, y)
    assert len(stages) - resumed_count == resumed_count + 24  # Two rounds were restored.
