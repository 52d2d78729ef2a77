import inspect
import json
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from covary import Forecaster, GPRegressor, load
from covary.kernels import RBF, Linear, Periodic
from covary.methods import SVGP, Sparse
from covary.persistence import FORMAT_VERSION
from covary.persistence.schema import SCHEMA, tag_of
from tests import textbook
from tests.kernels.test_kernels import Cauchy

pytestmark = pytest.mark.usefixtures("brief_learning")

X, y = textbook.make_problem(200)


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.covary"
    model = GPRegressor(Cauchy()).fit(X[:30], y[:30])
    model.save(path)
    return model, path


def rewrite_model_file(path, target, modify):
    with np.load(path) as archive:
        arrays = dict(archive)
    text = modify(arrays["covary"].tobytes().decode(), arrays)
    with target.open("wb") as file:
        np.savez(file, **arrays | {"covary": np.frombuffer(text.encode(), np.uint8)})
    return target


def test_settings_names_and_kernel_structure_round_trip(tmp_path):
    table = pd.DataFrame(X, columns=["a", "b", "c"])
    kernel = (
        RBF(columns=["a", "c"], bounds={"variance": (0.1, 9)}) * Periodic(fixed=True) + Linear()
    )
    model = GPRegressor(kernel, mean="linear", random_state=np.int64(3)).fit(table, y)
    model.save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    assert repr(loaded) == repr(model.set_params(random_state=3))
    assert_allclose(loaded.predict(table), model.predict(table))
    assert_allclose(
        loaded.partial_fit(table, y).predict(table), model.partial_fit(table, y).predict(table)
    )


@pytest.mark.parametrize(
    "method", [Sparse(10), SVGP(10, max_steps=50), "exact", "vecchia"], ids=str
)
def test_file_contains_training_rows_only_if_keeps_rows(method, tmp_path):
    model = GPRegressor(method=method).fit(X, y)
    model.save(tmp_path / "m")
    content = (tmp_path / "m").read_bytes()
    assert (
        any(value.tobytes() in content for value in X.ravel())
        == model.keeps_rows_
        == isinstance(method, str)
    )


def test_loaded_exact_model_predicts_means_without_factorising(saved_model, monkeypatch):
    monkeypatch.delattr("covary.compute.factor.factorize_with_jitter")
    assert_allclose(load(saved_model[1]).predict(X), saved_model[0].predict(X))


def test_load_requires_the_user_mean_function(tmp_path):
    model = GPRegressor(mean=textbook.evaluate_signal).fit(X, y)
    model.save(tmp_path / "m")
    with pytest.raises(ValueError, match=r"covary.load\(path, mean=evaluate_signal\)"):
        load(tmp_path / "m")
    assert_allclose(
        load(tmp_path / "m", mean=textbook.evaluate_signal).predict(X), model.predict(X)
    )


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (
            lambda text, _: json.dumps(json.loads(text) | {"format": 99}),
            "format 99.*upgrade covary",
        ),
        (lambda text, _: text.replace("Cauchy", "Elsewhere"), "your own class 'Elsewhere'"),
        (
            lambda text, _: text.replace('"notes": []', '"notes": ' + "[" * 200 + "]" * 200),
            "nested over 100",
        ),
        (
            lambda text, arrays: (
                arrays.update((n, a[1:]) for n, a in dict(arrays).items() if a.shape == (30, 1))
                or text
            ),
            "damaged",
        ),
        (lambda text, _: text.replace('"dataset"', '"os.system"'), "damaged"),
        (lambda text, arrays: arrays.update(array0=np.array([print], object)) or text, "damaged"),
    ],
)
def test_load_rejects_unsafe_or_invalid_files(saved_model, tmp_path, modify, message):
    with pytest.raises(ValueError, match=message):
        load(rewrite_model_file(saved_model[1], tmp_path / "changed", modify))


@given(fraction=st.floats(0, 0.999), truncate=st.booleans())
def test_corrupted_file_raises_or_predicts_identically(saved_model, fraction, truncate):
    model, path = saved_model
    content = bytearray(path.read_bytes())
    offset = int(fraction * len(content))
    content[offset] ^= 0xFF
    path.with_name("damaged").write_bytes(content[:offset] if truncate else content)
    try:
        loaded = load(path.with_name("damaged"))
    except ValueError as error:
        assert "damaged, or is not a covary model file" in str(error)
    else:
        assert_allclose(loaded.predict(X), model.predict(X))


def test_failed_save_preserves_old_file_and_removes_temporary_files(
    saved_model, tmp_path, monkeypatch
):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "m").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        saved_model[0].save(tmp_path / "m")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parent.glob("saved/*/*.covary")),
    ids=lambda p: f"{p.parent.name}-{p.stem}",
)
def test_files_from_earlier_releases_load_and_round_trip(path, tmp_path):
    """Never regenerate these: a new format adds a directory, and a migration."""
    expected = json.loads(path.with_suffix(".json").read_text())
    # A model that computes in float32 states a tolerance, as rounding varies by processor.
    X, tolerance = expected.pop("X"), expected.pop("tolerance", 1e-6)
    X = pd.DataFrame(X) if isinstance(X, dict) else np.array(X)
    extra_tables = {
        name: pd.DataFrame(columns) for name, columns in expected.pop("given", {}).items()
    }
    loaded = load(path, mean=textbook.evaluate_signal)
    loaded.save(tmp_path / "m")
    for model in (loaded, load(tmp_path / "m", mean=textbook.evaluate_signal)):
        is_series = isinstance(model, Forecaster)
        actual = model.predict(X, **extra_tables) if is_series else model.predict_columns(X)
        if "median" not in expected:  # Release 0.1.0 had no median column.
            actual.pop("median", None)
        assert list(actual) == list(expected)
        for name, values in actual.items():
            reference = (
                expected[name] if name == "label" else pytest.approx(expected[name], tolerance)
            )
            if name == "std":  # Rounding acts on the variance, a difference of far larger terms.
                values, reference = (
                    values**2,
                    pytest.approx(np.square(expected[name]).tolist(), 2 * tolerance),
                )
            if values.dtype.kind == "M":
                values, reference = values.astype(str), expected[name]
            assert values.tolist() == reference
        assert ("Seasons" if isinstance(model, Forecaster) else "Importance") in model.summary()


def test_saved_fixtures_cover_every_schema_tag():
    tags = set()
    for path in Path(__file__).parent.glob(f"saved/format[3-{FORMAT_VERSION}]/*.covary"):
        with np.load(path) as archive:
            tags.update(re.findall(r'"tag": "(\w+)"', archive["covary"].tobytes().decode()))
    assert tags - {"stacked", "low_rank"} == set(SCHEMA)  # Format 5 migrates those to "outputs".


def test_format_1_model_accepts_missing_values():
    model = load(Path(__file__).parent / "saved/format1/exact.covary")
    complete_std, missing_std = model.predict([[0.5, 0.5], [np.nan, 0.5]], return_std=True)[1]
    assert complete_std[0] < missing_std[0] and np.isfinite(missing_std).all()


@pytest.mark.parametrize("tag", SCHEMA)
def test_the_schema_saves_every_argument_of_each_class(tag):
    record = SCHEMA[tag]
    assert tag_of(record.kind) == tag
    assert set(record.fields.values()) == set(inspect.signature(record.kind).parameters)


def test_bit_flip_in_any_member_header_is_rejected(tmp_path):
    GPRegressor(RBF(), method="vecchia", optimize=False).fit(*textbook.make_problem(3000)).save(
        path := tmp_path / "m"
    )
    content = path.read_bytes()
    for member in re.finditer(rb"\x93NUMPY", content):
        corrupted = bytearray(content)
        corrupted[member.start() + 8] ^= 2
        path.write_bytes(corrupted)
        with pytest.raises(ValueError, match="damaged"):
            load(path)
