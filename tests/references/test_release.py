"""The engine reproduces the results of release 0.2.0."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary import load
from tests.references import cases

with np.load(cases.DIRECTORY / "release_0_2_0.npz") as archive:
    EXPECTED = dict(archive)
parametrize_kernel_indices = pytest.mark.parametrize("index", range(len(cases.KERNELS)))


@parametrize_kernel_indices
def test_kernel_values_and_gradients_match(index):
    actual = cases.compute_kernel_results(cases.KERNELS[index])
    assert_allclose(actual, EXPECTED[f"kernel_{index}"], rtol=1e-8, atol=1e-9)


@parametrize_kernel_indices
@pytest.mark.parametrize("name", cases.METHODS)
def test_method_objectives_and_predictions_match(name, index):
    actual = cases.compute_method_results(cases.KERNELS[index], cases.METHODS[name])
    assert_allclose(actual, EXPECTED[f"{name}_{index}"], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("path", sorted(cases.DIRECTORY.glob("*.covary")), ids=lambda p: p.stem)
def test_saved_default_models_reproduce_reference_predictions(path):
    assert_allclose(cases.predict_table(load(path)), EXPECTED[path.stem], rtol=1e-6, atol=1e-9)
