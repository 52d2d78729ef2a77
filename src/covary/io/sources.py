"""Examples that are read again for each pass: from files, from a function, or from Dask."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from importlib import metadata
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
lazy from dask.delayed import delayed

from covary.compute.devices import use_device
from covary.compute.dispatch import get_device_name
from covary.compute.memory import configure_worker_malloc
from covary.compute.threads import get_worker_count, map_parallel, use_threads
from covary.io.examples import Examples, Selection, read_batch
from covary.io.files import Files
from covary.io.frames import as_sheet, is_dask, is_frame
from covary.io.reading import read_sheet
from covary.io.schema import Reading, Schema
from covary.io.sheets import Sheet
from covary.io.survey import Survey

Key = tuple[int, int]
_FAN_IN = 8
_SURVEYED_PARTS_PER_THREAD = 2  # Each may hold a whole sample until the step ends.


@dataclass(frozen=True)
class Fold:
    """What a pass does: `each` of a block's examples and its place, and `merge` of two results.

    An empty list stands for no result.
    """

    read: Callable[[Any], Examples]
    each: Callable[[Examples, Key], Any]
    merge: Callable[[Any, Any], Any]
    version: str = field(default_factory=lambda: metadata.version("covary"))
    device: str = field(default_factory=get_device_name)

    def block(self, raw: Any, key: Key) -> Any:
        return self.each(self.read(raw), key)

    def part(self, part: Callable[[], Iterable[Any]], place: int) -> Any:
        return self.total(self.block(raw, (place, i)) for i, raw in enumerate(part()))

    def total(self, results: Iterable[Any]) -> Any:
        return reduce(lambda a, b: self.merge(a, b) if a and b else a or b, results, [])

    def on_worker(self, part: Any, place: int) -> Any:
        if callable(part):
            return self.call_on_worker(self.part, part, place)
        return self.call_on_worker(self.block, part, (place, 0))

    def call_on_worker(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Dask runs a task on each of a worker's threads, so a task takes just one."""
        if (own := metadata.version("covary")) != self.version:
            raise ValueError(
                f"a Dask worker has covary {own}, and the client has {self.version}; install the "
                "same on every machine"
            )
        configure_worker_malloc()
        with use_threads(1), use_device(self.device):
            return function(*arguments)


@dataclass(eq=False)
class Source:
    """Each of `parts` is a function that yields blocks, or Dask's promise of one block."""

    parts: Sequence[Any]
    read: Callable[[Any], Examples]
    target_names: Sequence[str] = ()
    classifies: bool = False
    distributed: bool = False
    by_row_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    schema: Schema = field(default_factory=dict)
    notes: Sequence[str] = ()

    @classmethod
    def of_files(cls, files: Files, selection: Selection, *, distributed: bool = False) -> Source:
        read = selection.like(selection.read(files.head)).read
        return cls(
            files.parts,
            read,
            selection.targets,
            selection.classifies,
            distributed,
            selection.by_row,
            selection.schema,
            files.head.notes,
        )

    @classmethod
    def of_examples(
        cls, whole: Examples, selection: Selection, notes: Sequence[str] = ()
    ) -> Source:
        """Return a source whose survey has kept every row, so that it is never read again."""
        source = cls(
            [],
            lambda block: block,
            selection.targets,
            by_row_names=selection.by_row,
            schema=selection.schema,
            notes=notes,
        )
        rows, held = len(whole.y), [(np.empty(0), whole)]
        source.survey = Survey(rows, frozenset(), held, rows, 1.0, whole.left_out, whole.where)
        return source

    @cached_property
    def survey(self) -> Survey:
        """One pass, for the number of rows, any classes, and a uniform sample."""
        classifies, cuts = self.classifies, [1.0]

        def survey_block(block: Any, key: Any) -> Any:
            """Rows that are already excluded from the sample are dropped here, in parallel."""
            return Survey.of(block, key, classifies=classifies).drop_keys_above(cuts[-1])

        fold, survey = Fold(self.read, survey_block, Survey.merged), None
        for step in self.steps(fold, get_worker_count(), _SURVEYED_PARTS_PER_THREAD):
            if survey := fold.total([survey, step()]):
                cuts.append(survey.cut)
        if not survey or not survey.n_rows:
            raise ValueError("the data has no row with a target")
        survey = Survey.settled(survey)
        pa.default_memory_pool().release_unused()  # Arrow holds on to what the blocks took.
        return survey

    def steps(
        self, fold: Fold, threads: int, parts_per_thread: int = 1
    ) -> Iterator[Callable[[], Any]]:
        """Yield the pieces of a pass, in a fixed order. Given enough parts, threads take those."""
        if self.distributed:
            yield partial(self._in_a_tree, fold)
        elif len(self.parts) >= 2 * threads:
            for indices in batched(
                range(len(self.parts)), parts_per_thread * threads, strict=False
            ):
                yield partial(self._side_by_side, fold, indices)
        else:
            for place, part in enumerate(self.parts):
                yield from (partial(fold.block, raw, (place, i)) for i, raw in enumerate(part()))

    def _side_by_side(self, fold: Fold, places: Sequence[int]) -> Any:
        return fold.total(map_parallel(lambda place: fold.part(self.parts[place], place), places))

    def delay_parts(self, fold: Fold) -> list[Any]:
        """Return Dask's delayed total of each part."""
        shared = delayed(fold, traverse=False)
        return [delayed(Fold.on_worker)(shared, part, i) for i, part in enumerate(self.parts)]

    def _in_a_tree(self, fold: Fold) -> Any:
        shared, level = delayed(fold, traverse=False), self.delay_parts(fold)
        while len(level) > 1:
            groups = (level[i : i + _FAN_IN] for i in range(0, len(level), _FAN_IN))
            level = [delayed(Fold.total)(shared, group) for group in groups]
        return level[0].compute()


def _names(given: Any) -> list[str]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    return listed if all(isinstance(name, str) for name in listed) else []


def source_of(
    X: Any,
    y: Any,
    by_row: Mapping[str, Any],
    streams: Callable[[Files], bool],
    schema: Schema,
    *,
    classifies: bool,
) -> Source:
    """Return the source for a path, a function that returns batches, or a Dask collection."""
    names, columns = _names(y), {key: _names(given) for key, given in by_row.items()}
    named, further = bool(names) and all(columns.values()), " and ".join(["y", *by_row])

    def select(sheet: Sheet) -> Selection:
        return Selection.of(sheet.like(schema), names, columns, classifies=classifies)

    if isinstance(X, str | os.PathLike):
        if not named:
            raise ValueError(f"with a path as X, {further} must be the names of columns")
        files = Files(Path(X), Reading())
        if not streams(files):
            selection = select(sheet := read_sheet(Path(X), keep_text=False))
            return Source.of_examples(selection.read(sheet), selection, sheet.notes)
        return Source.of_files(files, select(files.head))
    if is_frame(X) and not is_dask(X):
        if not named:
            raise ValueError(f"with a column's name as y, {further} must all be columns' names")
        selection = select(sheet := as_sheet(X))
        return Source.of_examples(selection.read(sheet), selection)
    parts, first = _dask_parts(X, y, by_row, named) if is_dask(X) else _batches(X, y, by_row, named)
    if not named:
        like = read_batch(first, classifies=classifies, schema=schema)
        like = like.taken(np.arange(min(len(like.y), 1000)))
        read = partial(read_batch, like=like, classifies=classifies, schema=schema)
        return Source(parts, read, (), classifies, is_dask(X))
    selection = select(sheet := as_sheet(first))
    selection = selection.like(selection.read(sheet))
    return Source(
        parts,
        lambda raw: selection.read(as_sheet(raw)),
        selection.targets,
        classifies,
        is_dask(X),
        selection.by_row,
        selection.schema,
    )


def _batches(
    function: Callable[[], Iterable[Any]], y: Any, by_row: Mapping[str, Any], named: bool
) -> tuple[list[Any], Any]:
    if not named and (y is not None or by_row):
        raise ValueError(
            "with a function as X, further arguments are columns' names, or else are in each batch"
        )
    first, again = function(), function()
    if iter(first) is iter(again):
        raise ValueError("the function must return a fresh iterator of batches each time")
    for batch in first:
        # A function may refill the arrays that it has yielded, and the sample keeps some of them.
        return [lambda: map(copy.deepcopy, function())], batch
    raise ValueError("the function gave no batches")


def _dask_parts(X: Any, y: Any, by_row: Mapping[str, Any], named: bool) -> tuple[list[Any], Any]:
    """Also return the head of the first part, to learn the columns from."""
    if not named and y is None:
        raise ValueError("y must be a Dask collection like X, or a column's name")
    collections = [X] if named else [X, y, *by_row.values()]
    if not all(map(is_dask, collections)):
        raise ValueError(
            "with a Dask collection as X, further arguments must be Dask's too, or names"
        )
    arrays = [own for own in collections if hasattr(own, "chunks")]
    if not named and any(map(_is_shuffled, arrays)):
        raise ValueError(
            "arrays that come from a shuffled, sorted or merged Dask frame may each have their "
            "rows in another order; give the frame itself, and the target's name as y"
        )
    if hasattr(X, "chunks") and not np.isnan(X.shape[0]):
        collections = [own.rechunk((X.chunks[0], *own.shape[1:])) for own in collections]
    # Optimised apart, X and y would each get its own shuffle, and its own fused partitions.
    pieces = [own.to_delayed(optimize_graph=named) for own in collections]
    pieces = [own.ravel().tolist() if isinstance(own, np.ndarray) else own for own in pieces]
    if len(set(map(len, pieces))) > 1:
        raise ValueError(
            f"X has {len(pieces[0])} partitions and y has {len(pieces[1])}; match them"
        )
    parts = pieces[0]
    if not named:
        parts = [
            delayed(_paired)(inputs, target, dict(zip(by_row, further, strict=True)))
            for inputs, target, *further in zip(*pieces, strict=True)
        ]
    return parts, delayed(_head)(parts[0]).compute()


def _is_shuffled(array: Any) -> bool:
    names = (str(key[0] if isinstance(key, tuple) else key) for key in array.__dask_graph__())
    return any(re.search("shuffle|p2p", name, re.I) for name in names)


def _paired(X: Any, y: Any, by_row: dict[str, Any]) -> tuple[Any, ...]:
    frames = [own for own in (X, y, *by_row.values()) if hasattr(own, "iloc")]
    if not all(own.index.equals(frames[0].index) for own in frames):
        raise ValueError(
            "the partitions of X and y have different rows; put them in one data frame, and give "
            "the target's name as y"
        )
    return X, y, by_row


def _head(block: Any) -> Any:
    if isinstance(block, dict):
        return {name: _head(values) for name, values in block.items()}
    return (
        tuple(map(_head, block))
        if isinstance(block, tuple)
        else getattr(block, "iloc", block)[:2000]
    )
