"""Kernel values, gradients, predictions and model files, frozen from release 0.2.0.

To regenerate them, run `PYTHONPATH=RELEASE/src:. python -m tests.references.cases`, where RELEASE
is a checkout of commit b15b728.
"""

from pathlib import Path

import numpy as np

from covary import GPClassifier, GPRegressor, kernels, methods
from covary.auto.default_kernel import build_default_kernel
from covary.auto.thresholds import Thresholds
from covary.compute.pairs import Cross, Diagonal
from covary.core.dataset import Dataset
from covary.core.parameters import ParameterSpace, Scales
from covary.gp import GP
from covary.likelihoods import Gaussian
from covary.means import Basis
from tests import textbook
from tests.kernels.test_kernels import EVERY_KERNEL, Cauchy

DIRECTORY = Path(__file__).parent
X, y = textbook.make_problem(45)
X_NEW = textbook.make_problem(7, seed=1)[0]
X[:, 1], X_NEW[:, 1] = X[:, 1].round(), X_NEW[:, 1].round()
X[:, 2] = (X[:, 0] + 0.3 * X[:, 2]).round(1)
DATASET = Dataset(X, y[:, None])
KERNELS = [
    *EVERY_KERNEL,
    Cauchy() * kernels.Categorical(columns=1) + kernels.Asinh(Cauchy() + kernels.Laplace()),
    build_default_kernel(DATASET, [1], 1.0, Thresholds()),
]
METHODS = {
    "exact": methods.Exact(),
    "sparse": methods.Sparse(inducing_points=X_NEW[:3] + 0.05),
    "vecchia": methods.Vecchia(12),
    "full_scale": methods.Vecchia(12, inducing_points=X_NEW[:3] + 0.05),
}


def build_gp(kernel):
    """Return a GP with `kernel`, at seeded parameters near their initial values."""
    template = GP(
        kernel.bind_columns(3).initialize_from_data(X, DATASET.y), Gaussian(), basis=Basis(3.0)
    )
    space = ParameterSpace(template, Scales.from_data(X, 1.0))
    return space.build_model(
        space.start + 0.3 * np.random.default_rng(0).normal(size=len(space.start))
    )


def compute_kernel_results(kernel):
    """Return the values, parameter gradient and input gradient on a block and on a diagonal."""
    kernel, rng, results = build_gp(kernel).kernel, np.random.default_rng(1), []
    for pairs in (Cross(X_NEW, X[:9], track_inputs=True), Diagonal(X_NEW, track_inputs=True)):
        values, backward = kernel.evaluate(pairs)
        results += [values.copy(), backward(rng.normal(size=values.shape)), pairs.input_gradient]
    return np.concatenate([np.ravel(result) for result in results])


def compute_method_results(kernel, method):
    """Return the objective, its gradient, and the predictive and leave-one-out moments."""
    gp = build_gp(kernel)
    posterior = method.condition(gp, DATASET)
    results = [*method.objective(gp, DATASET), *posterior.predict_moments(X_NEW)]
    if posterior.data is not None:
        results += posterior.leave_one_out(slice(0, 5))[1]
    return np.concatenate([np.ravel(result) for result in results])


def generate_table(row_count, seed):
    """Return a continuous and two integer columns, whose distances tie, and a positive target."""
    rng = np.random.default_rng(seed)
    inputs = np.column_stack([rng.normal(size=row_count), rng.integers(40, size=(row_count, 2))])
    latent = np.sin(2 * inputs[:, 0]) + np.cos(inputs[:, 1] / 5) * (inputs[:, 2] > 20)
    return inputs, np.exp(0.5 * latent + 0.1 * rng.normal(size=row_count))


def predict_table(model):
    """Return the (columns, rows) numeric predictions of a model fitted on `generate_table`."""
    columns = model.predict_columns(generate_table(200, seed=1)[0])
    return np.array([values for name, values in columns.items() if name != "label"])


def write_references():
    arrays = {}
    for index, kernel in enumerate(KERNELS):
        arrays[f"kernel_{index}"] = compute_kernel_results(kernel)
        for name, method in METHODS.items():
            arrays[f"{name}_{index}"] = compute_method_results(kernel, method)
    inputs, target = generate_table(4100, seed=0)
    models = {
        "default_mixture": GPRegressor().fit(inputs[:300], target[:300]),
        "default_neighbours": GPRegressor().fit(inputs, target),
        "default_neighbour_classes": GPClassifier().fit(inputs, target > 1),
    }
    for name, model in models.items():
        model.save(DIRECTORY / f"{name}.covary")
        arrays[name] = predict_table(model)
    np.savez_compressed(DIRECTORY / "release_0_2_0.npz", **arrays)


if __name__ == "__main__":
    write_references()
