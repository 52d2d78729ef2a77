"""The variables of an experiment. A run holds one code for each: a number, or a choice's place."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from covary.compute import Array

USUAL_SIZES = "zero, or from 1e-70 to 1e70 in size"
_FORMS = 'write it as { min = 0, max = 1 }, with an optional step or log, or as ["a", "b"]'


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`: any, or every `step`, or only the `listed` ones.

    Without a step, values are written to about `digits` digits of the range.
    """

    name: str
    low: float
    high: float
    step: float | None = None
    log: bool = False
    listed: tuple[float, ...] = ()
    digits: int = 6
    width = 1

    @property
    def count(self) -> float:
        steps = math.floor((self.high - self.low) / self.step + 1e-9) + 1 if self.step else math.inf
        return len(self.listed) or steps

    def every_code(self) -> Array:
        return self.snapped(
            np.array(self.listed)
            if self.listed
            else self.low + np.arange(self.count) * (self.step or 0)
        )

    def features(self, codes: Array) -> Array:
        """Return (runs, 1) places from 0 to 1."""
        if self.log and self.listed:  # Zero may be among them, one step below the next.
            least, second = [value for value in self.listed if value > 0][:2]
            floor = least**2 / second if self.low == 0 else 1e-3 * least
            low, high = math.log(max(self.low, floor)), math.log(self.high)
            return np.asarray((np.log(np.maximum(codes[:, None], floor)) - low) / (high - low))
        if not self.log:
            return (codes[:, None] - self.low) / (self.high - self.low or 1.0)
        if (codes <= 0).any():
            raise ValueError(f"{self.name!r} is on a log scale, so it cannot be {codes.min():g}")
        return np.asarray(np.log(codes[:, None] / self.low) / math.log(self.high / self.low))

    def codes(self, features: Array) -> Array:
        place = features[:, 0]
        if self.listed:
            places = self.features(np.array(self.listed))[:, 0]
            return np.take(self.listed, np.searchsorted((places[1:] + places[:-1]) / 2, place))
        values = (
            self.low * (self.high / self.low) ** place
            if self.log
            else self.low + place * (self.high - self.low)
        )
        return self.snapped(values)

    def from_uniform(self, uniform: Array) -> Array:
        """Turn numbers from 0 to 1 into codes, giving each step an equal share."""
        if self.listed:
            return np.take(self.listed, (uniform * self.count).astype(int))
        if self.step and not self.log:
            return self.snapped(self.low + np.floor(uniform * self.count) * self.step)
        return self.codes(uniform[:, None])

    def snapped(self, values: Array) -> Array:
        """Round to values that can be run and written down."""
        if self.listed:
            listed = np.array(self.listed)
            return np.asarray(listed[np.searchsorted((listed[1:] + listed[:-1]) / 2, values)])
        if self.step:
            places = np.clip(np.round((values - self.low) / self.step), 0, self.count - 1)
            return np.round(self.low + places * self.step, self._decimals) + 0.0
        span = self.high - self.low
        up, down = self._rounding(np.minimum(values, span)) if self.log else self._even_rounding
        rounded = np.rint(values * up / down) * down / up
        return np.asarray(np.minimum(np.maximum(rounded, self.low), self.high) + 0.0)

    def _rounding(self, size: Array | float) -> tuple[Array, Array]:
        """Return whole powers of ten, whose ratio brings the last digit kept to the units."""
        digits = self.digits - 1 - np.floor(np.log10(size))
        return 10 ** np.maximum(digits, 0), 10 ** np.maximum(-digits, 0)

    @cached_property
    def _even_rounding(self) -> tuple[Array, Array]:
        return self._rounding((self.high - self.low) / 2)

    @cached_property
    def _decimals(self) -> int:
        return max(
            0,
            *(-int(Decimal(str(n)).normalize().as_tuple().exponent) for n in (self.low, self.step)),
        )

    def holds(self, codes: Array) -> Array:
        return (
            np.isin(codes, self.listed)
            if self.listed
            else (self.low <= codes) & (codes <= self.high)
        )

    def value(self, code: float) -> float:
        whole = all(float(n).is_integer() for n in self.listed or (self.low, self.step or 0.5))
        return int(code) if whole and float(code).is_integer() else float(code)

    def read(self, values: list[Any]) -> Array:
        try:
            codes = np.array(values, dtype=float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.name!r} takes numbers ({error})") from None
        if codes.ndim != 1 or not np.isfinite(codes).all():
            raise ValueError(f"{self.name!r} needs one finite number in every run")
        # 0.1 + 0.2, or a number that a spreadsheet has rewritten, is still the step that was meant.
        near = self.snapped(np.clip(codes, self.low, self.high))
        with np.errstate(over="ignore"):
            same = np.isclose(near, codes, rtol=1e-12, atol=0) | (near.astype(np.float32) == codes)
        return np.where(same, near, codes) + 0.0


@dataclass(frozen=True)
class Choice:
    """One of some options, in no order. Others that old runs have are `dropped`, and come after."""

    name: str
    options: tuple[Any, ...]
    dropped: list[Any] = field(default_factory=list)

    @property
    def count(self) -> int:
        return len(self.options)

    @property
    def width(self) -> int:
        return self.count if self.count > 2 else 1

    def every_code(self) -> Array:
        return np.arange(self.count, dtype=float)

    def features(self, codes: Array) -> Array:
        features = np.asarray(codes[:, None] == np.arange(self.width), dtype=float)
        return features if self.count > 2 else features + 0.5 * ~self.holds(codes[:, None])

    def holds(self, codes: Array) -> Array:
        return np.asarray((codes >= 0) & (codes < self.count))

    def from_uniform(self, uniform: Array) -> Array:
        return np.asarray(np.floor(uniform * self.count))

    def value(self, code: float) -> Any:
        return (*self.options, *self.dropped)[int(code)]

    def read(self, values: list[Any]) -> Array:
        places = {_key(option): i for i, option in enumerate((*self.options, *self.dropped))}
        for value in values:
            if (key := _key(value)) not in places:
                if not key:
                    raise ValueError(f"{self.name!r} is empty in a run, and None is not a choice")
                places[key] = len(places)
                self.dropped.append(value)
        return np.array([places[_key(value)] for value in values], dtype=float)


Variable = Range | Choice


def _key(value: Any) -> str:
    """Our text output puts an apostrophe before what a spreadsheet would take for a formula."""
    key = " ".join(str(value).casefold().split()).removeprefix("'")
    if value is None or (not isinstance(value, str) and key in ("nan", "<na>")):
        return ""
    return key.removesuffix(".0") if key.removesuffix(".0").lstrip("-").isdecimal() else key


def is_of_usual_size(value: Any) -> bool:
    """Whether products of a few such numbers are safe from overflow."""
    return bool(value == 0 or 1e-70 <= abs(value) <= 1e70)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and is_of_usual_size(value)


def variable(name: str, spec: Any) -> Variable:
    """Read a line of a space: a table of min and max, a (min, max) tuple, or a list of choices."""
    if isinstance(spec, tuple) and len(spec) == 2 and all(map(_is_number, spec)):
        spec = {"min": spec[0], "max": spec[1]}
    if isinstance(spec, Mapping):
        return _range(name, spec)
    options = list(spec) if isinstance(spec, list | tuple | range | np.ndarray) else []
    if not options or not all(
        isinstance(o, str | bool | np.bool_ | None) or _is_number(o) for o in options
    ):
        raise ValueError(f"variable {name!r} is {repr(spec)[:60]}; {_FORMS}")
    if len(set(map(_key, options))) < len(options):
        raise ValueError(f"variable {name!r} lists a choice twice")
    if all(map(_is_number, options)):
        listed = tuple(sorted(map(float, options)))
        return Range(name, listed[0], listed[-1], log=_is_log_spaced(listed), listed=listed)
    return Choice(name, tuple(options))


def _is_log_spaced(listed: tuple[float, ...]) -> bool:
    """Whether values are more evenly spaced in their logarithm."""
    positive = np.array([value for value in listed if value > 0])
    if listed[0] < 0 or len(positive) < 3:
        return False
    plain, logs = (np.std(gaps) / np.mean(gaps) for gaps in np.diff([positive, np.log(positive)]))
    return bool(2 * logs < plain)


def _range(name: str, spec: Mapping[str, Any]) -> Range:
    low = spec.get("min")
    high = spec.get("max")
    step = spec.get("step")
    log = spec.get("log", False)
    if unknown := set(spec) - {"min", "max", "step", "log"}:
        problem = f"has an unknown key {unknown.pop()!r}; {_FORMS}"
    elif low is None or high is None or not (_is_number(low) and _is_number(high)):
        problem = f"needs a min and a max that are numbers, {USUAL_SIZES}; {_FORMS}"
    elif not low < high:
        problem = f"has min {low}, which is not below its max {high}"
    elif step is not None and not (_is_number(step) and (high - low) * 1e-15 < step <= high - low):
        problem = f"has step {step!r}, which must be positive and no more than max − min"
    elif not isinstance(log, bool) or (log and low <= 0):
        problem = "needs log to be true or false, and on a log scale a positive min"
    else:
        return Range(name, low, high, step, log)
    raise ValueError(f"variable {name!r} {problem}")
