"""The layout of a kernel's waves in the Kalman filter's state vector."""

import numpy as np
from scipy.special import factorial

from covary.compute import Array
from covary.compute.formulas import MAX_EXPONENT
from covary.kernels.state_space_form import StateSpaceForm
lazy from covary.compute.elementwise import compute_decay


class States:
    """A wave has one state per power of τ, or two (cosine and sine) if its frequency is nonzero."""

    def __init__(self, waves: StateSpaceForm) -> None:
        self.waves = waves
        degrees = [int(np.flatnonzero(p.any(axis=1)).max(initial=0)) for p in waves.polynomial]
        table: list[tuple[int, ...]] = []
        for wave, degree in enumerate(degrees):
            for phase in (1, -1) if waves.frequency[wave, 0] else (0,):
                first = len(table)
                for power in range(degree + 1):
                    table.append((wave, power, phase, first + power + phase * (degree + 1)))
        self.wave_index, self.power, self.phase, self.partner = np.array(table).T.copy()
        self._ends = np.arange(len(table)) - self.power + np.take(degrees, self.wave_index) + 1
        self._rates, self._rate_indices = np.unique(
            waves.rate[self.wave_index, 0], return_inverse=True
        )
        self._max_time_deltas = MAX_EXPONENT / np.maximum(waves.rate[self.wave_index, 0], 1e-300)
        self._coefficients = (
            waves.polynomial[self.wave_index, self.power] * factorial(self.power)[:, None]
        )
        self._frequencies, frequency_indices = np.unique(
            waves.frequency[self.wave_index, 0], return_inverse=True
        )
        self._sinusoid_indices = 2 * frequency_indices + (self.phase < 0)
        self._envelopes = [
            (k, e) for k, wave in enumerate(self.wave_index) for e in waves.envelopes[wave]
        ]

    def __len__(self) -> int:
        return len(self.wave_index)

    def get_unrolled_shape(self, target_count: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return `kalman`'s `unrolled` argument. Its stack buffers hold at most three states."""
        return (
            ((0,) * len(self), (0,) * target_count)
            if len(self) <= 3 and target_count <= 2
            else ((), ())
        )

    def compute_factors(self, times: Array, origin: float) -> tuple[Array, Array]:
        """Return the (rows, states) factors of the later and earlier time; one row if constant."""
        if not (self._envelopes or self.phase.any()):
            return np.ones((1, len(self))), np.ones((1, len(self)))
        angles = (times - origin)[:, None] * self._frequencies
        later = np.stack([np.cos(angles), np.sin(angles)], axis=2).reshape(len(times), -1)
        later = later.take(self._sinusoid_indices, axis=1)
        earlier = later.copy()
        for state, (later_envelope, earlier_envelope) in self._envelopes:
            later[:, state] *= later_envelope(times)
            earlier[:, state] *= earlier_envelope(times)
        return later, earlier

    def compute_loadings(self, later: Array, earlier: Array) -> tuple[Array, Array]:
        """Return the semiseparable factors U and V: see `compute.kalman`."""
        return later * (self.power == 0), earlier * self._coefficients[:, 0]

    def build_transitions(self, time_deltas: Array, U: Array) -> tuple[Array, ...]:
        decays = compute_decay(self._rates[:, None] * time_deltas)
        return time_deltas, decays, self._rate_indices, self._ends, self._max_time_deltas, U

    def apply_chain_rule(self, grad_coefficient: Array, grad_exponent: Array) -> Array:
        """Return the gradient in the kernel's parameters, from the gradients for each state.

        `grad_exponent` is (2, states): the terms for the decay rates and for the frequencies.
        """
        gradient: Array = (
            grad_coefficient @ self._coefficients[:, 1:]
            - grad_exponent[0] @ self.waves.rate[self.wave_index, 1:]
            + (self.phase * grad_exponent[1]) @ self.waves.frequency[self.wave_index, 1:]
        )
        return gradient
