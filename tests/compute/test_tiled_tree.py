import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from covary.compute.threads import use_threads
from covary.compute.tiled_tree import TiledTree, convert_points

GENERATORS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "ties": lambda rng, shape: rng.integers(3, size=shape).astype(float),
    "constant": lambda rng, shape: np.ones(shape),
    "skewed": lambda rng, shape: np.exp(rng.uniform(-30, 30, size=shape)),
}


def build_tree(points, precision):
    return TiledTree.from_points(convert_points(points, precision))


@pytest.mark.parametrize("name", GENERATORS)
def test_a_large_tree_is_exact_and_independent_of_the_thread_count(name):
    points = GENERATORS[name](np.random.default_rng(0), (70_000, 3))
    with use_threads(5):
        tree = build_tree(points, "float64")
    for actual, expected in zip(tree.arrays, build_tree(points, "float64").arrays, strict=True):
        assert_array_equal(actual, expected)
    distances = tree.query_neighbours(points[:20], 9, 0.0)[0]
    assert_allclose(distances, np.sort(cdist(points[:20], points, "sqeuclidean"))[:, :9])


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("precision", ["float32", "float64"])
@given(
    size=st.integers(1, 3000),
    dimension_count=st.integers(1, 9),
    count=st.integers(1, 70),
    tolerance=st.sampled_from([0.0, 0.5]),
)
def test_neighbour_distances_are_within_tolerance_of_the_exact_ones(
    name, precision, size, dimension_count, count, tolerance
):
    rng = np.random.default_rng(size)
    points, queries = (
        GENERATORS[name](rng, (n, dimension_count)).astype(np.float32) for n in (size, 10)
    )
    squared_distances, indices = build_tree(points, precision).query_neighbours(
        queries, count, tolerance
    )
    distances, neighbour_count = cdist(queries, points), min(count, size)
    assert (indices[:, neighbour_count:] == -1).all()
    assert all(len(set(row[:neighbour_count])) == neighbour_count for row in indices)
    actual = np.take_along_axis(distances, indices[:, :neighbour_count], axis=1)
    assert_allclose(np.sqrt(squared_distances[:, :neighbour_count]), actual, rtol=1e-5, atol=1e-15)
    assert (
        actual <= (1 + tolerance + 1e-5) * np.sort(distances)[:, :neighbour_count] + 1e-15
    ).all()


def test_a_query_outside_the_float32_range_returns_neighbours():
    tree = build_tree(np.random.default_rng(0).normal(size=(100, 2)), "float32")
    assert (tree.query_neighbours(np.array([[1e300, -1e300]]), 5, 0.0)[1] >= 0).all()


def test_float64_resolves_points_that_float32_would_merge():
    points = 1e6 + 1e-4 * np.arange(1000.0)[:, None]
    indices = build_tree(points, "float64").query_neighbours(points[[500]], 3, 0.0)[1]
    assert sorted(indices[0]) == [499, 500, 501]
