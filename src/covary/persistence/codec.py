"""Between objects and the trees of nodes that a model file's header holds."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
lazy from scipy import stats

from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.parts import Layout, Part
from covary.core.settings import Settings
from covary.inference.exact import ExactPosterior
from covary.inference.inducing import InducingPosterior
from covary.inference.mixture import Mixture
from covary.inference.state_space.posterior import StateSpacePosterior
from covary.inference.variational import NaturalParameters
from covary.inference.vecchia.posterior import VecchiaPosterior
from covary.inference.vecchia.regional import RegionalPosterior
from covary.persistence.schema import SCHEMA, tag_of

MOST_NESTING = 100
# What belonged to the machine that did the fit, and the value that is saved in its place.
_LOCAL = {"device": "cpu", "checkpoint": None}


class ModelFileError(ValueError):
    """A file cannot be opened as a model."""


class Encoder:
    """Collects the `arrays` and `parts` that its nodes refer to."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.parts: dict[str, Part] = {}
        self._names: dict[int, str] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return list(map(self.encode, value))
        if isinstance(value, tuple | range):
            return {"tuple": list(map(self.encode, value))}
        if isinstance(value, Mapping):
            return {"dict": self._each(value)}
        if isinstance(value, Part):
            name = self._names.setdefault(id(value), f"part{len(self.parts)}")
            self.parts[name] = value
            return {"part": name, "layout": value.layout}
        if tag := tag_of(type(value)):
            return self._record(tag, value)
        if isinstance(value, Settings):
            return {"class": type(value).__name__, "fields": self._each(value.get_params())}
        if isinstance(value, np.random.Generator | np.random.RandomState):
            return None
        if hasattr(value, "logpdf"):
            name = getattr(getattr(value, "dist", None), "name", "")
            if type(_family(name)) is not type(getattr(value, "dist", value)):
                raise ValueError(
                    f"cannot save the prior {value!r}; give one that SciPy names, such as "
                    "scipy.stats.norm(0, 1)"
                )
            return {"distribution": name, "arguments": self.encode([value.args, value.kwds])}
        if callable(value):
            return {"function": getattr(value, "__name__", "function")}
        array = np.asarray(value)
        if array.dtype == object:
            return {"objects": self.encode(array.tolist())}
        name = self._names.setdefault(id(array), f"array{len(self.arrays)}")
        self.arrays[name] = array
        return {"array": name}

    def _each(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.encode(value) for name, value in values.items()}

    def _record(self, tag: str, value: Any) -> dict[str, Any]:
        record = SCHEMA[tag]
        settings = {**(value.get_params(deep=False) if record.state else {}), **_LOCAL}
        fields = {
            key: settings[name] if name in settings else getattr(value, name)
            for key, name in record.fields.items()
        }
        state = {key: getattr(value, n) for key, n in record.state.items() if hasattr(value, n)}
        node = {"tag": tag, "fields": self._each(fields)}
        return {**node, "state": self._each(state)} if state else node


class Decoder:
    """`open_part` takes a member's name and layout."""

    def __init__(
        self,
        arrays: Mapping[str, Array],
        open_part: Callable[[str, Layout], Part],
        mean: Callable[..., Any] | None,
    ) -> None:
        self._arrays, self._open_part, self._mean = arrays, open_part, mean

    def estimator(self, node: Mapping[str, Any]) -> Any:
        estimator, names = self._decode(node, 0), SCHEMA[node["tag"]].state
        for key, value in self._each(node["state"], 0).items():
            setattr(estimator, names[key], value)
        return estimator

    def _each(self, nodes: Mapping[str, Any], depth: int) -> dict[str, Any]:
        return {name: self._decode(node, depth + 1) for name, node in nodes.items()}

    def _decode(self, node: Any, depth: int) -> Any:
        if depth > MOST_NESTING:
            raise ModelFileError(f"it is nested over {MOST_NESTING} deep")
        if not isinstance(node, list | dict):
            return node
        match node:
            case list():
                return [self._decode(entry, depth + 1) for entry in node]
            case {"tag": tag, "fields": fields}:
                record, values = SCHEMA[tag], self._each(fields, depth)
                return _checked(record.kind(**{record.fields[key]: values[key] for key in values}))
            case {"array": name}:
                return self._arrays[name]
            case {"part": name, "layout": layout}:
                return self._open_part(name, [(dtype, tuple(shape)) for dtype, shape in layout])
            case {"tuple": items}:
                return tuple(self._decode(items, depth))
            case {"objects": items}:
                return np.array(self._decode(items, depth), dtype=object)
            case {"dict": entries}:
                return self._each(entries, depth)
            case {"class": name, "fields": fields}:
                return _users_class(name)(**self._each(fields, depth))
            case {"distribution": name, "arguments": arguments}:
                positional, named = self._decode(arguments, depth)
                return _family(name)(*positional, **named)
            case {"function": name} if self._mean is None:
                raise ModelFileError(
                    f"its mean is the function {name!r}, and a model file holds no code; "
                    f"open it with covary.load(path, mean={name})"
                )
            case {"function": _}:
                return self._mean
        raise ValueError(f"unknown node with keys {list(node)[:3]}")


def _family(name: str) -> Any:
    """Return SciPy's family of continuous distributions of that name, or None."""
    family = getattr(stats, name, None)
    return family if isinstance(family, stats.rv_continuous) else None


def _descendants(kind: type) -> Iterator[type]:
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield child
        yield from _descendants(child)


def _users_class(name: str) -> type:
    """The latest definition wins, as in a notebook."""
    found = [kind for kind in _descendants(Settings) if kind.__name__ == name]
    if not (found := [kind for kind in found if not kind.__module__.startswith("covary.")]):
        raise ModelFileError(
            f"it uses your own class {name!r}, and a model file holds no code; define or import "
            "that class before loading"
        )
    return found[-1]


def _checked(record: Any) -> Any:
    """BLAS and compiled loops trust the lengths that they are given."""
    match record:
        case Dataset(X=X, y=y):
            arrays = [array for array in record.get_arrays() if array is not None]
            sound = X.ndim == y.ndim == 2 and all(len(array) == len(X) > 0 for array in arrays)
        case Mixture(members=members):
            sound = len(members) > 0 and all(isinstance(own, ExactPosterior) for own in members)
        case VecchiaPosterior(Z=np.ndarray() as Z) if Z.shape[1:] != record.data.X.shape[1:]:
            sound = False
        case RegionalPosterior() if not record.is_valid():
            sound = False
        case ExactPosterior() | StateSpacePosterior() | VecchiaPosterior():
            precisions = record.precision, getattr(record, "tree_precision", None) or "float64"
            is_known = all(name in ("float32", "float64") for name in precisions)
            sound = isinstance(record.data, Dataset) and is_known
        case NaturalParameters(precision=precision, shift=shift):
            sound = shift.ndim == 2 and precision.shape == (*shift.shape, shift.shape[1])
        case InducingPosterior():
            size = len(record.Z) + (record.gp.basis.size if record.gp.basis else 0)
            sound = record.Z.ndim == 2 and size == record.q.shift.shape[1]
        case _:
            sound = True
    if not sound:
        raise ValueError(f"the arrays of {type(record).__name__} do not match")
    return record
