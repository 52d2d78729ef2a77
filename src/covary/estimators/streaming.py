"""Which inputs are read lazily, and which of those are streamed."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from covary.auto.config import resolve_method
from covary.compute.memory import get_available_bytes
from covary.inference.inducing import InducingMethod
from covary.io.frames import is_dask
from covary.io.schema import Schema
lazy from covary.io.files import Files
lazy from covary.io.sources import Source, source_of

_BYTES_PER_CELL, _MIN_STREAMING_CELLS = 150, 20_000_000
# Past these rows the default model learns from clusters anyway, and regions save memory.
_MIN_REGIONAL_ROWS = 1_000_000


def is_lazy(X: Any) -> bool:
    """Whether X is a path, a function, a Dask collection or a source. This imports nothing."""
    return (
        isinstance(X, str | os.PathLike) or callable(X) or hasattr(type(X), "survey") or is_dask(X)
    )


def should_stream(files: Files, method: Any, *, is_default: bool) -> bool:
    """Whether to stream `files`: if they exceed memory, or are large and streaming loses nothing.

    `is_default` is true for the default model with independent outputs. A stream takes its formats
    from the first rows and its categories from a sample, so only typed numbers lose nothing.
    """
    if isinstance(resolve_method(method), InducingMethod):
        return files.n_cells > _MIN_STREAMING_CELLS
    if is_default and files.parquet_row_count > _MIN_REGIONAL_ROWS and files.has_only_numbers:
        return True
    return _BYTES_PER_CELL * files.n_cells > get_available_bytes()


def open_source(
    X: Any,
    y: Any,
    by_row: Mapping[str, Any],
    method: Any,
    schema: Schema,
    *,
    classifies: bool,
    is_default: bool = False,
) -> Source:
    stream_predicate = partial(should_stream, method=method, is_default=is_default)
    return (
        X
        if isinstance(X, Source)
        else source_of(X, y, by_row, stream_predicate, schema, classifies=classifies)
    )
