"""`covary map`."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
lazy from matplotlib.figure import Figure

from covary.cli.outputs import tell
from covary.compute import Array
from covary.core.archive import open_atomically, restrict_permissions
from covary.inspection import maps
from covary.io.writing import check_outputs, check_writable, with_columns, write_blocks
from covary.persistence import load
lazy from covary.plots.canvas import plain
lazy from covary.plots.maps import draw_cells

_PICTURES = ".png", ".svg", ".pdf"
_MOST_PANELS = 24


def run_map(model: Path, output: Path, cells: int, draws: int, level: float) -> None:
    if not (pictured := output.suffix.lower() in _PICTURES):
        try:
            check_writable(output)
        except ValueError as error:
            raise ValueError(f"{error}; or for a picture, in {', '.join(_PICTURES)}") from None
    check_outputs([output], [model])
    if not hasattr(estimator := load(model), "encoding_"):
        raise ValueError(f"{model} holds a {type(estimator).__name__}, which has no map")
    if draws and hasattr(estimator, "classes_"):
        raise ValueError("--draws goes with a numeric target, not with a classifier")
    if pictured and (count := len(estimator.gps_) * (3 + draws)) > _MOST_PANELS:
        raise ValueError(f"a picture takes {_MOST_PANELS} maps, not {count:,}; write a table")
    grid = maps.cells(estimator, cells)
    if sum(bool(column.inputs) for column in estimator.columns_) > 2:
        tell("Columns other than the coordinates are held at their median or commonest value.")
    layers = _layers(estimator, grid.inputs, level, draws)
    with restrict_permissions([model]):
        (_write_picture if pictured else _write_table)(estimator, grid, layers, output)
    tell(f"Saved {output}, with {len(grid.east):,} × {len(grid.north):,} cells.")


def _layers(model: Any, inputs: Array, level: float, draws: int) -> list[dict[str, Array]]:
    """Return each target's columns."""
    with model.computing():
        if hasattr(model, "classes_"):
            found = model.gps_[0].compute_probabilities(model.gps_[0].predict_latent(inputs)).T
            return [{f"probability_{c}": own for c, own in zip(model.classes_, found, strict=True)}]
        layers = [fitted.predict_distribution(inputs).columns(level) for fitted in model.gps_]
    drawn = model.sample_functions(draws).evaluate_encoded(inputs) if draws else None
    for i, own in enumerate(layers):
        own |= {f"draw_{j + 1}": drawn[:, i, j] for j in range(draws) if drawn is not None}
    if len(layers) == 1:
        return layers
    named = zip(model.target_names_, layers, strict=True)
    return [{f"{name}_{key}": values for key, values in own.items()} for name, own in named]


def _write_table(
    model: Any, grid: maps.Cells, layers: list[dict[str, Array]], output: Path
) -> None:
    places = grid.inputs.T[model.encoding_.geography.columns]
    table = pa.table(dict(zip(model.encoding_.coordinates.names, places, strict=True)))
    added = {key: values for own in layers for key, values in own.items()} | {
        "near_data": grid.near
    }
    write_blocks([with_columns(table, added, tell)], output)


def _write_picture(
    model: Any, grid: maps.Cells, layers: list[dict[str, Array]], output: Path
) -> None:
    """A target's maps share one scale of colours."""
    panels = []
    for own in layers:
        shown = {key: values for key, values in own.items() if key.split("_")[-1] != "std"}
        low, high = np.quantile([values[grid.near] for values in shown.values()], [0.005, 0.995])
        panels += [(key, values, low, high) for key, values in shown.items()]
    columns = min(3, len(panels := panels[:_MOST_PANELS]))
    rows = -(-len(panels) // columns)
    height = 1 + 3.4 * np.clip(len(grid.north) / len(grid.east), 0.3, 1.3)
    figure = Figure(figsize=(5 * columns, height * rows), layout="constrained")
    for i, (key, values, low, high) in enumerate(panels):
        ax = figure.add_subplot(rows, columns, i + 1, title=plain(key))
        label = plain(model.target_names_[0]) if len(layers) == 1 else ""
        draw_cells(model, grid, values, label, ax, vmin=low, vmax=high)
    with open_atomically(output) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(file, format=output.suffix[1:].lower(), dpi=110)
