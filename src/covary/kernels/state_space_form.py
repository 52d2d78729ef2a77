"""The state-space form of a kernel on one input.

For times s ≤ t and τ = t − s, such a kernel is a sum of components,

    later(t) · earlier(s) · polynomial(τ) · exp(−rate τ) · cos(frequency τ).

Sums and products of these are again of this form. The last axis of each array holds a value, and
then its derivative in each of the kernel's parameters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covary.compute import Array

Envelope = tuple[Callable[[Array], Any], Callable[[Array], Any]]
MAX_COMPONENTS = 250


class NoStateSpaceError(ValueError):
    """A kernel has no state-space form, or its form exceeds `MAX_COMPONENTS`."""


@dataclass(frozen=True)
class StateSpaceForm:
    """Each array's first axis indexes components. `envelopes` are (later, earlier) factors."""

    polynomial: Array
    rate: Array
    frequency: Array
    envelopes: Sequence[tuple[Envelope, ...]]

    def __len__(self) -> int:
        return len(self.rate)

    @classmethod
    def of(
        cls, polynomial: Any, rate: Any = 0.0, frequency: Any = 0.0, envelopes: Any = None
    ) -> StateSpaceForm:
        """`polynomial` is (components, coefficients, 1 + parameters); the others broadcast."""
        polynomial = np.asarray(polynomial, dtype=float)
        zero = 0 * polynomial[:, 0]
        return cls(polynomial, zero + rate, zero + frequency, envelopes or [()] * len(zero))

    def _align_with(
        self, other: StateSpaceForm, size: int
    ) -> tuple[StateSpaceForm, StateSpaceForm]:
        """Pad both forms to their combined parameters, and to `size` polynomial coefficients."""
        self_count, other_count = self.rate.shape[1] - 1, other.rate.shape[1] - 1

        def pad_form(form: StateSpaceForm, indices: list[int]) -> StateSpaceForm:
            embedding = np.eye(1 + self_count + other_count)[indices]
            polynomial = np.zeros((len(form), size, 1 + self_count + other_count))
            polynomial[:, : form.polynomial.shape[1]] = form.polynomial @ embedding
            return StateSpaceForm(
                polynomial, form.rate @ embedding, form.frequency @ embedding, form.envelopes
            )

        other_indices = [0, *range(1 + self_count, 1 + self_count + other_count)]
        return pad_form(self, list(range(1 + self_count))), pad_form(other, other_indices)

    def _concatenate_components(self, other: StateSpaceForm) -> StateSpaceForm:
        check_component_count(len(self) + len(other))
        return StateSpaceForm(
            np.concatenate([self.polynomial, other.polynomial]),
            np.concatenate([self.rate, other.rate]),
            np.concatenate([self.frequency, other.frequency]),
            [*self.envelopes, *other.envelopes],
        )

    def __add__(self, other: StateSpaceForm) -> StateSpaceForm:
        return StateSpaceForm._concatenate_components(
            *self._align_with(other, max(self.polynomial.shape[1], other.polynomial.shape[1]))
        )

    def __mul__(self, other: StateSpaceForm) -> StateSpaceForm:
        check_component_count(len(self) * len(other))
        size = self.polynomial.shape[1] + other.polynomial.shape[1] - 1
        a, b = self._align_with(other, size)
        i, j = np.divmod(np.arange(len(a) * len(b)), len(b))
        polynomial = np.zeros((len(i), *a.polynomial.shape[1:]))
        for power in range(self.polynomial.shape[1]):
            left, right = a.polynomial[i, power, None], b.polynomial[j, : size - power]
            polynomial[:, power:] += left[..., :1] * right
            polynomial[:, power:, 1:] += left[..., 1:] * right[..., :1]
        # cos a · cos b = (cos(a + b) + cos(a − b)) / 2
        oscillating = np.flatnonzero(a.frequency[i, 0] * b.frequency[j, 0])
        polynomial[oscillating] /= 2
        envelopes = [a.envelopes[m] + b.envelopes[n] for m, n in zip(i, j, strict=True)]
        sums = StateSpaceForm(
            polynomial, a.rate[i] + b.rate[j], a.frequency[i] + b.frequency[j], envelopes
        )
        differences = (a.frequency[i] - b.frequency[j])[oscillating]
        return sums._concatenate_components(
            replace(sums.select_components(oscillating), frequency=differences)
        )

    def select_components(self, indices: Array) -> StateSpaceForm:
        envelopes = [self.envelopes[i] for i in indices]
        return StateSpaceForm(
            self.polynomial[indices], self.rate[indices], self.frequency[indices], envelopes
        )


def check_component_count(count: float) -> None:
    if count > MAX_COMPONENTS:
        raise NoStateSpaceError(
            f"this kernel's state-space form has over {MAX_COMPONENTS} terms; give Periodic a "
            "longer lengthscale, raise StateSpace's tolerance, or use another method"
        )


def build_cosine_form(
    weights: Array, grad_weights: Array, period: float, orders: Array, variance: float
) -> StateSpaceForm:
    """Σ variance · weight · cos(2π order τ / period), with parameters (shape, period, variance)."""
    zero, frequency = 0 * weights, 2 * np.pi * orders / period
    polynomial = np.column_stack([variance * weights, variance * grad_weights, zero, weights])
    return StateSpaceForm.of(
        polynomial[:, None], 0.0, np.column_stack([frequency, zero, -frequency / period, zero])
    )
