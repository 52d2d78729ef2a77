"""Many GPs with the same structure, filtered as a batch.

Each is a trend with damped slopes, plus basis functions with constant or time-varying coefficients.
See `compute.batched_kalman` for the states.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array
from covary.compute.threads import get_worker_count, map_parallel
lazy from covary.compute.batched_kalman import run_batched_filter, run_batched_smoother

_WIDTH, _SLOPES = 8, slice(1, 3)
_DIFFUSE_VARIANCE = 1e7  # The prior variance of the initial level.
_MAX_TAPE_SIZE = 1 << 23


class Rows(NamedTuple):
    """Rows sorted by time.

    Attributes
    ----------
    time_deltas : the time since the previous row.
    loadings : (rows, states) array.
    y : (rows, targets) array, with any finite value in a row that is only predicted.
    noise_factors : 1, or infinity for a row that is only predicted.
    jumps : variances added to the level just before each row.
    """

    time_deltas: Array
    loadings: Array
    y: Array
    noise_factors: Array
    jumps: Array

    def select_rows(self, rows: slice) -> Rows:
        return Rows(*(np.ascontiguousarray(array[rows], dtype=float) for array in self))


class State(NamedTuple):
    """The states' covariances and means, in the filter's blocked layout."""

    covariance: Array
    mean: Array


class Smoothed(NamedTuple):
    """Leave-one-out predictions, as (members, rows, targets) and (members, rows) arrays.

    `jump` is the estimated size of a permanent level shift at each row.
    """

    mean: Array
    variance: Array
    jump: Array
    jump_variance: Array


@dataclass(frozen=True)
class Ensemble:
    """The first axis of each array except `rate_indices` indexes the members.

    Attributes
    ----------
    variances : each state's variance.
    rate_indices : each state's column in `rates`. The first rate is zero.
    walk_variance : the variance that the level gains per unit of time.
    """

    variances: Array
    rates: Array
    rate_indices: Array
    walk_variance: Array
    noise: Array

    def __len__(self) -> int:
        return len(self.noise)

    def _to_blocks(self, values: Array) -> Array:
        padded = values[np.minimum(np.arange(-(-len(self) // _WIDTH) * _WIDTH), len(self) - 1)]
        return np.ascontiguousarray(
            np.moveaxis(padded.reshape(-1, _WIDTH, *values.shape[1:]), 1, -1)
        )

    def _from_blocks(self, blocked: Array) -> Array:
        return np.moveaxis(blocked, -1, 1).reshape(-1, *blocked.shape[1:-1])[: len(self)]

    @cached_property
    def _parameters(self) -> tuple[Array, ...]:
        return tuple(
            map(self._to_blocks, (self.variances, self.rates, self.walk_variance, self.noise))
        )

    def build_initial_state(self, means: Array) -> State:
        """Return the initial state, given its (targets, states) `means`."""
        variances = self._parameters[0]
        block_count, d, _ = variances.shape
        covariance = np.zeros((block_count, d * (d + 1) // 2, _WIDTH))
        covariance[:, np.cumsum(np.arange(1, d + 1)) - 1] = variances
        covariance[:, 0] = _DIFFUSE_VARIANCE + variances[:, _SLOPES].sum(axis=1)
        covariance[:, [1, 3]] = -variances[:, _SLOPES]
        return State(covariance, np.tile(means[..., None], (block_count, 1, 1, _WIDTH)))

    def _map_blocks(self, function: Any, cost_per_block: int) -> list[Array]:
        """Map `function` over slices of the blocks, one per thread if the total cost is large."""
        block_count = len(self._parameters[0])
        thread_count = (
            min(get_worker_count(), block_count) if cost_per_block * block_count > 1_000_000 else 1
        )
        slices = [
            slice(i * block_count // thread_count, (i + 1) * block_count // thread_count)
            for i in range(thread_count)
        ]
        results = map_parallel(function, slices)
        return [
            np.concatenate(parts) if thread_count > 1 else parts[0]
            for parts in zip(*results, strict=True)
        ]

    def _run_forward(
        self, rows: Rows, state: State, *, record_tape: bool
    ) -> tuple[list[Array], State]:
        P, A = state.covariance.copy(), state.mean.copy()

        def filter_blocks(blocks: slice) -> Any:
            parameters = tuple(array[blocks] for array in self._parameters)
            return run_batched_filter(
                tuple(rows), parameters, self.rate_indices, P[blocks], A[blocks], record_tape
            )

        return self._map_blocks(filter_blocks, len(rows.time_deltas) * P.shape[1]), State(P, A)

    def filter_rows(self, rows: Rows, state: State) -> tuple[Array, Array, State]:
        """Return the one-step-ahead means and latent variances, and the final state."""
        (means, variances, _), last = self._run_forward(
            rows.select_rows(slice(None)), state, record_tape=False
        )
        return self._from_blocks(means), self._from_blocks(variances), last

    def smooth_rows(self, rows: Rows, state: State) -> Smoothed:
        """Smooth `rows`. To limit memory, store each chunk's initial state and filter it again."""
        chunk_size = max(1, _MAX_TAPE_SIZE // self._parameters[0].size)
        chunks = [
            rows.select_rows(slice(i, i + chunk_size))
            for i in range(0, len(rows.time_deltas), chunk_size)
        ]
        starts = [state]
        for chunk in chunks[:-1]:
            starts.append(self._run_forward(chunk, starts[-1], record_tape=False)[1])
        backward_state = State(*map(np.zeros_like, state))
        parts = [
            self._run_backward(chunk, start, backward_state)
            for chunk, start in zip(chunks[::-1], starts[::-1], strict=True)
        ]
        return Smoothed(
            *(
                self._from_blocks(np.concatenate(arrays[::-1], axis=1))
                for arrays in zip(*parts, strict=True)
            )
        )

    def _run_backward(self, rows: Rows, start: State, backward_state: State) -> tuple[Array, ...]:
        (means, variances, tape), _ = self._run_forward(rows, start, record_tape=True)
        noise = self._parameters[3][:, None] * rows.noise_factors[:, None]
        innovations, precisions = rows.y[..., None] - means, 1 / (variances + noise)

        def smooth_blocks(blocks: slice) -> Any:
            filtered = innovations[blocks], precisions[blocks], tape[blocks]
            boundary = (array[blocks] for array in backward_state)
            return run_batched_smoother(
                tuple(rows), self._parameters[1][blocks], self.rate_indices, filtered, *boundary
            )

        mean_correction, variance_reduction, score, information = self._map_blocks(
            smooth_blocks, len(rows.time_deltas) * backward_state[0].shape[1]
        )
        # The leave-one-out residual of row i is αᵢ / Kᵢᵢ⁻¹, with variance 1 / Kᵢᵢ⁻¹.
        inflation = 1 + variance_reduction * precisions
        mean = rows.y[..., None] - (innovations - mean_correction) / inflation[:, :, None]
        variance = (variances - variance_reduction * (1 - variances * precisions)) / inflation
        information = np.maximum(information, 1e-100)
        return mean, np.maximum(variance, 0), score / information[:, :, None], 1 / information

    def unpack_state(self, state: State) -> tuple[Array, Array]:
        """Return the states' (members, targets, states) means, and their covariances."""
        d = len(self.rate_indices)
        covariance, (row, column) = np.empty((len(self), d, d)), np.tril_indices(d)
        covariance[:, row, column] = covariance[:, column, row] = self._from_blocks(
            state.covariance
        )
        return self._from_blocks(state.mean), covariance

    def sample_deviations(
        self, rows: Rows, state: State, members: Array, rng: np.random.Generator
    ) -> Iterator[Array]:
        """Yield, for each of the future `rows`, a zero-mean sample from each of `members`."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.unpack_state(state)[1])
        x = rng.standard_normal((len(members), len(self.rate_indices)))
        for member, factor in enumerate(
            eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None]
        ):
            x[members == member] = x[members == member] @ factor.T
        variances, rates = self.variances[members], self.rates[members][:, self.rate_indices]
        walk_variance = self.walk_variance[members] + 2 * (variances * rates)[:, _SLOPES].sum(
            axis=1
        )
        for time_delta, loadings in zip(rows.time_deltas, rows.loadings, strict=True):
            decayed_fraction = -np.expm1(-rates * time_delta)
            step_variance = variances * decayed_fraction * (2 - decayed_fraction)
            steps = np.sqrt(step_variance) * rng.standard_normal(x.shape)
            # The coefficients of the regression of state 0's increment on the slopes' increments.
            coefficients = -2 / (2 - decayed_fraction[:, _SLOPES])
            residual_variance = walk_variance * time_delta - (
                coefficients**2 * step_variance[:, _SLOPES]
            ).sum(axis=1)
            steps[:, 0] = np.sqrt(np.maximum(residual_variance, 0)) * rng.standard_normal(len(x))
            steps[:, 0] += (coefficients * steps[:, _SLOPES]).sum(axis=1)
            x = x * (1 - decayed_fraction) + steps
            yield x @ loadings + np.sqrt(self.noise[members]) * rng.standard_normal(len(x))
