"""A regressor's joint posterior draws, and regional averages of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from covary.compute import Array
from covary.compute.factor import transform_white_noise
from covary.compute.memory import require_memory
from covary.core.dataset import validate_row_values
from covary.inference.state_space.posterior import StateSpacePosterior
from covary.model.outputs import Deviations, Outputs

# Above this size, function draws need less time and memory than a dense covariance.
_MAX_JOINT_VALUES = 5000
_VALUES_PER_BLOCK = 1_000_000


def require_draw_memory(n_rows: int, count: int, n_outputs: int = 1) -> None:
    description = f"{count:,} draws of {n_rows:,} rows"
    require_memory(
        16.0 * count * n_rows * n_outputs, description, "use fewer rows or a smaller n_samples"
    )


def to_target_units(
    outputs: Outputs,
    X: Array,
    exposure: Array | None,
    deviations: Array,
    latent: bool,
    rng: np.random.Generator,
) -> Array:
    """Convert (n_outputs, count, n_rows) `deviations` to (n_rows, n_outputs, count) draws."""
    noises: Any = [None] * len(deviations)
    if outputs.is_correlated and not latent:
        white_noise = rng.standard_normal((len(deviations), deviations[0].size))
        noises = transform_white_noise(outputs.compute_noise_correlation(), white_noise).reshape(
            deviations.shape
        )
    per_output = zip(outputs.gps, deviations, noises, strict=True)
    return np.stack(
        [
            fitted.predict_distribution(X, exposure).transform_draws(deviation, latent, rng, noise)
            for fitted, deviation, noise in per_output
        ],
        axis=1,
    )


def iter_draw_blocks(
    outputs: Outputs,
    functions: Deviations,
    count: int,
    X: Array,
    exposure: Array | None,
    latent: bool,
    rng: np.random.Generator,
) -> Iterator[tuple[slice, Array]]:
    block_rows = max(1, _VALUES_PER_BLOCK // (max(count, 100) * len(outputs.gps)))
    for rows in (slice(start, start + block_rows) for start in range(0, len(X), block_rows)):
        block_exposure = None if exposure is None else exposure[rows]
        yield (
            rows,
            to_target_units(outputs, X[rows], block_exposure, functions(X[rows]), latent, rng),
        )


def _gather_blocks(blocks: Iterator[tuple[slice, Array]], shape: tuple[int, int, int]) -> Array:
    require_draw_memory(shape[0], shape[2], shape[1])
    values = np.empty(shape)
    for rows, block in blocks:
        values[rows] = block
    return values


def sample_joint(
    outputs: Outputs,
    X: Array,
    exposure: Array | None,
    count: int,
    latent: bool,
    rng: np.random.Generator,
) -> Array:
    """Return joint posterior draws, with shape (n_rows, n_outputs, count)."""
    require_draw_memory(len(X), count, len(outputs.gps))
    size = len(X) * (len(outputs.parts) if outputs.is_joint else 1)
    if size <= _MAX_JOINT_VALUES or isinstance(outputs.parts[0].posterior, StateSpacePosterior):
        return to_target_units(
            outputs, X, exposure, outputs.sample_deviations(X, count, rng), latent, rng
        )
    blocks = iter_draw_blocks(
        outputs, outputs.sample_functions(count, rng), count, X, exposure, latent, rng
    )
    return _gather_blocks(blocks, (len(X), len(outputs.gps), count))


class SampledFunctions:
    """Functions drawn from a posterior. A call with `X` returns (rows, n_samples) values.

    With several targets the shape is (rows, targets, n_samples). A later fit does not change them.
    """

    def __init__(
        self, model: Any, outputs: Outputs, flat: bool, count: int, rng: np.random.Generator
    ) -> None:
        self._model = model
        self._outputs = outputs
        self._flat = flat
        self.n_samples = count
        self._rng = rng
        require_draw_memory(4096 + model.n_rows_ * model.keeps_rows_, count, len(outputs.parts))
        with model.computing():
            self._functions = outputs.sample_functions(count, rng)

    def _iter_blocks(self, X: Array) -> Iterator[tuple[slice, Array]]:
        return iter_draw_blocks(
            self._outputs, self._functions, self.n_samples, X, None, True, self._rng
        )

    def __call__(self, X: Any) -> Array:
        values = self.evaluate_encoded(self._model.encode(X))
        return values[:, 0] if self._flat else values

    def evaluate_encoded(self, inputs: Array) -> Array:
        """Return the (n_rows, n_targets, n_samples) values at the encoded rows `inputs`."""
        with self._model.computing():
            return _gather_blocks(
                self._iter_blocks(inputs), (len(inputs), len(self._outputs.gps), self.n_samples)
            )

    def compute_averages(self, inputs: Array, region: Array, weights: Array) -> Array:
        """Return (n_regions, n_outputs, n_samples) weighted sums over `inputs`, block by block."""
        require_draw_memory(int(region.max()) + 1, self.n_samples, len(self._outputs.gps))
        totals = np.zeros((region.max() + 1, len(self._outputs.gps), self.n_samples))
        for rows, values in self._iter_blocks(inputs):
            np.add.at(totals, region[rows], values * weights[rows, None, None])
        return totals


def parse_regions(by: Any, weights: Any, n_rows: int) -> tuple[Array, Array, Array]:
    """Return the region names, each row's region index, and `weights` normalized per region."""
    labels = np.zeros(n_rows) if by is None else np.asarray(by)
    if labels.shape != (n_rows,) or any(
        label is None or label != label for label in set(labels.tolist())
    ):
        raise ValueError(f"by must name a region for each of the {n_rows:,} rows")
    names, region = np.unique(labels, return_inverse=True)
    areas = validate_row_values("weights", 1.0 if weights is None else weights, n_rows)
    if not (totals := np.bincount(region, areas)).all():
        raise ValueError("weights must not all be zero in any region")
    return names, region, areas / totals[region]
