"""Where runs may be chosen from: a space of variables, or a pool of rows."""

import copy
import math
import os
import tomllib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
lazy import pyarrow as pa

from covary.compute import Array
from covary.io.frames import as_sheet, is_frame
from covary.suggest.constraints import Constraint, is_comparison
from covary.suggest.outcomes import by_name
from covary.suggest.region import Region
from covary.suggest.variables import Choice, Range, Variable, variable
lazy from covary.estimators.encoding import Encoding
lazy from covary.io.cells import as_floats, levels
lazy from covary.io.sheets import Sheet

MOST_FEATURES, MOST_FILE_BYTES = 500, 1 << 20
_MOST_LISTED, _REDRAWS = 20_000, 10


class Space:
    """Runs are (runs, variables) arrays of codes, and the model sees them as features.

    Attributes
    ----------
    constraints : those that a space file lists, as text.
    region : the runs that meet the constraints on variables, if there are any.
    """

    region: Region | None = None

    def __init__(self, variables: Sequence[Variable], constraints: Sequence[str] = ()) -> None:
        self.constraints = list(constraints)
        self.variables, self.names = variables, [v.name for v in variables]
        ends = np.cumsum([0, *(v.width for v in variables)])
        if not 0 < ends[-1] <= MOST_FEATURES:
            raise ValueError(
                f"a space takes 1 to {MOST_FEATURES} variables, counting each choice of a list as "
                f"one; this has {ends[-1]:,}"
            )
        self.slices = list(map(slice, ends[:-1], ends[1:], strict=True))
        self.movable = np.repeat([isinstance(v, Range) for v in variables], np.diff(ends))

    @classmethod
    def of(cls, spec: Mapping[str, Any] | str | os.PathLike[str]) -> Space:
        if isinstance(spec, Mapping):
            listed = spec.get("constraints")
            texts = list(
                listed.values()
                if isinstance(listed, Mapping)
                else listed
                if isinstance(listed, list)
                else []
            )
            is_table = isinstance(listed, Mapping) and "min" not in listed
            if is_table or (texts and all(map(is_comparison, texts))):
                spec = {name: own for name, own in spec.items() if name != "constraints"}
            else:
                texts = []
            return cls([variable(str(name), own) for name, own in spec.items()], texts)
        if not isinstance(spec, str | os.PathLike):
            raise ValueError("space must be a dictionary of variables, or a TOML file's path")
        try:
            if Path(spec).stat().st_size > MOST_FILE_BYTES:
                raise ValueError(f"it is over {MOST_FILE_BYTES:,} bytes")
            return cls.of(tomllib.loads(Path(spec).read_text("utf-8-sig")))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"cannot read the space file {spec}: {error}") from None

    @cached_property
    def listed(self) -> Array | None:
        """Every run, if there are few enough to try them all."""
        if math.prod(v.count for v in self.variables) > _MOST_LISTED:
            return None
        grids = np.meshgrid(*(v.every_code() for v in self.variables), indexing="ij")
        return np.stack(grids, axis=-1).reshape(-1, len(grids))

    def within(self, constraints: Sequence[Constraint]) -> Space:
        """Return the space of the runs that meet some constraints."""
        if not constraints:
            return self
        space = copy.copy(self)
        space.region = Region(constraints, self.variables)
        if self.listed is None or not (met := space.region.holds(self.listed)).any():
            space.region.anchors  # noqa: B018  (or say that there are none)
        if self.listed is not None:
            if not met.any():
                raise ValueError(f"no row meets {' and '.join(space.region.texts)}")
            space.allowed = self.listed[met]
        return space

    @cached_property
    def allowed(self) -> Array | None:
        """The `listed` runs that meet the constraints."""
        return self.listed

    def holds(self, codes: Array) -> Array:
        """Whether runs lie in today's space. One that was weighed out may be slightly off."""
        inside = [v.holds(own) for v, own in zip(self.variables, codes.T, strict=True)]
        return np.all([*inside, *([self.region.holds(codes, 1e-3)] if self.region else [])], axis=0)

    def spread(self, uniform: Array, rng: np.random.Generator) -> Array:
        """Turn numbers from 0 to 1 into about as many runs."""
        codes = self.from_uniform(uniform)
        if self.region and not self.region.equal.any():  # Drawing again keeps log scales even.
            for _ in range(_REDRAWS):
                outside = ~self.region.holds(codes)
                codes[outside] = self.from_uniform(rng.random(codes[outside].shape))
        return self.region.spread(codes, rng) if self.region else codes

    def repaired(self, codes: Array, rng: np.random.Generator) -> Array:
        return self.region.repaired(codes, rng) if self.region else codes

    def features(self, codes: Array) -> Array:
        return np.hstack([v.features(own) for v, own in zip(self.variables, codes.T, strict=True)])

    def from_uniform(self, uniform: Array) -> Array:
        return np.column_stack(
            [v.from_uniform(u) for v, u in zip(self.variables, uniform.T, strict=True)]
        )

    def moved(self, codes: Array, features: Array) -> Array:
        """Return the runs with their numbers moved to the nearest that `features` can be."""
        features = np.clip(features, 0, 1)
        return np.column_stack(
            [
                v.codes(features[:, run]) if isinstance(v, Range) else own
                for v, run, own in zip(self.variables, self.slices, codes.T, strict=True)
            ]
        )

    def rows(self, codes: Array) -> list[dict[str, Any]]:
        return [
            {v.name: v.value(c) for v, c in zip(self.variables, run, strict=True)} for run in codes
        ]

    def read(self, runs: Any) -> Array:
        """Return the codes of a data frame, of dictionaries, or of rows in the variables' order."""
        if is_frame(runs):
            return self.read_sheet(as_sheet(runs))
        rows = [runs] if isinstance(runs := by_name(runs), Mapping) else list(map(by_name, runs))
        try:
            rows = [
                [row[name] for name in self.names] if isinstance(row, Mapping) else list(row)
                for row in rows
            ]
        except KeyError as error:
            raise ValueError(f"a run has no value of {error}") from None
        except TypeError:
            rows = [[]]
        if any(len(row) != len(self.names) for row in rows):
            raise ValueError(f"each run needs a value for each of {', '.join(self.names)}")
        return np.column_stack(
            [v.read([row[i] for row in rows]) for i, v in enumerate(self.variables)]
        )

    def read_sheet(self, sheet: Sheet) -> Array:
        columns = []
        for v in self.variables:
            values = sheet.typed(v.name, "number" if isinstance(v, Range) else "category")
            empty = np.asarray(values.is_null(nan_is_null=True))
            if empty.any() and None not in getattr(v, "options", ()):
                raise ValueError(f"column {v.name!r} is empty ({sheet.where(empty)}); fill it in")
            columns.append(v.read(values.to_pylist()))
        return np.column_stack(columns)


class Pool(Space):
    """The rows of a table. Columns that are empty, or that only identify rows, are just carried."""

    def __init__(self, sheet: Sheet, names: Sequence[str]) -> None:
        if not len(sheet):
            raise ValueError("the pool has no rows")
        self.sheet = sheet
        self.columns = Encoding.infer_columns(sheet, names)
        if not self.columns:
            raise ValueError("the pool's columns are all empty, or only identify rows")
        super().__init__([self._variable(column) for column in self.columns])
        self.listed = self.read_sheet(sheet)

    def holds(self, codes: Array) -> Array:
        """A run that was made need not be among the rows that are left."""
        return self.region.holds(codes, 1e-3) if self.region else np.ones(len(codes), dtype=bool)

    def _variable(self, column: Any) -> Variable:
        if column.kind == "category":
            return Choice(column.name, tuple(column.categories))
        values = self._floats(self.sheet, column)
        return Range(column.name, values.min(), values.max())

    @staticmethod
    def _floats(sheet: Sheet, column: Any) -> Array:
        return np.asarray(
            np.nan_to_num(as_floats(sheet.typed(column.name, column.kind)), nan=column.fill_value)
            + 0.0
        )

    def read_sheet(self, sheet: Sheet) -> Array:
        """A category that the pool lacks is given the code −1."""
        sheet = sheet.like(self.sheet.spellings(self.names))

        def codes(column: Any) -> Array:
            if column.kind != "category":
                return self._floats(sheet, column)
            words, index = levels(sheet.typed(column.name, "category"))
            return np.asarray(column.find_indices(words)[index], dtype=float)

        return np.column_stack([codes(column) for column in self.columns])

    def read(self, runs: Any) -> Array:
        if isinstance(runs, np.ndarray) and runs.ndim == 2:
            runs = pa.table(list(runs.T), self.sheet.names)
        elif not is_frame(runs):
            runs = pa.Table.from_pylist([runs] if isinstance(runs, Mapping) else list(runs))
        return self.read_sheet(as_sheet(runs))

    def places(self, codes: Array) -> list[int]:
        assert self.listed is not None
        return [int((self.listed == run).all(axis=1).argmax()) for run in codes]

    def rows(self, codes: Array) -> list[dict[str, Any]]:
        return list(
            self.sheet.table.rename_columns(self.sheet.names).take(self.places(codes)).to_pylist()
        )
