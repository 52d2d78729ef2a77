"""What one pass learns of a source. Surveys of blocks merge into that of the whole."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covary.compute import Array
from covary.io.examples import Examples

SAMPLE_ROWS, SAMPLE_VALUES = 675_000, 5_400_000
_MOST_LABELS = 1000


@dataclass(frozen=True)
class Survey:
    """Each row draws a random key, and those with the lowest are the sample.

    So it is uniform however the rows are sorted. Only keys below `cut` can still get in.

    Attributes
    ----------
    labels : the distinct targets, if they are classes.
    gaps : with several targets, how many rows lack each.
    digest : a checksum of all the rows, by which a checkpoint tells that they have changed.
    """

    n_rows: int
    labels: frozenset[Any]
    held: list[tuple[Array, Examples]]
    size: int
    cut: float
    left_out: int
    where: str
    digest: int = 0
    gaps: Array | int = 0

    @classmethod
    def of(cls, block: Examples, key: tuple[int, int], *, classifies: bool) -> Survey:
        labels = frozenset(np.unique(block.y)[:_MOST_LABELS].tolist() if classifies else ())
        size = min(SAMPLE_ROWS, max(10_000, SAMPLE_VALUES // block.X.shape[1]))
        keys = np.random.default_rng(key).random(len(block.y))
        held, digest = [(keys, block)], block.checksum(key)
        return cls(
            len(keys),
            labels,
            held,
            size,
            1.0,
            block.left_out,
            block.where,
            digest,
            np.isnan(block.y).sum(axis=0) if block.y.ndim == 2 else 0,
        )._trimmed(2)

    def merged(self, other: Survey) -> Survey:
        cut = min(self.cut, other.cut)
        held = [
            own
            for side in (self, other)
            for own in (side.held if side.cut == cut else _below(cut, side.held))
        ]
        labels = frozenset(sorted(self.labels | other.labels)[:_MOST_LABELS])
        left_out, where = self.left_out + other.left_out, self.where or other.where
        n_rows, digest = self.n_rows + other.n_rows, self.digest + other.digest
        return Survey(
            n_rows, labels, held, self.size, cut, left_out, where, digest, self.gaps + other.gaps
        )._trimmed(1.3)

    def drop_keys_above(self, cut: float) -> Survey:
        return self if cut >= self.cut else replace(self, held=_below(cut, self.held), cut=cut)

    def _trimmed(self, slack: float) -> Survey:
        """Cut back to `size` once there are `slack` times as many, so that copying is seldom."""
        if sum(len(keys) for keys, _ in self.held) <= slack * self.size:
            return self
        cut = float(
            np.partition(np.concatenate([keys for keys, _ in self.held]), self.size)[self.size]
        )
        return replace(self, held=[_as_one(_below(cut, self.held))], cut=cut)

    def settled(self) -> Survey:
        trimmed = self._trimmed(1)
        return replace(trimmed, held=[_as_one(trimmed.held)])

    @property
    def sample(self) -> Examples:
        """The rows of a settled survey, in their own order."""
        return self.held[0][1]._replace(left_out=self.left_out, where=self.where)

    @property
    def is_whole(self) -> bool:
        return self.n_rows <= self.size


def _below(cut: float, held: list[tuple[Array, Examples]]) -> list[tuple[Array, Examples]]:
    kept = [np.flatnonzero(keys < cut) for keys, _ in held]
    return [
        (keys[index], rows.taken(index)) for index, (keys, rows) in zip(kept, held, strict=True)
    ]


def _as_one(held: list[tuple[Array, Examples]]) -> tuple[Array, Examples]:
    keys, examples = zip(*([own for own in held if len(own[0])] or held[:1]), strict=True)
    return np.concatenate(keys), Examples.joined(examples)
