"""Transfers between the host and a device, counted through PyTorch's dispatcher."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.utils._python_dispatch import TorchDispatchMode

from covary import GPRegressor, kernels, likelihoods
from covary.auto.default_kernel import build_default_kernel
from covary.auto.thresholds import Thresholds
from covary.compute import factor, memory
from covary.compute.devices import use_device
from covary.compute.dispatch import activate_namespace, to_device
from covary.compute.torch import Namespace, arrays, matrices
from covary.core.dataset import Dataset
from covary.core.parameters import ParameterSpace, Scales
from covary.gp import GP
from covary.inference.variational import InducingPoints, NaturalParameters
from covary.means import Basis
from covary.methods import Exact
from covary.training.svi import Adam, State, Stepper
from tests import textbook
from tests.kernels.test_kernels import EVERY_KERNEL

pytestmark = pytest.mark.slow
X, y = textbook.make_problem(400)
ROWS, SCALES = Dataset(X, y[:, None]), Scales.from_data(X, 1.0)
# Place and Coregion map their inputs or look up categories on the host.
DEVICE_RESIDENT_KERNELS = [
    kernel
    for kernel in (*EVERY_KERNEL, build_default_kernel(ROWS, (), 1.0, Thresholds()))
    if not any(isinstance(term, kernels.Place | kernels.Coregion) for term in kernel.get_terms())
]
aten = torch.ops.aten


class TransferCounter(TorchDispatchMode):
    """Records upload and download sizes. An operation with a data-dependent shape is a download."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.uploads, self.downloads, original_numpy = [], [], torch.Tensor.numpy
        monkeypatch.setattr(
            torch.Tensor, "numpy", lambda t: self.downloads.append(t.numel()) or original_numpy(t)
        )

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        kind = function.overloadpacket
        has_mask = kind in (aten.index, aten.index_put_) and any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        )
        if has_mask or kind in (aten._local_scalar_dense, aten.nonzero, aten._linalg_check_errors):
            self.downloads.append(1)
        elif kind is aten.lift_fresh and arguments[0].ndim:
            self.uploads.append(arguments[0].numel())
        return function(*arguments, **options or {})


def build_space(kernel, likelihood, basis=None):
    kernel = kernel.bind_columns(X.shape[1]).initialize_from_data(X, ROWS.y)
    return ParameterSpace(GP(kernel, likelihood, basis=basis), SCALES)


def count_step_transfers(
    monkeypatch, space, rows, batch_size, dtype="float64", learn_inducing=True
):
    arrays._upload_constant.cache_clear()
    stepper, gp = Stepper(space, len(rows), True, SCALES.std), space.build_model()
    with use_device("torch-cpu"):
        points = InducingPoints(gp, X[:20], dtype, trainable=learn_inducing)
        q = NaturalParameters.from_prior(len(points.whitener), rows.y.shape[1])
        state = State(space.start, points, gp, q, Adam(0.9), Adam(0.9))
        for start in (0, 1):
            state = stepper.take_step(state, rows[start : start + batch_size], 0.005, 0.01)[1]
        with TransferCounter(monkeypatch) as counter:
            stepper.take_step(state, rows[200 : 200 + batch_size], 0.005, 0.01)
    return sum(counter.uploads) - batch_size * (X.shape[1] + rows.y.shape[1]), counter.downloads


@pytest.mark.parametrize("kernel", DEVICE_RESIDENT_KERNELS, ids=repr)
def test_a_step_uploads_its_batch_and_downloads_one_scalar(kernel, monkeypatch):
    extra_uploads, downloads = count_step_transfers(
        monkeypatch, build_space(kernel, likelihoods.Gaussian()), ROWS, 50
    )
    assert extra_uploads == 0 and downloads == [1]


@pytest.mark.parametrize(
    ("likelihood", "target"),
    [
        (likelihoods.Gaussian(), y),
        (likelihoods.StudentT(), y),
        (likelihoods.Poisson(), np.round(np.exp(y))),
        (likelihoods.NegativeBinomial(), np.round(np.exp(y))),
        (likelihoods.Bernoulli(), 1.0 * (y > 0)),
        (likelihoods.Multiclass(), np.eye(3)[np.digitize(y, [-0.5, 0.5])]),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize(
    ("batch_size", "dtype", "learn_inducing", "basis"),
    [(10, "float32", True, None), (180, "float64", False, Basis(3.0))],
)
def test_each_likelihood_uploads_its_batch_and_downloads_one_scalar(
    likelihood, target, batch_size, dtype, learn_inducing, basis, monkeypatch
):
    space, rows = (
        build_space(kernels.Matern(), likelihood, basis),
        Dataset(X, target.reshape(400, -1)),
    )
    extra_uploads, downloads = count_step_transfers(
        monkeypatch, space, rows, batch_size, dtype, learn_inducing
    )
    assert extra_uploads == 0 and downloads == [1]


@pytest.mark.parametrize("kernel", DEVICE_RESIDENT_KERNELS, ids=repr)
def test_an_exact_objective_downloads_once(kernel, monkeypatch):
    gp = build_space(kernel, likelihoods.Gaussian(), Basis.from_inputs(3.0, X, None)).build_model()
    rows = replace(ROWS[:60], weight=np.arange(60) % 3 + 1.0)
    expected = np.append(*Exact().objective(gp, rows))
    with use_device("torch-cpu"), TransferCounter(monkeypatch) as counter:
        actual = np.append(*Exact().objective(gp, rows))
    assert counter.downloads == [len(actual)]
    assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def test_the_counter_records_each_kind_of_transfer(monkeypatch):
    with use_device("torch-cpu"), TransferCounter(monkeypatch) as counter:
        values = to_device(np.random.default_rng().random(7))
        float(values.sum()), bool(values[0] > 0), values[values > 2], np.asarray(values)
    assert counter.uploads == [7] and counter.downloads == [1, 1, 1, 7]


def test_a_failed_unchecked_factorisation_is_retried_with_jitter(monkeypatch):
    class Indefinite(kernels.RBF):
        def profile(self, r2):
            value, derivative = super().profile(r2)
            return value + 1e-7 * (value < 1), derivative

    gp = GP(Indefinite(50.0, variance=1.0), likelihoods.Gaussian(0.0))
    with use_device("torch-cpu"), TransferCounter(monkeypatch) as counter:
        value = Exact().objective(gp, ROWS[:30])[0]
    assert len(counter.downloads) > 2
    assert_allclose(value, Exact().objective(gp, ROWS[:30])[0], rtol=1e-4)
    with use_device("torch-cpu"), pytest.raises(factor.NotPositiveDefiniteError):
        factor.factorize_cholesky_(to_device(-np.eye(2)))


def test_a_resident_job_is_checked_against_gpu_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1e8, 8e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 3e8)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 2e8)
    with activate_namespace(Namespace(torch.device("cuda", 1))):
        memory.require_memory(3e8, "a table", "use less")
        with pytest.raises(MemoryError, match=r"needs 0\.3 GB.*0\.2 GB is free on cuda:1"):
            memory.require_memory(3e8, "a matrix", "use less", resident=True)


def test_running_out_of_memory_names_the_device(monkeypatch):
    def raise_out_of_memory(A):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(matrices, "mirror_lower_", raise_out_of_memory)
    with pytest.raises(MemoryError, match="'torch-cpu' ran out of memory; use fewer"):
        GPRegressor(device="torch-cpu").fit(X[:20], y[:20])


def test_an_array_moves_to_the_device_of_the_job():
    with use_device("torch-cpu"):
        values = to_device(np.ones(3))
    with activate_namespace(Namespace(torch.device("meta"))):
        assert (values + to_device(np.ones(3))).tensor.device.type == "meta"
