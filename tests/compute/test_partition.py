import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

from covary.compute.partition import OVERLAP_GROWTH, Partition
from tests.compute.test_tiled_tree import GENERATORS


def build_partition(points, count, scales=1.0):
    return Partition.from_scales(np.ones(points.shape[1]) * scales).split_region(0, points, count)


@pytest.mark.parametrize("name", GENERATORS)
@given(size=st.integers(1, 2000), dimension_count=st.integers(1, 5), count=st.integers(1, 40))
def test_every_point_is_stored_once_in_its_own_region(name, size, dimension_count, count):
    rng = np.random.default_rng(size)
    sample, others = (GENERATORS[name](rng, (size, dimension_count)) for _ in range(2))
    partition = build_partition(sample, count)
    assert set(partition.find_regions(sample)) == set(partition.regions)
    indices, regions = partition.assign_points(others)
    is_home = regions == partition.find_regions(others)[indices]
    assert sorted(indices[is_home]) == list(range(size))


@pytest.mark.parametrize("count", [5, 16, 100])
def test_regions_are_balanced_and_hold_their_points_neighbours(count):
    rng = np.random.default_rng(0)
    points, queries = rng.uniform(size=(400_000, 2)), rng.uniform(size=(2000, 2))
    partition = build_partition(points, count)
    indices, regions = partition.assign_points(points)
    sizes = np.bincount(regions)[partition.regions]
    assert len(sizes) == count and sizes.max() < 1.5 * sizes.min()
    assert len(indices) < 1.05 * OVERLAP_GROWTH * len(points)
    neighbours = KDTree(points).query(queries, 5)[1]
    pairs = neighbours * len(partition.nodes) + partition.find_regions(queries)[:, None]
    assert np.isin(pairs, indices * len(partition.nodes) + regions).mean() > 0.999


def test_a_dimension_in_which_neighbours_differ_widely_is_not_split():
    partition = build_partition(np.random.default_rng(0).normal(size=(5000, 2)), 8, [100.0, 1.0])
    assert set(partition.nodes[partition.nodes[:, 0] >= 0, 1]) == {1}
