"""Block sizes: small enough for the cache, and large enough for BLAS or a device."""

from covary.compute.dispatch import is_device_active
from covary.compute.threads import get_worker_count, split_rows

TILE_BYTES, MAX_REGISTER_BYTES = 128, 64  # The two sizes of SIMD value in compiled code.
# The size of the kernel driver's scratch, which fits the L1 cache.
TILES_PER_CHUNK, BUFFER_COUNT = 16, 5
_VALUES_PER_BATCH = 130_000
_MAX_JOINT_NEIGHBOURS, _MIN_JOINT_NEIGHBOURS_PER_ROW = 8000, 8
COVARIANCE_BLOCK_SIZE = 512


def split_row_blocks(n_rows: int, n_points: int) -> list[slice]:
    """Return slices of `n_rows` rows, sized for cross-covariances with `n_points` points."""
    if is_device_active():
        return split_rows(n_rows, max(1, 32_000_000 // n_points))
    max_rows = max(256_000 // n_points, min(n_points, 640))
    if n_rows * n_points >= 64_000:
        max_rows = min(max_rows, -(-n_rows // get_worker_count()))
    return split_rows(n_rows, max_rows)


def should_parallelize(n_rows: int) -> bool:
    """Whether exact objectives on `n_rows` run faster in parallel, despite GIL contention."""
    return n_rows >= 160


def get_groups_per_batch(n_neighbors: int) -> int:
    """Return the number of groups of `n_neighbors` neighbours to factorise in one call."""
    return 1 + _VALUES_PER_BATCH * (200 if is_device_active() else 1) // (n_neighbors + 1) ** 2


def split_neighbour_blocks(n_rows: int, n_neighbors: int) -> list[slice]:
    """Return slices of `n_rows` rows, sized for prediction from `n_neighbors` neighbours each."""
    if is_device_active():
        return split_rows(n_rows, get_groups_per_batch(n_neighbors))
    return split_rows(n_rows, 512 if n_rows > 4096 and n_neighbors <= 120 else 64)


def get_filter_chunk_size(n_states: int) -> int:
    """Return the number of rows between the checkpoints of a Kalman filter with `n_states`."""
    return min(max(600_000 // n_states**2, 128), 16_384)


def should_apply_factors_separately(n_rows: int, n_points: int) -> bool:
    """Whether to apply the m × m factors separately, for m = `n_points`.

    That costs 6m² per row. Combining them first costs 3m³, and then 4m² per row.
    """
    return n_rows < 0.8 * n_points


def should_defer_whitening(n_rows: int, n_points: int) -> bool:
    """Whether saving m² per row outweighs two more m × m products, for m = `n_points`."""
    return n_rows >= 8 * n_points


def get_max_joint_neighbours(n_rows: int, n_unique_inputs: int) -> int:
    """Return the neighbour limit per row of a covariance, which costs their total squared."""
    if n_unique_inputs <= _MAX_JOINT_NEIGHBOURS:
        return _MAX_JOINT_NEIGHBOURS
    return max(_MIN_JOINT_NEIGHBOURS_PER_ROW, _MAX_JOINT_NEIGHBOURS // n_rows)


def should_rebuild_index(n_rows: int, n_indexed: int) -> bool:
    """Whether to rebuild one tree over `n_rows`, rather than add one for the new rows."""
    return n_rows > 1.1 * n_indexed


def get_draws_per_batch(n_rows: int) -> int:
    """Return the number of functions to sample per batch at `n_rows` inputs."""
    return max(1, 4_000_000 // n_rows)
