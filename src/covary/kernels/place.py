"""A kernel on two spatial coordinates, planar or geographic."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import numpy as np

from covary.compute import Array, formulas
from covary.compute.plan.builder import (
    ONE,
    PlanBuilder,
)
from covary.core.parameters import Parametrised, Scales, Typical
from covary.kernels.periodogram import PeriodFinder
from covary.kernels.warped import InputMap

EARTH_RADIUS_KM = 6371.0088
# Unit vectors whose mean has a larger norm than this share one tangent plane.
_MIN_REGIONAL_NORM = 0.7


def to_unit_vectors(degrees: Array) -> Array:
    """Convert (2, points) longitudes and latitudes in degrees to (3, points) unit vectors."""
    lon, lat = np.radians(degrees)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def _add_unit_vector(builder: PlanBuilder, degrees: Array) -> Array:
    """Return the slots of `to_unit_vectors`, as sums of sinusoids: plans cannot multiply slots."""
    angles, vector = builder.add_slots(3), builder.add_slots(3)  # lat + lon, lat − lon and lat.
    radians = ONE.multiply_scale(np.radians([1, 1, -1, 1, 1]))
    builder.add_map(
        formulas.map_affine, degrees[[0, 1, 0, 1, 1]], radians, targets=angles[[0, 0, 1, 1, 2]]
    )
    builder.add_map(
        formulas.map_cosine, angles[:2], ONE.multiply_scale(0.5), targets=vector[[0, 0]]
    )
    amplitudes = ONE.multiply_scale(np.array([0.5, -0.5, 1.0]))
    builder.add_map(formulas.map_sine, angles, amplitudes, targets=vector[[1, 1, 2]])
    return vector


def _compute_tangent_basis(degrees: Array) -> Array:
    lon, lat = np.radians(degrees)
    east = [-np.sin(lon), np.cos(lon), 0 * lon]
    return np.array([east, [-np.sin(lat) * np.cos(lon), -np.sin(lat) * np.sin(lon), np.cos(lat)]])


class Place(InputMap):
    """Evaluates `kernel` on the coordinates in two `columns`, with one lengthscale for both.

    Parameters
    ----------
    sphere : bool
        The columns are longitude and latitude, in degrees. Distance is then the chord, in km.
    anisotropy : two numbers, optional
        Offsets east and north are multiplied by the matrix exponential of [[a, b], [b, −a]].
        For an isotropic kernel, pass `anisotropy=0, fixed="anisotropy"`.
    centre : two numbers, optional
        The origin of the east and north axes; by default the centre of the training rows. Global
        data has none, and a then scales equatorial distance relative to that along the polar axis.
    """

    learnable = ("anisotropy",)
    per_column = ("anisotropy",)
    domains: ClassVar = {"anisotropy": (-math.inf, math.inf)}
    _: KW_ONLY
    sphere: bool = False
    anisotropy: Any = None
    centre: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(term.columns is not None for term in self.kernel.get_terms()):
            raise ValueError("Place: set columns on Place, not on its inner kernel")

    def get_parameter_size(self, n_columns: int) -> int:
        if n_columns != 2:
            raise ValueError(
                f"Place requires two columns, not {n_columns}; select them with columns"
            )
        return 2

    def replace_parameters(self, changes: Iterator[dict[str, Any]]) -> Self:
        map_changes = next(changes)
        kernel_changes = ({n: v for n, v in change.items() if n != "columns"} for change in changes)
        return self.replace(**map_changes, kernel=self.kernel.replace_parameters(kernel_changes))

    def estimate_settings(self, X: Array, period_finder: PeriodFinder) -> dict[str, Any]:
        if self.centre is not None:
            return {}
        if not self.sphere:
            return {"centre": np.median(X[:, self.selection], axis=0)}
        x, y, z = mean_vector = to_unit_vectors(X.T[self.selection]).mean(axis=1)
        centre = np.degrees([math.atan2(y, x), math.atan2(z, math.hypot(x, y))])
        return {"centre": centre} if np.linalg.norm(mean_vector) > _MIN_REGIONAL_NORM else {}

    def _compute_matrix(self, anisotropy: Array) -> tuple[Array, Array]:
        """Return the flattened matrix that maps offsets to coordinates, and its Jacobian."""
        values = np.asarray(anisotropy)
        a, b = np.broadcast_to(values, 2)
        if self.sphere and self.centre is None:
            matrix = np.diag(EARTH_RADIUS_KM * np.exp([a, a, -a]))
            derivatives = np.stack([matrix * [1, 1, -1], 0 * matrix])
        else:
            norm, generators = math.hypot(a, b), np.array([[[1, 0], [0, -1]], [[0, 1], [1, 0]]])
            exponent = np.tensordot([a, b], generators, 1)
            sinhc = math.sinh(norm) / norm if norm else 1.0
            matrix = math.cosh(norm) * np.eye(2) + sinhc * exponent
            # sinhc′(norm) / norm suffers cancellation near zero, where its limit is 1/3.
            curvature = (math.cosh(norm) - sinhc) / norm**2 if norm > 1e-4 else 1 / 3
            derivatives = np.multiply.outer([a, b], sinhc * np.eye(2) + curvature * exponent)
            derivatives += sinhc * generators
            if self.sphere:
                centre = np.asarray(self.centre, dtype=float)
                tangents = EARTH_RADIUS_KM * _compute_tangent_basis(centre)
                matrix = np.vstack([matrix @ tangents, EARTH_RADIUS_KM * to_unit_vectors(centre)])
                derivatives = np.pad(derivatives @ tangents, ((0, 0), (0, 1), (0, 0)))
        jacobian = derivatives.reshape(2, -1).T
        return matrix.ravel(), jacobian if values.size == 2 else jacobian.sum(axis=1, keepdims=True)

    @property
    def _anisotropy(self) -> Array:
        return np.broadcast_to(self.anisotropy, 2).astype(float)

    def add_inputs(self, builder: PlanBuilder, inputs: Array) -> Array:
        sources, dimension = inputs[self.selection], 3 if self.sphere else 2
        anisotropy = self.declare_parameters(builder)["anisotropy"]
        matrix = builder.derive_values(self._compute_matrix, anisotropy, dimension**2)
        centre = (
            np.zeros(dimension) if self.centre is None else np.asarray(self.centre, dtype=float)
        )
        if self.sphere:
            sources = _add_unit_vector(builder, sources)
            centre = centre if self.centre is None else to_unit_vectors(centre)
        (row, column), coordinates = (
            np.divmod(np.arange(dimension**2), dimension),
            builder.add_slots(dimension),
        )
        builder.add_map(
            formulas.map_affine, sources[column], matrix, [centre[column]], targets=coordinates[row]
        )
        return coordinates

    def _compute_distance_std(self, std: Array) -> Array:
        """Return the selected columns' `std` as distances, in km if `sphere` is set."""
        selected_std: Array = std[self.selection]
        if not self.sphere:
            return selected_std
        latitude = 0.0 if self.centre is None else math.radians(self.centre[1])
        return np.asarray(
            EARTH_RADIUS_KM * np.minimum(np.radians(selected_std) * [math.cos(latitude), 1], 1)
        )

    def iter_leaves(self, scales: Scales) -> Iterator[tuple[Parametrised, Scales]]:
        yield self, scales
        std = np.full(
            2 + self.sphere, math.sqrt(np.mean(self._compute_distance_std(scales.std) ** 2))
        )
        yield from self.kernel.iter_leaves(
            dataclasses.replace(scales, std=std, rms=std, isotropic=True)
        )

    def compute_relevance(self, std: Array) -> Array:
        relevance = np.zeros(len(std))
        kernel_relevance = self.kernel.compute_relevance(np.ones(2 + self.sphere)).max()
        relevance[self.selection] = kernel_relevance * self._compute_distance_std(std)
        return relevance

    def typical(self, scales: Scales) -> dict[str, Typical]:
        return {"anisotropy": Typical(np.zeros(2), prior_std=0.4, unit=1.0)}

    def ranges(self) -> tuple[float, float, float]:
        """Return the longest and the shortest distance at which correlation has fallen to 0.05.

        Also return the bearing of the longest, in degrees clockwise from north.
        """
        distances = np.append(0.0, np.geomspace(1e-9, 1e12, 4000))
        points = np.outer(distances, np.eye(1, 2 + self.sphere))
        values = self.kernel(points, points[:1])[:, 0]
        effective_range = np.append(distances[values < 0.05 * values[0]], np.inf)[0]
        a, b = self._anisotropy * [1, not (self.sphere and self.centre is None)]
        norm = math.hypot(a, b)
        return (
            effective_range * math.exp(norm),
            effective_range / math.exp(norm),
            -math.degrees(math.atan2(b, a)) / 2 % 180,
        )
