"""The CUDA backend, run on PyTorch's CPU tensors, and on a GPU if there is one."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from covary import GPClassifier, GPRegressor, load
from covary.compute.dispatch import get_device_name
from covary.compute.torch.arrays import DeviceArray
from covary.io import survey
from covary.kernels import Matern
from covary.likelihoods import Gaussian
from covary.methods import SVGP, Exact, Sparse, StateSpace, Vecchia
from tests import textbook
from tests.kernels.test_kernels import EVERY_KERNEL, Cauchy

DEVICES = ["torch-cpu", *["cuda"] * torch.cuda.is_available()]
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", DEVICES)]
X, y = textbook.make_problem(90)
X_NEW = textbook.make_problem(20, seed=1)[0]
METHODS = [
    Exact(),
    Sparse(12, learn_inducing=False),
    SVGP(12, batch_size=40, max_steps=20, precision="float64"),
    Vecchia(8),
]


def fit_on_device_and_host(device, estimator_class=GPRegressor, target=y, **options):
    return (estimator_class(device=name, **options).fit(X, target) for name in (device, "cpu"))


def collect_outputs(model):
    outputs = (
        *model.predict(X_NEW, return_std=True),
        model.predict(X_NEW, return_cov=True)[1],
        *model.predict_gradient(X_NEW, return_std=True),
        model.feature_importances_,
        model.partial_fit(X_NEW, np.round(X_NEW[:, 0] ** 2)).predict(X),
    )
    assert all(type(array) is np.ndarray for array in outputs)
    return np.concatenate([array.ravel() for array in outputs])


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_each_method_matches_the_host(method, device):
    device_model, host_model = fit_on_device_and_host(device, kernel=Matern(), method=method)
    assert_allclose(
        device_model.log_marginal_likelihood_, host_model.log_marginal_likelihood_, rtol=1e-6
    )
    assert_allclose(collect_outputs(device_model), collect_outputs(host_model), atol=1e-5)


@pytest.mark.parametrize("kernel", [*EVERY_KERNEL, Cauchy()], ids=repr)
@pytest.mark.parametrize(
    "method", [SVGP(8, batch_size=5, max_steps=3, precision="float64"), Vecchia(5)], ids=repr
)
def test_each_kernel_matches_the_host(kernel, method, device):
    device_model, host_model = fit_on_device_and_host(
        device, kernel=kernel, method=method, optimize=isinstance(method, SVGP)
    )
    assert_allclose(device_model.predict(X_NEW, True), host_model.predict(X_NEW, True), atol=1e-4)


@pytest.mark.parametrize(
    "likelihood",
    ["student_t", "poisson", "negative_binomial", "binomial", "bernoulli", "multiclass", "ordinal"],
)
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_each_likelihood_matches_the_host(likelihood, precision, device):
    classes = np.digitize(y, [-0.5, 0.5])
    labels = {"bernoulli": y > 0, "multiclass": classes, "ordinal": classes}.get(likelihood)
    counts = np.minimum(np.round(np.exp(y)), 1 if likelihood == "binomial" else np.inf)
    estimator_class, target = (GPRegressor, counts) if labels is None else (GPClassifier, labels)
    method = SVGP(10, max_steps=5, precision=precision)
    device_model, host_model = fit_on_device_and_host(
        device, estimator_class, target, likelihood=likelihood, method=method
    )
    assert_allclose(
        device_model.history_, host_model.history_, rtol=1e-3 if precision == "float32" else 1e-7
    )


@pytest.mark.parametrize("method", ["auto", METHODS[2]], ids=repr)
def test_censored_fit_matches_the_host(method, device):
    device_model, host_model = (
        GPRegressor(method=method, device=name).fit(X, np.minimum(y, 0.5), censored=y > 0.5)
        for name in (device, "cpu")
    )
    assert_allclose(device_model.predict(X_NEW, True), host_model.predict(X_NEW, True), atol=1e-4)


def test_default_kernels_and_learned_inducing_points_recover_the_signal(device):
    for method in ("auto", "vecchia", Sparse(25)):
        model = GPRegressor(method=method, device=device).fit(X[:50], y[:50], np.full(50, 0.02))
        assert (
            textbook.compute_rmse(
                model.sample(X_NEW, 50).mean(axis=1), textbook.evaluate_signal(X_NEW)
            )
            < 0.3
        )


@pytest.mark.parametrize("method", [Exact(), SVGP(60, max_steps=5), Vecchia(20)], ids=repr)
def test_kernel_matrices_are_allocated_on_the_device_and_not_downloaded(
    method, device, monkeypatch
):
    allocated_sizes, downloaded_sizes, original_init, original_array = (
        [],
        [],
        DeviceArray.__init__,
        DeviceArray.__array__,
    )
    monkeypatch.setattr(
        DeviceArray,
        "__init__",
        lambda self, t: allocated_sizes.append(t.numel()) or original_init(self, t),
    )
    monkeypatch.setattr(
        DeviceArray,
        "__array__",
        lambda self, *a, **k: downloaded_sizes.append(self.size) or original_array(self, *a, **k),
    )
    GPRegressor(Matern(), method=method, device=device).fit(*textbook.make_problem(300))
    assert max(allocated_sizes) >= 300 * 60 > 4 * max(downloaded_sizes)


@pytest.mark.parametrize(("kernel", "row_count"), [(Matern(), 700), (None, 80)])
def test_the_device_does_not_change_the_model(kernel, row_count, device):
    x = np.linspace(0, 30, row_count)[:, None]
    target = np.sin(x[:, 0]) + np.random.default_rng(0).normal(0, 0.1, row_count)
    device_model, host_model = (
        GPRegressor(kernel, device=name).fit(x, target) for name in (device, "cpu")
    )
    assert (
        type(device_model.method_) is type(host_model.method_) is (StateSpace if kernel else Exact)
    )
    for option in ("return_std", "return_cov"):
        actual, expected = (
            model.predict(x[:9] + 0.01, **{option: True}) for model in (device_model, host_model)
        )
        assert_allclose(np.append(*actual), np.append(*expected), atol=1e-3)
    assert device_model.sample_functions(2)(x[:3]).shape == (3, 2)


def test_dask_workers_use_the_device(device, monkeypatch):
    import dask.array as da

    monkeypatch.setattr(survey, "SAMPLE_ROWS", 40)
    device_names, expectation = [], Gaussian.compute_expectation
    monkeypatch.setattr(
        Gaussian,
        "compute_expectation",
        lambda *a: device_names.append(get_device_name()) or expectation(*a),
    )
    options = {"method": Sparse(inducing_points=X[:9]), "optimize": False}
    lazy = da.from_array(X, (30, -1)), da.from_array(y, 30)
    model = GPRegressor(Matern(), device=device, **options).fit(*lazy)
    assert len(device_names) == 3 and all(name.startswith(device) for name in device_names)
    assert_allclose(
        model.predict(X_NEW), GPRegressor(Matern(), **options).fit(*lazy).predict(X_NEW)
    )


def test_a_saved_model_loads_without_the_device(device, tmp_path):
    model = GPRegressor(device=device).fit(X, y)
    model.save(tmp_path / "m")
    assert isinstance(model.log_marginal_likelihood_, float)
    assert load(tmp_path / "m").device == "cpu" and b"torch._" not in pickle.dumps(model)
    assert_allclose(load(tmp_path / "m").predict(X_NEW), model.predict(X_NEW), atol=1e-8)
    assert_allclose(
        model.predict(X_NEW, True), model.set_params(device="cpu").predict(X_NEW, True), atol=1e-8
    )


@pytest.mark.parametrize(("name", "message"), [("cuda:99", "not available"), ("tpu", "must be")])
def test_an_unavailable_or_unknown_device_raises(name, message, device):
    with pytest.raises(ValueError, match=message):
        GPRegressor(device=name).fit(X, y)
