"""Neighbours from regions on disk, against the same neighbours in memory and the exact GP."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference import Exact, Vecchia
from covary.inference.vecchia.regional import RegionalPosterior
from covary.kernels import Matern
from covary.likelihoods import Gaussian
from covary.means import Basis
from covary.training.regions import add_to_regions, create_regions, update_posterior

GP_MODEL = GP(Matern([0.3], nu=0.5, variance=1.5), Gaussian(0.4), basis=Basis(3.0))
QUERIES = np.linspace(-0.1, 1.1, 700)[np.random.default_rng(0).permutation(700), None]


def generate_rows(row_count, seed=0):
    """A tenth of the rows are replicates, and all have weights."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(row_count, 1))
    X[-(row_count // 10) :] = X[: row_count // 10]
    y = 2 + np.sin(20 * X) + 0.4 * rng.normal(size=X.shape)
    weight, copies = rng.uniform(0.5, 1.5, row_count), np.ones(row_count)
    return Dataset(X, y, weight=weight, copies=copies)


def build_posteriors(rows, k=12, Z=None, max_rows=600):
    """Return the posterior in memory, and that from regions."""
    in_memory = Vecchia(k, inducing_points=Z).condition(GP_MODEL, rows)
    regions = replace(create_regions(GP_MODEL, rows), max_rows=max_rows)
    regions = add_to_regions(regions, GP_MODEL, rows)
    return in_memory, RegionalPosterior.from_sample(in_memory, regions).sum_all_rows()


def assert_equal_moments(actual, expected, tolerance=1e-6):
    for field, expected_field in zip(actual, expected, strict=True):
        assert_allclose(field, expected_field, atol=tolerance)


@pytest.fixture(scope="module", autouse=True)
def exact_search():
    """An approximate search may end at other neighbours in another tree."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("covary.compute.tiled_tree._TOLERANCE_FRACTION", 0.0)
        yield


@pytest.fixture(scope="module", params=[None, np.linspace(0, 1, 9)[:, None]], ids=["alone", "Z"])
def posteriors(request):
    in_memory, regional = build_posteriors(generate_rows(4000), Z=request.param)
    assert len(regional.regions.partition.regions) == 7
    return in_memory, regional


def test_predictions_across_borders_equal_those_in_memory(posteriors):
    in_memory, regional = posteriors
    expected = in_memory.predict_moments(QUERIES)
    assert_equal_moments(regional.predict_moments(QUERIES), expected)
    assert_equal_moments(regional.predict_moments(QUERIES[:1]), [field[:1] for field in expected])


def test_leave_one_out_equals_that_in_memory(posteriors):
    indices = np.arange(3999, 0, -7)
    assert_equal_moments(*(posterior.leave_one_out(indices)[1] for posterior in posteriors))


def test_gradients_and_covariances_equal_those_in_memory(posteriors):
    gradients = (p.predict_gradients(QUERIES[:50], np.array([1e-5])) for p in posteriors)
    assert_equal_moments(*gradients, tolerance=1e-4)
    assert_allclose(*(p.predict_covariance(QUERIES[:40]) for p in posteriors), atol=1e-6)


def test_function_draws_have_the_posterior_variance_and_repeat(posteriors):
    regional = posteriors[1]
    draw = regional.sample_functions(600, np.random.default_rng(0))
    values, variance = draw(QUERIES[:60]), regional.predict_moments(QUERIES[:60]).variance[:, 0]
    assert np.mean(values.var(axis=1) / variance) == pytest.approx(1, abs=0.1)
    assert_allclose(draw(QUERIES[10:20]), values[10:20], atol=1e-9)


def test_a_pickle_holds_the_rows(posteriors):
    regional = posteriors[1]
    assert_array_equal(pickle.loads(pickle.dumps(regional)).mean(QUERIES), regional.mean(QUERIES))


def test_with_every_row_as_a_neighbour_it_is_the_exact_gp():
    rows = generate_rows(80)
    regional, exact = build_posteriors(rows, k=80)[1], Exact().condition(GP_MODEL, rows)
    assert_equal_moments(regional.predict_moments(QUERIES)[:2], exact.predict_moments(QUERIES)[:2])


@pytest.mark.parametrize("row_count", [100, 3000], ids=["in memory", "split regions"])
def test_an_update_equals_a_refit_and_rewrites_only_its_own_regions(posteriors, row_count):
    regional = posteriors[1]
    added = generate_rows(row_count, seed=1)[: row_count * 9 // 10]
    added, before = replace(added, X=0.95 + 0.1 * added.X), regional.mean(QUERIES)
    updated = update_posterior(regional, added)
    refitted = Vecchia(12, inducing_points=regional.Z).condition(
        GP_MODEL, regional.data.concatenate_rows(added)
    )
    # The mean's coefficients come from a sample, so only the kernel's part is compared.
    distances = np.sort(np.abs(QUERIES - np.unique(refitted.data.X)))
    queries = QUERIES[np.diff(distances[:, :13]).min(axis=1) > 1e-7]  # float32 reorders ties.
    assert len(queries) > 650
    assert_equal_moments(
        *(p._predict_blocks(queries, True, kernel_only=True) for p in (updated, refitted))
    )
    old_parts, new_parts = ({*p.regions.parts} - {None} for p in (regional, updated))
    assert len(old_parts - new_parts) == (row_count > 100)
    assert max(part.layout[0][1][0] for part in new_parts) < 2 * 600
    assert_array_equal(regional.mean(QUERIES), before)


@pytest.mark.parametrize("corruption", ["child", "cycle", "dimension", "member"])
def test_a_tree_with_an_index_out_of_range_is_invalid(posteriors, corruption):
    regions = posteriors[1].regions
    tree = pickle.loads(pickle.dumps(regions.open_region(regions.partition.regions[0]).trees[0]))
    assert tree.is_valid()
    array, index, value = {
        "child": (tree.nodes, (0, 0), len(tree.nodes) - 1),
        "cycle": (tree.nodes, (1, 0), 0),
        "dimension": (tree.nodes, (0, 1), 1),
        "member": (tree.members, (0, 0), -1),
    }[corruption]
    array[index] = value
    assert not tree.is_valid()
