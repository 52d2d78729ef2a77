"""Training rows that are not in memory."""

import itertools
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
lazy import dask

from covary.compute.threads import get_worker_count, map_parallel
from covary.core.dataset import (
    FULL_PASS_STAGE,
    Dataset,
    ProgressCallback,
    Shuffle,
    add_elementwise,
    ignore_progress,
)
from covary.core.parts import TemporaryStore
from covary.io.shuffle import REGIONS_STAGE, Spill, find_client, shuffle_on_cluster
from covary.training.checkpoint import Checkpoint
lazy from covary.io.examples import Examples
lazy from covary.io.sources import Fold, Source

_MAPPED_PARTS_PER_THREAD = 16  # Threads wait for one another only once in these.


@dataclass(frozen=True, kw_only=True)
class Stream(Dataset):
    """Its arrays are a uniform sample, which scaling, k-means and minibatches draw on.

    Its length is that of the whole, and a pass reads every row, through `convert`. That
    omits the `n_gaps` rows that have only other targets.
    """

    source: Source
    convert: Callable[[Examples], Dataset]
    checkpoint: Checkpoint
    n_gaps: int = 0

    def __len__(self) -> int:
        return self.source.survey.n_rows - self.n_gaps

    @classmethod
    def of(
        cls,
        sample: Dataset,
        source: Source,
        convert: Callable[[Examples], Dataset],
        checkpoint: Checkpoint,
        n_gaps: int = 0,
    ) -> Stream:
        optional = sample.get_arrays()[2:]
        return cls(
            sample.X,
            sample.y,
            *optional,
            source=source,
            convert=convert,
            checkpoint=checkpoint,
            n_gaps=n_gaps,
        )

    @cached_property
    def in_memory_sample(self) -> Dataset:
        return Dataset(self.X, self.y, *self.get_arrays()[2:])

    def sample_batch(self, size: int, rng: np.random.Generator) -> Dataset:
        return self.in_memory_sample.sample_batch(size, rng)

    def sample(self, size: int, rng: np.random.Generator) -> Dataset:
        return self.in_memory_sample.sample(size, rng)

    def map_rows(self, function: Callable[[Dataset], Dataset]) -> Stream:
        convert = self.convert
        return Stream.of(
            function(self.in_memory_sample),
            self.source,
            lambda block: function(convert(block)),
            self.checkpoint,
            self.n_gaps,
        )

    def map_blocks[Result](
        self, function: Callable[[Dataset], Result], progress: ProgressCallback = ignore_progress
    ) -> list[Result]:
        fold, row_count, results = self._build_mapping_fold(function), 0, list[Result]()
        for step in self.source.steps(fold, get_worker_count(), _MAPPED_PARTS_PER_THREAD):
            progress(FULL_PASS_STAGE, row_count, len(self))
            row_count, results = add_elementwise([row_count, results], step())
        self._require_row_count(row_count)
        return results

    def run_shuffle(self, shuffle: Shuffle, progress: ProgressCallback = ignore_progress) -> None:
        if self.source.distributed and find_client():
            return self._run_shuffle_on_cluster(shuffle, progress)
        with closing(TemporaryStore()) as store:
            spill, completed = Spill(store, shuffle.key_count, shuffle.width), itertools.count(1)

            def reduce_group(key: int) -> None:
                if len(matrix := spill.read_group(key)):
                    shuffle.consume(key, shuffle.reduce(matrix))
                progress(REGIONS_STAGE, next(completed), shuffle.key_count)

            # The store belongs to this process, so Dask must not use a pool of processes.
            with dask.config.set(scheduler="threads") if self.source.distributed else nullcontext():
                self.map_blocks(lambda rows: spill.add_rows(*shuffle.assign(rows)), progress)
            spill.flush_blocks()
            map_parallel(reduce_group, range(shuffle.key_count))
        return None

    def _run_shuffle_on_cluster(self, shuffle: Shuffle, progress: ProgressCallback) -> None:
        fold = self._build_mapping_fold(shuffle.assign)
        totals = self.source.delay_parts(fold)
        self._require_row_count(shuffle_on_cluster(totals, shuffle, fold.call_on_worker, progress))

    def _build_mapping_fold(self, function: Callable[[Dataset], Any]) -> Fold:
        """Return a fold whose total is the row count, and the list of the blocks' results."""
        convert = self.convert

        def map_block(block: Any, _: Any) -> list[Any]:
            rows = convert(block) if len(block.y) else None
            return [len(rows), [function(rows)]] if rows else []

        return Fold(self.source.read, map_block, add_elementwise)

    def _require_row_count(self, row_count: int) -> None:
        if row_count != len(self):
            raise ValueError(
                f"the data changed during the fit: from {len(self):,} rows to {row_count:,}"
            )

    def sum_over_blocks(
        self, function: Callable[[Dataset], list[Any]], progress: ProgressCallback | None = None
    ) -> list[Any]:
        convert, entry = self.convert, self.checkpoint.open_entry()

        # Dask evaluates the annotations of what it sends, so they use only imported names.
        def sum_block(block: Any, _: Any) -> list[Any]:
            rows = convert(block) if len(block.y) else None
            return [len(rows), *function(rows)] if rows else []

        done, threads, size = (int(n) for n in entry.saved.get("place", (0, get_worker_count(), 0)))
        total: list[Any] = [entry.saved[f"sum{i}"][()] for i in range(size)]
        steps = self.source.steps(Fold(self.source.read, sum_block, add_elementwise), threads)
        for step in () if total and total[0] == len(self) else itertools.islice(steps, done, None):
            if progress:
                progress(FULL_PASS_STAGE, total[0] if total else 0, len(self))
            total, done = add_elementwise(total, step()), done + 1
            entry.write(
                place=(done, threads, len(total)), **{f"sum{i}": s for i, s in enumerate(total)}
            )
        self._require_row_count(total[0] if total else 0)
        return [term.copy() if isinstance(term, np.ndarray) else term for term in total[1:]]
