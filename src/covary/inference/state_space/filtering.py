"""Kalman filtering and smoothing of time-sorted rows, one chunk at a time.

Only the states at the chunk boundaries are stored, so memory is proportional to the row count,
and a prediction recomputes only the chunk that contains it.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from covary.compute import Array, kalman
from covary.compute.blocks import get_filter_chunk_size
from covary.compute.threads import map_parallel, split_rows
from covary.inference.state_space.states import States

BoundaryState = tuple[Array, Array]


class Filtered(NamedTuple):
    """A chunk after the forward pass: each row given the earlier ones."""

    transitions: tuple[Array, ...]
    earlier_factors: Array
    gain: Array
    variance: Array
    precision: Array
    mean: Array
    innovation: Array
    tape: BoundaryState


class Smoothed(NamedTuple):
    """α = (K + noise)⁻¹ y, and the diagonal of that inverse."""

    alpha: Array
    inverse_diagonal: Array


class KalmanSmoother:
    """Sorted `times`, with (rows, targets) `y` and each row's `noise` variance.

    The last `n_basis` columns of `y` are a mean's basis, H.
    """

    def __init__(
        self, states: States, times: Array, y: Array, noise: Array, n_basis: int = 0
    ) -> None:
        self.n_basis = n_basis
        self.states, self.times, self.y, self.noise = states, times, y, noise
        self.chunk_size = get_filter_chunk_size(len(states))
        self.chunks = [
            slice(i, min(i + self.chunk_size, len(times)))
            for i in range(0, len(times), self.chunk_size)
        ]

    def _create_zero_state(self, target_count: int) -> BoundaryState:
        return np.zeros((len(self.states),) * 2), np.zeros((target_count, len(self.states)))

    def _get_previous_time(self, chunk: slice) -> float:
        return float(self.times[chunk.start - 1]) if chunk.start else np.inf

    def _filter_rows(
        self,
        boundary: BoundaryState,
        previous_time: float,
        times: Array,
        y: Array,
        noise: Array,
        *,
        record_tape: bool = False,
        is_sampling: bool = False,
        state_mask: Array | None = None,
    ) -> Filtered:
        """Advance `boundary` in place. Rows with infinite noise read only `state_mask`'s states."""
        states, time_deltas = self.states, np.empty(len(times))
        time_deltas[0] = max(times[0] - previous_time, 0.0)
        np.subtract(times[1:], times[:-1], out=time_deltas[1:])
        later_factors, earlier_factors = states.compute_factors(times, self.times[-1])
        U, V = states.compute_loadings(later_factors, earlier_factors)
        if state_mask is not None:
            U, V = (np.where(np.isinf(noise)[:, None], side * state_mask, side) for side in (U, V))
        transitions = states.build_transitions(time_deltas, U)
        tape = (
            np.empty((len(y) if record_tape else 0, *boundary[0].shape)),
            np.empty((len(y) if record_tape else 0, *boundary[1].shape)),
        )
        y = np.require(y, requirements=["C", "W"])
        noise = np.require(noise, requirements=["C", "W"])
        gain, variance, precision, mean = kalman.run_filter(
            states.get_unrolled_shape(len(boundary[1])),
            transitions,
            V,
            noise,
            y,
            is_sampling,
            *boundary,
            tape,
        )
        return Filtered(
            transitions, earlier_factors, gain, variance, precision, mean, y - mean, tape
        )

    def _filter_chunk(
        self, boundary: BoundaryState, chunk: slice, *, record_tape: bool = False
    ) -> Filtered:
        rows = self.times[chunk], self.y[chunk], self.noise[chunk]
        return self._filter_rows(
            boundary, self._get_previous_time(chunk), *rows, record_tape=record_tape
        )

    def _smooth_rows(
        self, boundary: BoundaryState, filtered: Filtered
    ) -> tuple[Array, Array, Array, Array]:
        states = self.states
        result: tuple[Array, Array, Array, Array] = kalman.run_smoother(
            states.get_unrolled_shape(len(boundary[1])),
            filtered.transitions,
            states.partner,
            filtered.gain,
            filtered.precision,
            filtered.innovation,
            *boundary,
            filtered.tape,
        )
        return result

    @cached_property
    def _forward_pass(self) -> tuple[tuple[float, Array, float], list[BoundaryState]]:
        """`statistics`, and the state at the start of each chunk."""
        boundary = self._create_zero_state(self.y.shape[1])
        starts = []
        target_count = self.y.shape[1] - self.n_basis
        quadratic_form = 0.0
        products = np.zeros((self.y.shape[1], self.n_basis))
        log_determinant = 0.0
        for chunk in self.chunks:
            starts.append(_copy_state(boundary))
            filtered = self._filter_chunk(boundary, chunk)
            weighted = filtered.innovation * filtered.precision[:, None]
            quadratic_form += float(
                np.vdot(weighted[:, :target_count], filtered.innovation[:, :target_count])
            )
            products += weighted.T @ filtered.innovation[:, target_count:]
            log_determinant -= float(np.log(filtered.precision).sum())
        return (quadratic_form, products, log_determinant), starts

    @property
    def statistics(self) -> tuple[float, Array, float]:
        """With C = K + noise: yᵀC⁻¹y summed over the targets, [y, H]ᵀC⁻¹H, and log |C|."""
        return self._forward_pass[0]

    def _run_backward_pass(
        self, *, record_tape: bool
    ) -> tuple[Smoothed, list[BoundaryState], Array, Array]:
        boundary, ends = self._create_zero_state(self.y.shape[1]), []
        smoothed = Smoothed(np.empty_like(self.y), np.empty(len(self.y)))
        grad_coefficient = np.zeros(len(self.states))
        grad_exponent = np.zeros((2, len(self.states)))
        for chunk, start in zip(self.chunks[::-1], self._forward_pass[1][::-1], strict=True):
            ends.append(_copy_state(boundary))
            filtered = self._filter_chunk(_copy_state(start), chunk, record_tape=record_tape)
            mean_correction, variance_reduction, grad_V, chunk_grad_exponent = self._smooth_rows(
                boundary, filtered
            )
            smoothed.alpha[chunk] = (filtered.innovation - mean_correction) * filtered.precision[
                :, None
            ]
            smoothed.inverse_diagonal[chunk] = (
                filtered.precision + variance_reduction * filtered.precision**2
            )
            if record_tape:
                grad_coefficient += np.einsum("ik,ik->k", grad_V, filtered.earlier_factors)
                grad_exponent += chunk_grad_exponent
        return smoothed, ends[::-1], grad_coefficient, grad_exponent

    def compute_gradient(self) -> tuple[Array, Array]:
        """Return log likelihood gradients in the kernel parameters and noise variances."""
        (alpha, inverse_diagonal), _, grad_coefficient, grad_exponent = self._run_backward_pass(
            record_tape=True
        )
        grad_noise = 0.5 * (np.einsum("it,it->i", alpha, alpha) - alpha.shape[1] * inverse_diagonal)
        return self.states.apply_chain_rule(grad_coefficient, grad_exponent), grad_noise

    @cached_property
    def smoothed(self) -> tuple[Smoothed, list[BoundaryState]]:
        return self._run_backward_pass(record_tape=False)[:2]

    def predict(self, times: Array, state_mask: Array | None = None) -> tuple[Array, Array]:
        """Return the (rows, targets) mean and (rows,) variance of the states in `state_mask`."""
        order, last = np.argsort(times, kind="stable"), len(self.chunks) - 1
        sorted_times = times[order]
        offsets = [
            0,
            *np.searchsorted(
                sorted_times, self.times[self.chunk_size - 1 :: self.chunk_size][:last], "right"
            ),
            len(times),
        ]
        groups = [
            (int(i), slice(offsets[i] + part.start, offsets[i] + part.stop))
            for i in np.flatnonzero(np.diff(offsets))
            for part in split_rows(offsets[i + 1] - offsets[i], 4 * self.chunk_size)
        ]
        starts, ends = self._forward_pass[1], self.smoothed[1] if groups[0][0] < last else []
        mean, variance = np.empty((len(times), self.y.shape[1])), np.empty(len(times))

        def predict_group(group: tuple[int, slice]) -> None:
            chunk, new_times = self.chunks[group[0]], sorted_times[group[1]]
            indices = np.searchsorted(self.times[chunk], new_times)
            insertions = (self.times, new_times), (self.y, 0.0), (self.noise, np.inf)
            rows = [np.insert(array[chunk], indices, added, axis=0) for array, added in insertions]
            filtered = self._filter_rows(
                _copy_state(starts[group[0]]),
                self._get_previous_time(chunk),
                *rows,
                state_mask=state_mask,
            )
            end = (
                _copy_state(ends[group[0]])
                if group[0] < last
                else self._create_zero_state(self.y.shape[1])
            )
            mean_correction, variance_reduction, *_ = self._smooth_rows(end, filtered)
            indices += np.arange(len(indices))
            mean[order[group[1]]] = filtered.mean[indices] + mean_correction[indices]
            variance[order[group[1]]] = filtered.variance[indices] - variance_reduction[indices]

        map_parallel(predict_group, groups)
        return mean, variance

    def sample_prior(self) -> Array:
        """Return samples from the prior, including noise. `y` must be white noise."""
        boundary = self._create_zero_state(self.y.shape[1])
        chunk_arguments = (
            (self._get_previous_time(chunk), self.times[chunk], self.y[chunk], self.noise[chunk])
            for chunk in self.chunks
        )
        return np.concatenate(
            [
                self._filter_rows(boundary, *arguments, is_sampling=True).mean
                for arguments in chunk_arguments
            ]
        )

    def iter_whitened(
        self, get_rows: Callable[[slice], Array], column_count: int
    ) -> Iterator[Array]:
        """Yield L⁻¹ M chunk by chunk, where `get_rows` returns a slice of the rows of M."""
        boundary = self._create_zero_state(column_count)
        for chunk in self.chunks:
            filtered = self._filter_rows(
                boundary,
                self._get_previous_time(chunk),
                self.times[chunk],
                get_rows(chunk),
                self.noise[chunk],
            )
            yield filtered.innovation * np.sqrt(filtered.precision)[:, None]


def _copy_state(boundary: BoundaryState) -> BoundaryState:
    return boundary[0].copy(), boundary[1].copy()
