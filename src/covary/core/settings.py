"""The base of kernels, likelihoods and methods: named settings that scikit-learn can clone."""

import dataclasses
from numbers import Integral, Real
from typing import Any, Self, dataclass_transform

import numpy as np


@dataclass_transform()
@dataclasses.dataclass(repr=False, eq=False)
class Settings:
    """A subclass lists its settings as annotated class attributes, as a dataclass does."""

    _is_read_only = False

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, repr=False, eq=False)

    def __post_init__(self) -> None:
        """Check the settings."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the settings by name, so that a grid search can vary `kernel__nu`."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def set_params(self, **changes: Any) -> Self:
        """Change settings in place, as scikit-learn does to its own copy."""
        checked = dataclasses.replace(self, **changes)
        for name in changes:
            setattr(self, name, getattr(checked, name))
        return self

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed, without checking them again."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes, _is_read_only=False)
        return copy

    def to_read_only(self) -> Self:
        """Return an immutable copy, because changes would not affect a fitted model."""
        copy = self.replace(**{name: _freeze_value(v) for name, v in self.get_params().items()})
        copy._is_read_only = True
        return copy

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_read_only:
            raise AttributeError(
                f"this {type(self).__name__} belongs to a fitted model, so {name} cannot be set; "
                f"fit a new model with .replace({name}=...)"
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        arguments = (
            f"{field.name}={_format_value(value)}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) is not field.default
            and repr(value) != repr(field.default)
        )
        return f"{type(self).__name__}({', '.join(arguments)})"


def _freeze_value(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.copy()
        value.flags.writeable = False
    elif isinstance(value, list | dict):
        return list(map(_freeze_value, value)) if isinstance(value, list) else dict(value)
    return value.to_read_only() if isinstance(value, Settings) else value


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.ndim == 1 and value.size <= 32:
            return f"[{', '.join(f'{entry:.4g}' for entry in value)}]"
        return f"<{' × '.join(map(str, value.shape))} array>"
    if isinstance(value, list) and len(value) > 32:
        return f"<list of {len(value)}>"
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{name!r}: {_format_value(entry)}" for name, entry in value.items())
            + "}"
        )
    if hasattr(value, "kwds"):  # A frozen SciPy distribution, whose repr is a memory address.
        arguments = [
            *map(_format_value, value.args),
            *(f"{k}={_format_value(v)}" for k, v in value.kwds.items()),
        ]
        return f"{value.dist.name}({', '.join(arguments)})"
    return f"{value:.4g}" if isinstance(value, float) else repr(value)


def check_count(name: str, value: Any) -> None:
    """Raise ValueError unless `value` is None or an integer of at least 1."""
    if value is not None and (not isinstance(value, Integral) or int(value) < 1):
        raise ValueError(f"{name} must be an integer of at least 1, not {value!r}")


def check_range(name: str, value: Any, low: float, high: float = np.inf, ends: str = "[)") -> None:
    """Raise ValueError unless `value` is in an interval; `ends` gives its two brackets."""
    number = float(value) if isinstance(value, Real) else np.nan
    is_closed_endpoint = (number == low and ends[0] == "[") or (number == high and ends[1] == "]")
    if not (low < number < high or is_closed_endpoint):
        raise ValueError(f"{name} must be in {ends[0]}{low:g}, {high:g}{ends[1]}, not {value!r}")


def check_choice(name: str, value: Any, choices: Any) -> None:
    """Raise ValueError unless `value` is one of `choices`."""
    if not isinstance(value, str | Real | np.bool_) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
