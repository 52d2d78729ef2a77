"""The default model's neighbours, conditionals and inducing points on a device."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from covary import GPClassifier, GPRegressor, load
from covary.compute import tiled_tree
from covary.compute.devices import use_device
from covary.compute.torch import neighbours
from covary.io import survey
from tests import textbook
from tests.compute.test_tiled_tree import GENERATORS, build_tree
from tests.device.test_torch import DEVICES
from tests.device.test_transfers import TransferCounter

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", DEVICES)]
X, y = textbook.make_problem(2500)
y = y + np.random.default_rng(0).normal(0, 0.3, len(y))
X_NEW = textbook.make_problem(300, seed=1)[0]
aten = torch.ops.aten
# From the documentation of `torch.use_deterministic_algorithms`.
NONDETERMINISTIC = {
    *(aten.index_add, aten.index_add_, aten.index_copy_, aten.put_, aten.bincount, aten.cumsum),
    *(aten.scatter_, aten.scatter_add_, aten.scatter_reduce_, aten.histc, aten.kthvalue),
}


@pytest.fixture(autouse=True)
def short_vecchia_fits(inject_thresholds, monkeypatch):
    inject_thresholds(max_exact_rows=1000, point_counts=(100, 100), step_counts=(12, 150))
    monkeypatch.setattr(tiled_tree, "_TOLERANCE_FRACTION", 0.0)  # The device's search is exact.


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize(
    ("size", "count", "precision"),
    [(5, 9, "float32"), (3000, 70, "float64"), (40_000, 20, "float32")],
)
def test_the_search_is_exact_and_independent_of_the_batch(
    name, size, count, precision, device, monkeypatch
):
    rng = np.random.default_rng(size)
    points, queries = (GENERATORS[name](rng, (n, 4)).astype(np.float32) for n in (size, 40))
    tree, neighbour_count = build_tree(points, precision), min(size, count)
    with use_device(device):
        squared_distances, indices = tree.query_neighbours(queries, count, 0.0)
        monkeypatch.setattr(neighbours, "_VALUES_PER_STEP", {"cpu": 20_000, "cuda": 20_000})
        assert_array_equal(tree.query_neighbours(queries[:7], count, 0.0)[1], indices[:7])
    distances = cdist(queries, points)
    assert (indices[:, neighbour_count:] == -1).all() and all(
        len({*row[:neighbour_count]}) == neighbour_count for row in indices
    )
    expected = np.sort(distances)[:, :neighbour_count]
    assert_allclose(
        np.take_along_axis(distances, indices[:, :neighbour_count], 1), expected, rtol=1e-5
    )
    assert_allclose(
        np.sqrt(squared_distances[:, :neighbour_count]), expected, rtol=1e-5, atol=1e-15
    )


def collect_outputs(model):
    return [
        *model.predict(X_NEW, return_std=True),
        model.predict(X_NEW[:20], return_cov=True)[1],
        model.predict_gradient(X_NEW[:50]),
        model.sample(X_NEW[:20], 3),
        model.predict(X_NEW[:1]),
    ]


def assert_nearly_all_close(actual, expected, tolerance=3e-3):
    """The quantile allows for the few rows whose last neighbour is a tie within rounding."""
    assert type(actual) is np.ndarray and np.quantile(np.abs(actual - expected), 0.95) < tolerance


@pytest.mark.parametrize("mean", ["constant", "linear"])
def test_fit_and_every_output_match_the_host(mean, device, tmp_path):
    on_device, on_host = (GPRegressor(mean=mean, device=d).fit(X, y) for d in (device, "cpu"))
    assert on_device.notes_ == on_host.notes_ and "100 inducing points" in on_host.summary()
    for pair in zip(collect_outputs(on_device), collect_outputs(on_host), strict=True):
        assert_nearly_all_close(*pair)
    assert_nearly_all_close(on_device.leave_one_out()[0], on_host.leave_one_out()[0])
    on_device.save(tmp_path / "model")
    expected = on_device.predict(X_NEW)
    for moved in (load(tmp_path / "model"), pickle.loads(pickle.dumps(on_device)), on_device):
        assert_nearly_all_close(moved.set_params(device="cpu").predict(X_NEW), expected)
        assert_nearly_all_close(moved.predict(X_NEW[:1]), expected[:1])


def test_counts_and_classes_match_the_host(device):
    counts = np.random.default_rng(0).poisson(np.exp(y))
    models = (GPRegressor(likelihood="poisson", device=d).fit(X, counts) for d in (device, "cpu"))
    assert_nearly_all_close(*(np.log(model.predict(X_NEW)) for model in models))
    classes = np.digitize(y, [-0.5, 0.5])
    models = (GPClassifier(device=d).fit(X, classes) for d in (device, "cpu"))
    assert_nearly_all_close(*(model.predict_proba(X_NEW) for model in models))


def test_regions_match_the_host(device, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_ROWS", 1500)
    on_device, on_host = (GPRegressor(device=d).fit(lambda: [(X, y)]) for d in (device, "cpu"))
    assert "on disk" in on_device.summary()
    for pair in zip(collect_outputs(on_device), collect_outputs(on_host), strict=True):
        assert_nearly_all_close(*pair)


@pytest.mark.parametrize("row_count", [900, 2500], ids=["exact", "neighbours"])
def test_a_bulk_prediction_transfers_no_matrix_and_is_deterministic(row_count, device, monkeypatch):
    class OperationRecorder(TransferCounter):
        operations = set()  # noqa: RUF012

        def __torch_dispatch__(self, function, *arguments, **options):
            self.operations.add(function.overloadpacket)
            return super().__torch_dispatch__(function, *arguments, **options)

    monkeypatch.setattr(neighbours, "_VALUES_PER_STEP", {"cpu": 1 << 26, "cuda": 1 << 26})
    model = GPRegressor(device=device).fit(X[:row_count], y[:row_count])
    expected, k = model.predict(X, return_std=True), getattr(model.method_, "n_neighbors", 0)
    with OperationRecorder(monkeypatch) as counter:
        assert_array_equal(model.predict(X, return_std=True), expected)
    # Only inputs, neighbours' indices and distances, and results cross; and in few transfers.
    assert sum(counter.uploads) + sum(counter.downloads) < (6 * k + 80) * len(X)
    assert len(counter.uploads) + len(counter.downloads) < 60
    assert aten.topk in counter.operations or not k
    assert not counter.operations & NONDETERMINISTIC
