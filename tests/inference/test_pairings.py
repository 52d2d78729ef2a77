"""Each combination of method, kernel and likelihood satisfies the invariants or raises an error."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import covary
from covary import GPClassifier, GPRegressor, kernels, likelihoods, methods

METHODS = [
    methods.Exact(),
    methods.Sparse(8, learn_inducing=False),
    methods.SVGP(8, max_steps=20),
    methods.Vecchia(8),
    methods.StateSpace(),
]
KERNELS = [
    kernels.RBF(),
    kernels.Matern(),
    kernels.RationalQuadratic(),
    kernels.Periodic(period=3.0),
    kernels.Harmonics(count=2),
    kernels.Linear(),
    kernels.Constant(),
    kernels.RandomWalk(),
    kernels.Categorical(),
    kernels.NNGP(2),
    kernels.Laplace(),
    kernels.DampedTrend(),
    kernels.Oscillator(period=3.0),
    kernels.Coregion(levels=[1, 3, 5]),
    kernels.Nugget(),
    kernels.Place(kernels.Matern()),
    kernels.Additive(),
    kernels.Asinh(kernels.RBF()),
    kernels.Warped(kernels.Matern(), segments=3),
    kernels.Matern(nu=0.5) + kernels.Linear(),
    kernels.Matern(nu=1.5) * kernels.Harmonics(count=1),
]
NO_STATE_SPACE = (
    kernels.Laplace
    | kernels.Additive
    | kernels.Asinh
    | kernels.Warped
    | kernels.RBF
    | kernels.RationalQuadratic
    | kernels.Categorical
    | kernels.NNGP
    | kernels.DampedTrend
    | kernels.Coregion
    | kernels.Nugget
)
rng = np.random.default_rng(0)
X, X_NEW = rng.uniform(0, 6, (24, 1)).round(1), np.array([[0.0], [2.5], [2.5], [4.1], [9.0]])
f = np.sin(2 * X[:, 0]) + 0.3 * rng.normal(size=24)
TARGETS = {
    "Gaussian": f,
    "StudentT": f,
    "Poisson": rng.poisson(np.exp(1 + f)),
    "NegativeBinomial": rng.poisson(np.exp(1 + f)),
    "Binomial": (f > 0).astype(float),
    "CensoredGaussian": np.minimum(f, 0.5),
    "Ordinal": np.digitize(f, [-0.5, 0.5]),
    "Bernoulli": f > 0,
    "Multiclass": np.digitize(f, [-0.5, 0.5]),
}
X.flags.writeable = X_NEW.flags.writeable = False
INPUTS = X, X_NEW


def get_class_name(instance):
    return type(instance).__name__


def test_parameter_tables_cover_every_public_class():
    assert set(methods.__all__) - set(map(get_class_name, METHODS)) == {"Method"}
    others = {"Kernel", "Stationary", "StateSpaceForm", "Term", "check_gradients"}
    assert set(kernels.__all__) - set(map(get_class_name, KERNELS)) == others
    bases = {"Additive", "Likelihood", "RegressionLikelihood"}
    assert set(likelihoods.__all__) - set(TARGETS) == bases


def stack_predictions(model, X):
    if isinstance(model, GPClassifier):
        return np.column_stack([model.predict_proba(X), model.predict_latent(X)[1]])
    return np.column_stack([*model.predict(X, return_std=True), *model.predict_interval(X)])


# Each (method, kernel) pair runs with Gaussian noise and one other likelihood. The other likelihood
# rotates, which gives pairwise coverage of methods, kernels and likelihoods.
PAIRINGS = [
    pytest.param(
        method, kernel, name, id=f"{get_class_name(method)}-{get_class_name(kernel)}-{name}"
    )
    for i, method in enumerate(METHODS)
    for j, kernel in enumerate(KERNELS)
    for name in ("Gaussian", list(TARGETS)[1 + (i + j) % (len(TARGETS) - 1)])
]


@pytest.mark.parametrize(("method", "kernel", "likelihood"), PAIRINGS)
def test_combination_satisfies_invariants_or_raises_a_specific_error(
    method, kernel, likelihood, tmp_path
):
    y, is_classifier = TARGETS[likelihood], likelihood in ("Bernoulli", "Multiclass", "Ordinal")
    options = {"censored": f > 0.5} if likelihood == "CensoredGaussian" else {}
    if is_classifier:
        model = GPClassifier(kernel, method=method, likelihood=likelihood.lower())
    else:
        model = GPRegressor(kernel, method=method, likelihood=getattr(likelihoods, likelihood)())
    expected_error, (X, X_new) = None, INPUTS
    if isinstance(kernel, kernels.Place):
        X, X_new = (np.hstack([inputs, inputs**2 % 3]) for inputs in INPUTS)
    if isinstance(method, methods.Vecchia | methods.StateSpace) and likelihood != "Gaussian":
        expected_error = f"{get_class_name(method)} needs Gaussian noise; for {likelihood}"
    elif isinstance(method, methods.StateSpace) and isinstance(kernel, NO_STATE_SPACE):
        expected_error = f"{get_class_name(kernel)} has no state-space form"
    elif isinstance(method, methods.StateSpace) and isinstance(kernel, kernels.Place):
        expected_error = "StateSpace"
    if expected_error:
        with pytest.raises(ValueError, match=expected_error):
            model.fit(X, y, **options)
        return

    predictions = stack_predictions(model.fit(X, y, **options), X_new)
    assert np.isfinite(predictions).all() and np.isfinite(model.log_marginal_likelihood_)
    assert_allclose(stack_predictions(model, X_new[3:4])[0], predictions[3], rtol=1e-6, atol=1e-8)
    model.save(tmp_path / "model")
    for restored in (covary.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_allclose(stack_predictions(restored, X_new), predictions, rtol=1e-6, atol=1e-8)
    if is_classifier:
        assert predictions.min() >= 0
        assert_allclose(model.predict_proba(X_new).sum(axis=1), 1)
        return
    covariance = model.predict(X_new, return_cov=True)[1]
    assert_allclose(covariance.diagonal(), predictions[:, 1] ** 2, rtol=1e-6)
    assert np.linalg.eigvalsh(covariance).min() > -1e-8 * covariance.max()
    assert np.isfinite([model.sample(X_new)[:, 0], model.predict_gradient(X_new)[:, 0]]).all()
    assert (
        np.isfinite(stack_predictions(model.partial_fit(X[:3], y[:3]), X_new)).all()
        and model.n_rows_ == 27
    )
