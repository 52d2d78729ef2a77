"""Detection of the two columns that are spatial coordinates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from covary.compute import Array
lazy from covary.io.sheets import find_name

_LONGITUDE_PATTERN, _LATITUDE_PATTERN = "lon|long|lng|longitude", "lat|latitude"
_STANDARD_NAME_PAIRS = (_LONGITUDE_PATTERN, _LATITUDE_PATTERN), ("easting", "northing")
_MAX_LONGITUDE_SPAN = 360.0
_MIN_REGIONAL_GAP = 30.0  # Degrees of longitude without a row, below which data is global.


@dataclass(frozen=True)
class Coordinates:
    """The `names` of the east and north coordinate columns.

    Attributes
    ----------
    min_longitude : on the sphere, longitudes are wrapped to the 360 degrees above this value. It is
        in the widest interval without rows, so the longitude convention does not matter.
    is_global : whether that interval is narrower than `_MIN_REGIONAL_GAP`.
    """

    names: tuple[str, str]
    min_longitude: float | None = None
    is_global: bool = False

    @property
    def sphere(self) -> bool:
        return self.min_longitude is not None

    @classmethod
    def from_setting(
        cls, setting: Any, numeric_columns: Mapping[str, Array], names: list[str]
    ) -> Coordinates | None:
        """Resolve the `coordinates` setting. None searches `numeric_columns` for standard names."""
        pair = (
            _detect_pair(numeric_columns)
            if setting is None
            else _resolve_pair(setting, numeric_columns, names)
        )
        if not pair:
            return None
        if contains_word(_LATITUDE_PATTERN, pair[0]) and contains_word(_LONGITUDE_PATTERN, pair[1]):
            pair = pair[::-1]
        if not (
            contains_word(_LONGITUDE_PATTERN, pair[0]) and contains_word(_LATITUDE_PATTERN, pair[1])
        ):
            return cls((pair[0], pair[1]))
        lon, lat = (values[~np.isnan(values)] for values in map(numeric_columns.__getitem__, pair))
        if not (
            len(lon)
            and len(lat)
            and np.abs(lat).max() <= 90
            and np.abs(lon).max() <= 720
            and np.ptp(lon) <= _MAX_LONGITUDE_SPAN
        ):
            if setting is None:
                return None
            raise ValueError(
                f"{pair[0]!r} and {pair[1]!r} are named as longitude and latitude, but do not hold "
                "degrees, with latitudes from -90 to 90 and longitudes within 360 of each other; "
                "correct the values, or rename the columns"
            )
        sorted_longitudes = np.unique(lon % 360)
        gaps = np.diff(sorted_longitudes, append=sorted_longitudes[0] + 360)
        min_longitude = (sorted_longitudes + gaps / 2)[gaps.argmax()]
        # Shift by a multiple of 360, so that wrapping leaves the smallest longitude unchanged.
        min_longitude -= 360 * np.ceil((min_longitude - lon.min()) / 360)
        return cls((pair[0], pair[1]), float(min_longitude), bool(gaps.max() < _MIN_REGIONAL_GAP))


def wrap_longitudes(longitudes: Array, min_longitude: float) -> Array:
    return np.asarray(longitudes - 360 * np.floor((longitudes - min_longitude) / 360))


def contains_word(pattern: str, name: str) -> bool:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return any(re.fullmatch(pattern, word) for word in re.findall("[a-z]+", spaced))


def _detect_pair(numeric_columns: Mapping[str, Array]) -> list[str]:
    for pair in _STANDARD_NAME_PAIRS:
        matches = [
            [name for name in numeric_columns if re.fullmatch(pattern, name.strip(), re.I)]
            for pattern in pair
        ]
        if all(len(names) == 1 for names in matches):
            return [names[0] for names in matches]
    return []


def _resolve_pair(
    setting: Any, numeric_columns: Mapping[str, Array], names: list[str]
) -> list[str]:
    if isinstance(setting, str) or np.shape(setting) not in ((0,), (2,)):
        raise ValueError(
            f"coordinates must be two columns, such as ('lon', 'lat'), not {setting!r}"
        )
    pair = [
        names[int(key)]
        if isinstance(key, Integral) and 0 <= int(key) < len(names)
        else find_name(names, str(key))
        for key in setting
    ]
    if len(set(pair) & set(numeric_columns)) < len(pair):
        raise ValueError(f"coordinates must be two different columns, both numeric, not {pair}")
    return pair
