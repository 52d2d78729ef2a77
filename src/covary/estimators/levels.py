"""Categorical columns: merging variants of a category, and encoding categories as inputs."""

import re
import zlib
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from scipy.special import fdtrc

from covary.compute import Array
lazy from covary.io.cells import fold

_MAX_ONE_HOT_CATEGORIES, _MAX_ONE_HOT_ROWS = 12, 5000
_MIN_ROWS_PER_CATEGORY = 30
MAX_NAMED_CATEGORIES = 50
_SPLIT_SIGNIFICANCE = 1e-4


@dataclass(frozen=True)
class CategoricalColumn:
    """A categorical column. A missing value is the category "".

    Attributes
    ----------
    categories : each category's most frequent variant, in descending order of frequency.
    embedding : (n_categories, n_inputs) array, or None if a `Categorical` kernel gets hash codes.
    hashes : (n_categories, 3) array, if the category names have been anonymized.
    """

    name: str
    categories: list[str]
    embedding: Array | None
    kind: str = "category"
    hashes: Array | None = None

    @classmethod
    def from_codes(
        cls,
        name: str,
        categories: list[str],
        codes: Array,
        y: Array,
        weights: Array | None,
        *,
        expand: bool,
        embed: bool,
    ) -> CategoricalColumn:
        """Fit the encoding. With `embed`, prefer a numeric embedding, which any kernel accepts."""
        if expand and len(categories) <= 2:
            return cls(name, categories, np.arange(len(categories), dtype=float)[:, None])
        if not (expand and embed):
            return cls(name, categories, None)
        if len(categories) <= _MAX_ONE_HOT_CATEGORIES and len(codes) <= _MAX_ONE_HOT_ROWS:
            return cls(name, categories, np.eye(len(categories)))
        # A category mean leaks each row's target, which is negligible only in large categories.
        if len(codes) > _MAX_ONE_HOT_ROWS and len(codes) >= _MIN_ROWS_PER_CATEGORY * len(
            categories
        ):
            return cls(name, categories, _compute_target_embedding(codes, y, weights))
        return cls(name, categories, None)

    @property
    def inputs(self) -> list[str]:
        width = 1 if self.embedding is None else self.embedding.shape[1]
        if width == len(self.categories) > 2:
            return [f"{self.name} = {category}" for category in self.categories]
        return [self.name, *(f"{self.name} ({i + 1})" for i in range(1, width))]

    def to_anonymized(self) -> CategoricalColumn:
        """Hash the names if there are over MAX_NAMED_CATEGORIES, as they may identify people."""
        if len(self.categories) <= MAX_NAMED_CATEGORIES:
            return self
        placeholders = [f"level {i + 1}" for i in range(len(self.categories))]
        return replace(self, categories=placeholders, hashes=self._hashes)

    @cached_property
    def _hashes(self) -> Array:
        return (
            np.array(list(map(_compute_hashes, self.categories)))
            if self.hashes is None
            else self.hashes
        )

    @cached_property
    def exact_strings(self) -> frozenset[str]:
        """The exact category strings of the training table, except that for missing values."""
        return frozenset(self.categories if self.hashes is None else ()) - {""}

    @cached_property
    def _indices_by_hash(self) -> list[dict[int, int]]:
        """For each of the three hashes, a map to the index of the most frequent category."""
        last = len(self.categories) - 1
        return [
            {h: last - i for i, h in enumerate(hashes)} for hashes in self._hashes[::-1].T.tolist()
        ]

    @cached_property
    def codes(self) -> Array:
        """The encoded categories, with shape (n_categories, n_inputs)."""
        if self.embedding is not None:
            return self.embedding
        exact, folded, _ = self._hashes.T
        is_first = [
            self._indices_by_hash[1][folded_hash] == i
            for i, folded_hash in enumerate(folded.tolist())
        ]
        return np.asarray(np.where(is_first, folded, exact)[:, None] / 2**32)

    def find_indices(self, strings: list[str]) -> Array:
        """Return the index of the best-matching category for each string, or −1 if unseen."""
        return np.array(list(map(self._find_index, strings)), dtype=np.intp)

    def _find_index(self, string: str) -> int:
        for string_hash, indices in zip(
            _compute_hashes(string), self._indices_by_hash, strict=True
        ):
            if string_hash in indices:
                return indices[string_hash]
        return -1

    def _find_code(self, string: str) -> float:
        index = self._find_index(string)
        return _compute_hashes(string)[1] / 2**32 if index < 0 else self.codes.item(index)

    def encode_values(self, values: tuple[list[str], Array], *, training: bool) -> list[Array]:
        strings, index = values
        if self.embedding is None:
            return [np.array(list(map(self._find_code, strings)))[index]]
        unknown = self.embedding.mean(axis=0) * (1.0 if training else np.nan)
        return list(np.vstack([self.embedding, unknown])[self.find_indices(strings)].T[:, index])


def normalize_string(string: str) -> str:
    """Normalize the case and whitespace of `string`, and map "1.0" and "true" to "1"."""
    key = re.sub(r"^(-?\d+)\.0+$", r"\1", re.sub(r"^'(?=[-=+@])", "", fold(string)))
    return {"true": "1", "false": "0"}.get(key, key)


@lru_cache(maxsize=4096)
def _compute_hashes(string: str) -> tuple[int, ...]:
    """Hash `string` verbatim, normalized, and as a number, as other files may store a code."""
    number = folded = normalize_string(string)
    if match := re.fullmatch(r"(-?)0*(\d+?)(?:(\.\d*[1-9])0*)?", folded):
        number = "".join(match.groups(""))
    return tuple(zlib.crc32(key.encode()) for key in (f"={string}", folded, f"#{number}"))


def merge_categories(
    strings: list[str], codes: Array, y: Array, *, declared: bool
) -> tuple[list[str], Array, list[list[str]]]:
    """Return the categories by descending frequency, each row's code, and the merged variants.

    Strings that differ only in case or whitespace are one category, unless they are `declared`
    categories or their means of `y` differ significantly, as for the genotypes AA, Aa and aa.
    """
    counts = np.bincount(codes, minlength=len(strings))
    groups: dict[str, list[int]] = {}
    for i in sorted(np.flatnonzero(counts).tolist(), key=lambda i: (-counts[i], strings[i])):
        groups.setdefault(normalize_string(strings[i]), []).append(i)
    ambiguous_groups = [group for group in groups.values() if len({strings[i] for i in group}) > 1]
    members = list(groups.values())
    if ambiguous_groups and (declared or _has_distinct_means(ambiguous_groups, codes, y)):
        members = [
            [i for i in group if strings[i] == string]
            for group in members
            for string in dict.fromkeys(strings[i] for i in group)
        ]
    members.sort(key=lambda group: (-counts[group].sum(), normalize_string(strings[group[0]])))
    category_codes = np.zeros(len(strings), dtype=int)
    for code, group in enumerate(members):
        category_codes[group] = code
    variants = [list(dict.fromkeys(strings[i] for i in group)) for group in members]
    return (
        [group[0] for group in variants],
        category_codes[codes],
        [group for group in variants if group[1:]],
    )


def _has_distinct_means(groups: list[list[int]], string_codes: Array, y: Array) -> bool:
    """F-test one mean of `y` per variant against one mean per group of variants."""
    group_codes = np.full(string_codes.max() + 1, -1)
    for i, group in enumerate(groups):
        group_codes[group] = i
    string_codes, y = string_codes[rows := group_codes[string_codes] >= 0], y[rows]
    variant_count = sum(map(len, groups))
    numerator_df, residual_df = variant_count - len(groups), len(y) - variant_count

    def compute_rss(codes: Array, target: Array) -> float:
        means = np.bincount(codes, target) / np.maximum(np.bincount(codes), 1)
        return float(np.sum((target - means[codes]) ** 2))

    for target in y.T if residual_df > 0 else ():
        split_rss, merged_rss = (
            compute_rss(string_codes, target),
            compute_rss(group_codes[string_codes], target),
        )
        f_statistic = (
            (merged_rss - split_rss)
            / numerator_df
            / (split_rss / residual_df + 1e-12 * target.var() + 1e-300)
        )
        if (
            np.ptp(target)
            and fdtrc(numerator_df, residual_df, f_statistic) < _SPLIT_SIGNIFICANCE / y.shape[1]
        ):
            return True
    return False


def _compute_target_embedding(codes: Array, y: Array, weights: Array | None) -> Array:
    """Embed categories by their mean targets, along up to three principal components.

    Half of each coordinate is a rank, so that categories with equal means stay distinct.
    """
    weights = np.ones(len(y)) if weights is None else weights / weights.mean()
    counts, centred = np.bincount(codes, weights), y - np.average(y, 0, weights)
    std = np.sqrt(np.average(centred**2, 0, weights))
    standardized = weights[:, None] * centred / np.where(std > 0, std, 1)
    means = np.stack(
        [np.bincount(codes, column) / (counts + 5) for column in standardized.T], axis=1
    )
    _, singular_values, directions = np.linalg.svd(
        means * np.sqrt(counts)[:, None], full_matrices=False
    )
    n_components = int(
        np.clip(np.sum(singular_values > 0.2 * singular_values[0]), 1, min(3, len(counts) - 1))
    )
    effects = means @ directions[:n_components].T
    ranks = effects.argsort(axis=0, kind="stable").argsort(axis=0) / len(counts)
    embedding: Array = ranks + (effects - effects.min(axis=0)) / (np.ptp(effects, axis=0) + 1e-300)
    return embedding
