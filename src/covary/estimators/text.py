"""A free-text column as a few inputs: a ridge regression on its TF-IDF, and leading components."""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
from scipy import sparse
lazy from sklearn.feature_extraction.text import HashingVectorizer
lazy from sklearn.linear_model import ridge_regression
lazy from sklearn.preprocessing import normalize
lazy from sklearn.utils.extmath import randomized_svd

from covary.compute import Array
from covary.compute.threads import map_parallel
from covary.estimators.levels import MAX_NAMED_CATEGORIES
lazy from covary.io.cells import fold

_MIN_UNIQUE_FRACTION, _MIN_MEAN_WORDS = 0.2, 2.5  # Fewer words are a name or a code.
_BUCKET_COUNT, _FOLD_COUNT, _MAX_SCORES, _TOPIC_COUNT = 2**22, 10, 8, 3
_PENALTIES = 0.1, 0.3, 1.0, 3.0, 10.0, 30.0


def is_free_text(categories: list[str], codes: Array) -> bool:
    """Whether the strings have several words, and a new row's is often new (Good and Turing)."""
    counts = np.bincount(codes)[[bool(string) for string in categories]]
    if np.sum(counts == 1) <= max(MAX_NAMED_CATEGORIES, _MIN_UNIQUE_FRACTION * counts.sum()):
        return False
    sample = islice(categories, 0, None, 1 + len(categories) // 1000)
    return bool(np.mean([len(string.split()) for string in sample]) >= _MIN_MEAN_WORDS)


def _count_terms(strings: list[str]) -> sparse.csr_array:
    """Count words, their pairs, and runs of four letters. Hashing stores no vocabulary."""
    options = {
        "n_features": _BUCKET_COUNT,
        "alternate_sign": False,
        "norm": None,
        "preprocessor": fold,
    }
    words = HashingVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", **options)
    letters = HashingVectorizer(analyzer="char_wb", ngram_range=(4, 4), **options)
    return sparse.csr_array(sparse.hstack([words.transform(strings), letters.transform(strings)]))


def _compute_tfidf(counts: sparse.csr_array, buckets: Array, idf: Array) -> sparse.csr_array:
    """Return unit-length rows, with a column for each of the sorted `buckets`."""
    indices = np.minimum(buckets.searchsorted(counts.indices), len(buckets) - 1)
    values = (1 + np.log(counts.data)) * idf[indices] * (buckets[indices] == counts.indices)
    shape = counts.shape[0], len(buckets)
    matrix = sparse.csr_array((values, indices.astype(np.int32), counts.indptr.copy()), shape)
    matrix.eliminate_zeros()
    return sparse.csr_array(normalize(matrix))


def _reduce_targets(y: Array) -> Array:
    """Return standardized targets; of many, their leading principal components."""
    y = (y - y.mean(axis=0)) / (y.std(axis=0) + 1e-300)
    return y if y.shape[1] <= _MAX_SCORES else y @ np.linalg.eigh(y.T @ y)[1][:, -_MAX_SCORES:]


@dataclass(frozen=True)
class TextColumn:
    """Its inputs are a string's log length, and scores: for the targets, and then for topics.

    Attributes
    ----------
    buckets : the hashes of the terms that several training rows have, in ascending order.
    idf, coefficients : for each bucket, its inverse document frequency and (scores,) coefficients.
    """

    name: str
    buckets: Array
    idf: Array
    coefficients: Array
    kind: str = "category"  # The type that its cells are read as.

    @classmethod
    def fit_transform(
        cls,
        name: str,
        strings: list[str],
        codes: Array,
        y: Array,
        weights: Array | None,
        groups: Array | None,
    ) -> tuple[TextColumn, list[Array]] | None:
        """Return the encoding and the rows' inputs; None if no term recurs.

        `codes` holds each row's index in `strings`. Its scores come from a regression that did not
        see the row or its group in `groups`, so the GP learns how far to trust a new score.
        """
        counts = _count_terms(strings)[codes]
        buckets, frequencies = np.unique(counts.indices, return_counts=True)
        buckets, frequencies = buckets[frequencies > 1], frequencies[frequencies > 1]
        if not len(buckets):
            return None
        idf = 1 + np.log(len(codes) / frequencies)
        features, targets = _compute_tfidf(counts, buckets, idf), _reduce_targets(y)
        weights = np.ones(len(y)) if weights is None else weights / weights.mean()
        targets -= np.average(targets, 0, weights)
        units = np.unique(np.zeros(0) if groups is None else groups, return_inverse=True)[1]
        units = units if units.max(initial=0) >= _FOLD_COUNT else np.arange(len(y))
        folds = np.random.default_rng(0).permutation(units.max() + 1)[units] % _FOLD_COUNT

        def fit_ridge(rows: Array, penalty: float) -> Array:
            options = {"sample_weight": weights[rows], "solver": "sparse_cg", "tol": 1e-3}
            solution = ridge_regression(features[rows], targets[rows], penalty, **options)
            return np.asarray(solution).reshape(targets.shape[1], -1).T

        def compute_error(penalty: float) -> float:
            is_scored = folds % 4 == 0
            errors = features[is_scored] @ fit_ridge(~is_scored, penalty) - targets[is_scored]
            return float((weights[is_scored] @ errors**2).sum())

        penalty = _PENALTIES[int(np.argmin(map_parallel(compute_error, _PENALTIES)))]
        # The last of these holds out no fold.
        fits = map_parallel(lambda i: fit_ridge(folds != i, penalty), range(_FOLD_COUNT + 1))
        scores = np.empty(targets.shape)
        for index, coefficients in enumerate(fits[:-1]):
            scores[folds == index] = features[folds == index] @ coefficients
        topics = randomized_svd(features, _TOPIC_COUNT, n_iter=2, random_state=0)[2].T
        column = cls(name, buckets, idf, np.hstack([fits[-1], topics]))
        return column, _list_inputs(counts, np.hstack([scores, features @ topics]))

    @cached_property
    def inputs(self) -> list[str]:
        scores = (f"{self.name} (score {i + 1})" for i in range(self.coefficients.shape[1]))
        return [f"{self.name} (length)", *scores]

    def encode_values(self, values: tuple[list[str], Array], *, training: bool) -> list[Array]:
        counts = _count_terms(values[0])
        scores = _compute_tfidf(counts, self.buckets, self.idf) @ self.coefficients
        return [column[values[1]] for column in _list_inputs(counts, scores)]


def _list_inputs(counts: sparse.csr_array, scores: Array) -> list[Array]:
    return [np.log1p(counts.sum(axis=1)), *scores.T]
