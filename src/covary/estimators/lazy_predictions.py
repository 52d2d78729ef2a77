"""Predictions for Dask collections."""

import copy
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from dask.delayed import delayed

from covary import persistence
from covary.compute import Array
from covary.training.regions import find_regions

_SNAPSHOTS: weakref.WeakKeyDictionary[Any, ModelSnapshot] = weakref.WeakKeyDictionary()
_FILE_LOCK = threading.Lock()


class ModelSnapshot:
    """A model as it is now. One with regions is serialised as a path, which workers map."""

    def __init__(self, model: Any, path: Path | None = None, settings: Any = None) -> None:
        self._model, self._path, self.settings = model, path, settings

    @classmethod
    def from_model(cls, model: Any) -> ModelSnapshot:
        """The model keeps its last snapshot, so that the file outlives any graph that names it."""
        settings = {"mean": model.mean, "device": model.device}
        last = _SNAPSHOTS.get(model)
        if last and last._model.gps_ is model.gps_ and last.settings == settings:
            return last
        # A fit rebinds the attributes that it changes, so a shallow copy does not follow it.
        snapshot = cls(copy.copy(model).set_params(n_threads=1), None, settings)
        if snapshot._has_regions:
            _SNAPSHOTS[model] = snapshot
        return snapshot

    @property
    def _has_regions(self) -> bool:
        return any(find_regions(fitted.posterior) for fitted in self._model.gps_)

    def __reduce__(self) -> tuple[Any, ...]:
        with _FILE_LOCK:
            if self._path is None and self._has_regions:
                directory = tempfile.mkdtemp(prefix="covary-")
                weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
                self._model.save(path := Path(directory) / "model.covary")
                self._path = path
        return type(self), (None if self._path else self._model, self._path, self.settings)

    def get_model(self) -> Any:
        if self._model is not None:
            return self._model
        with _FILE_LOCK:
            return _load_model(self._path, **self.settings)


@lru_cache(maxsize=1)
def _load_model(path: Path, mean: Any, device: str) -> Any:
    if not path.exists():
        raise FileNotFoundError(
            f"a Dask worker cannot see the model's rows in {path}; on the client, set TMPDIR to a "
            "directory that all the machines share"
        )
    return persistence.load(path, mean=mean).set_params(n_threads=1, device=device)


def _predict_block(block: Any, snapshot: ModelSnapshot, predict: Any, meta: Any) -> Any:
    values = predict(snapshot.get_model(), block) if len(block) else meta
    if isinstance(block, np.ndarray):
        return values
    return pd.Series(values, block.index) if values.ndim == 1 else pd.DataFrame(values, block.index)


def map_predictions(model: Any, X: Any, predict: Callable[[Any, Any], Array], meta: Array) -> Any:
    """Map `predict(model, block)` over the Dask collection `X`. `meta` is its zero-row result."""
    delayed_model = delayed(snapshot := ModelSnapshot.from_model(model), traverse=False)
    function = partial(_predict_block, predict=predict, meta=meta)
    if not hasattr(X, "chunks"):
        return X.map_partitions(function, delayed_model, meta=function(X._meta, snapshot))
    chunks, dropped_axes = (X.chunks[0], *meta.shape[1:]), [1] if meta.ndim == 1 else []
    return X.rechunk({1: -1}).map_blocks(
        function, delayed_model, chunks=chunks, drop_axis=dropped_axes, meta=meta
    )


def select_columns(table: Any, index: int | list[int]) -> Any:
    """Return the column or columns `index` of a Dask array or data frame."""
    return table[:, index] if hasattr(table, "chunks") else table[index]
