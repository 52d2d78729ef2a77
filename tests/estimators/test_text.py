"""Free-text columns and sparse matrices."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from covary import GPClassifier, GPRegressor, load, methods

WORDS = ["splendid", "dreadful", "parcel", "arrived", "tuesday", "colour", "again", "really", "box"]


def generate_reviews(row_count, seed=0):
    rng = np.random.default_rng(seed)
    words = rng.choice(WORDS, (row_count, 7))
    f = (words == "splendid").any(axis=1) * 2.0 - (words == "dreadful").any(axis=1)
    X = pd.DataFrame({"review": list(map(" ".join, words)), "price": rng.normal(size=row_count)})
    return X, f + X.price.to_numpy(), rng


(X, F, RNG), (X_NEW, F_NEW, _) = generate_reviews(500), generate_reviews(200, seed=1)
Y = F + 0.2 * RNG.normal(size=500)


def test_words_predict_the_target_with_calibrated_intervals(tmp_path):
    GPRegressor().fit(X, Y).save(tmp_path / "m")
    model = load(tmp_path / "m")
    assert "Read 'review' as free text." in model.notes_
    assert np.std(model.predict(X_NEW) - F_NEW) < 0.3 * np.std(F_NEW - X_NEW.price)
    (lower, upper), y = model.predict_interval(X_NEW), F_NEW + 0.2 * RNG.normal(size=200)
    assert 0.88 < np.mean((lower < y) & (y < upper)) < 0.995
    assert_allclose(model.predict(X_NEW[:1]), model.predict(X_NEW)[:1], rtol=1e-4)
    assert list(model.explain(X_NEW[:2])) == ["baseline", "review", "price"]


def test_unrelated_text_does_not_leak_the_target():
    rng = np.random.default_rng(2)
    table = pd.DataFrame(
        {"note": [" ".join(row) for row in rng.integers(500, size=(700, 8)).astype(str)]}
    )
    model = GPRegressor().fit("w" + table[:500], rng.normal(size=500))
    mean, std = model.predict("w" + table[500:], return_std=True)
    assert mean.std() < 0.2 and std.mean() > 0.9


def test_classes_are_read_from_text_and_unknown_words_are_accepted():
    def to_labels(X, f):
        return np.round(f - X.price).astype(int)

    model = GPClassifier().fit(X[["review"]], to_labels(X, F))
    assert model.score(X_NEW[["review"]], to_labels(X_NEW, F_NEW)) > 0.9
    unknown = pd.DataFrame({"review": ["", None, "日本語 😀", "=1+1"]})
    assert_allclose(model.predict_proba(unknown).sum(axis=1), 1)


def test_file_of_a_model_without_rows_lists_no_word(tmp_path):
    GPRegressor(method=methods.Sparse(20)).fit(X, Y).save(tmp_path / "m")
    content = (tmp_path / "m").read_bytes()
    assert not [
        w for w in WORDS[:6] for code in ("utf-8", "utf-32-le") if w.encode(code) in content
    ]


def test_names_are_not_text():
    names = [f"Ann{i} Lee{i % 7}" for i in range(500)]
    assert GPRegressor().fit(X.assign(review=names), Y).columns_[0].kind == "unused"


@pytest.mark.parametrize("to_sparse", [sparse.csr_array, sparse.coo_matrix])
def test_sparse_matrix_gives_the_dense_result(to_sparse):
    dense = sparse.random_array((60, 5), density=0.3, rng=0).toarray()
    expected = GPRegressor().fit(dense, dense[:, 0])
    model = GPRegressor().fit(to_sparse(dense), dense[:, 0])
    assert_allclose(model.predict_interval(to_sparse(dense)), expected.predict_interval(dense))
    assert_allclose(model.sample(to_sparse(dense)), expected.sample(dense))


def test_sparse_matrix_past_the_column_limit_is_rejected():
    with pytest.raises(ValueError, match="1,000,000 columns, and the maximum is 10,000"):
        GPRegressor().fit(sparse.csr_array((100_000, 1_000_000)), np.zeros(100_000))
