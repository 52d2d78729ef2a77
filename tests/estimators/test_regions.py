"""The default model on a stream, which keeps every row on disk."""

import copy
import errno
import os
import pickle
import resource
import shutil
import signal
import tempfile
import tracemalloc
import zipfile
from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import log_loss

from covary import GPClassifier, GPRegressor, load
from covary.core.dataset import Shuffle
from covary.estimators import streaming
from covary.io import survey
from covary.io.stream import Stream
from covary.kernels import Matern
from covary.training.regions import find_regions
from tests.estimators.test_streaming import client  # noqa: F401
from tests.textbook import compute_rmse

SAMPLE_ROWS = 1500


def evaluate_field(X):
    """Its second term has a wavelength below the spacing of a sample."""
    return np.sin(5 * X[:, 0]) + np.sin(110 * X[:, 0]) * np.sin(130 * X[:, 1])


def generate_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(row_count, 2))
    y = evaluate_field(X) + 0.1 * rng.normal(size=row_count)
    return pd.DataFrame(X, columns=["a", "b"]).assign(y=y)


def stream_table(table):
    return lambda: (table[i : i + 5000] for i in range(0, len(table), 5000))


TABLE, NEW = generate_table(30_000).sort_values("a", ignore_index=True), generate_table(1000, 1)
TRUTH = evaluate_field(NEW.to_numpy())


@pytest.fixture(scope="module", autouse=True)
def small_sample():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(survey, "SAMPLE_ROWS", SAMPLE_ROWS)
        thresholds = replace_thresholds(cluster_count=4, pool_rows=1500, max_neighbours=60)
        patch.setattr("covary.estimators.base.GPEstimator._thresholds", thresholds)
        yield


def replace_thresholds(**changes):
    return type(GPRegressor._thresholds)(point_counts=(20, 20), **changes)


@pytest.fixture(scope="module")
def model():
    return GPRegressor().fit(stream_table(TABLE), "y")


def count_open_temporary_files():
    descriptors = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))  # noqa: PTH208
    return sum("(deleted)" in os.path.realpath(path) for path in descriptors)


def test_every_row_lowers_the_error_and_intervals_are_calibrated(model):
    on_sample = GPRegressor().fit(TABLE.sample(SAMPLE_ROWS, random_state=0), "y")
    error = compute_rmse(model.predict(NEW), TRUTH)
    assert error < 0.1 and error < 0.3 * compute_rmse(on_sample.predict(NEW), TRUTH)
    low, high = model.predict_interval(NEW)
    assert ((low < NEW.y) & (NEW.y < high)).mean() == pytest.approx(0.95, abs=0.025)
    assert model.n_rows_ == 30_000 and "keeps them all on disk" in model.summary()
    with pytest.raises(ValueError, match="fitted to a stream"):
        model.leave_one_out()


@pytest.mark.parametrize("n_threads", [1, 16])
def test_the_model_is_independent_of_the_thread_count(model, n_threads):
    other = GPRegressor(n_threads=n_threads).fit(stream_table(TABLE), "y")
    assert_allclose(other.predict(NEW, True), model.predict(NEW, True), atol=1e-4)


def test_a_stream_of_repeated_rows_has_calibrated_intervals():
    model = GPRegressor().fit(stream_table(pd.concat([TABLE[::3]] * 3)), "y")
    low, high = model.predict_interval(NEW)
    assert ((low < NEW.y) & (NEW.y < high)).mean() > 0.91


def test_replicates_of_a_few_inputs_are_averaged_in_one_region():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"dose": rng.integers(12, size=60_000) * 0.5})
    model = GPRegressor().fit(
        stream_table(table.assign(y=np.sin(table.dose) + rng.normal(size=60_000))), "y"
    )
    assert "in 1 region" in model.summary()
    mean, std = model.predict(table[:200], return_std=True)
    assert compute_rmse(mean, np.sin(table.dose[:200])) < 0.04
    assert_allclose(std, 1, atol=0.15)


@pytest.mark.parametrize("kind", ["classes", "counts", "censored"])
@pytest.mark.slow
def test_other_targets_gain_from_every_row_and_take_updates(kind):
    rng, f = np.random.default_rng(0), evaluate_field(TABLE.to_numpy())
    estimator, table, options = GPRegressor(), TABLE, {}
    if kind == "classes":
        estimator, table = GPClassifier(), TABLE.assign(y=TABLE.y > 0)
    elif kind == "counts":
        estimator, options = GPRegressor(likelihood="poisson"), {"exposure": "years"}
        years = rng.uniform(2, 6, len(f))
        table = TABLE.assign(y=rng.poisson(years * np.exp(f)), years=years)
    else:
        table = TABLE.assign(y=TABLE.y.clip(upper=1), is_above=TABLE.y > 1)
        options = {"censored": "is_above"}

    def compute_error(fitted):
        if kind == "classes":
            return log_loss(NEW.y > 0, fitted.predict_proba(NEW))
        if kind == "counts":
            return compute_rmse(np.log(fitted.predict(NEW, exposure=1.0)), TRUTH)
        return compute_rmse(fitted.predict(NEW), TRUTH)

    on_sample = clone(estimator).fit(table.sample(SAMPLE_ROWS, random_state=0), "y", **options)
    streamed = clone(estimator).fit(stream_table(table), "y", **options)
    assert (error := compute_error(streamed)) < 0.65 * compute_error(on_sample)
    if kind != "classes":
        updated = estimator.fit(stream_table(table[:20_000]), "y", **options)
        updated.partial_fit(table[20_000:20_050], "y", **options)
        updated.partial_fit(stream_table(table[20_050:]), "y", **options)
        assert compute_error(updated) < 1.25 * error


def test_a_model_fitted_in_memory_keeps_every_row_of_a_streamed_update(inject_thresholds):
    inject_thresholds(max_exact_rows=1000)
    first, rest = TABLE[::5], TABLE.drop(index=TABLE.index[::5])
    model = GPRegressor().fit(first, "y")
    in_memory = compute_rmse(copy.copy(model).partial_fit(rest, "y").predict(NEW), TRUTH)
    model.partial_fit(stream_table(rest), "y")
    assert model.n_rows_ == find_regions(model.gps_[0].posterior).row_count == 30_000
    assert compute_rmse(model.predict(NEW), TRUTH) < 1.1 * in_memory


def test_a_saved_model_is_mapped_and_survives_being_replaced(model, tmp_path):
    expected = model.predict(NEW, True)
    model.save(path := tmp_path / "model.covary")
    load(path)
    tracemalloc.start()
    loaded = load(path)
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 0.25 * path.stat().st_size
    assert all(
        part.offset % 64 == 0 for part in find_regions(loaded.gps_[0].posterior).parts if part
    )
    load(path).partial_fit(NEW, "y").save(path)
    assert_array_equal(loaded.predict(NEW, True), expected)
    assert_array_equal(pickle.loads(pickle.dumps(loaded)).predict(NEW, True), expected)
    assert compute_rmse(load(path).predict(NEW), NEW.y) < compute_rmse(expected[0], NEW.y)


def test_damage_to_any_part_is_reported_on_loading(model, tmp_path):
    model.save(path := tmp_path / "model.covary")
    content = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        members = [info for info in archive.infolist() if info.filename.endswith(".bin")]
    assert len(members) > 10
    for info in members[::7]:
        damaged = bytearray(content)
        damaged[info.header_offset + 300] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            load(path)


def test_too_small_a_disk_is_refused_before_rows_are_written(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match=r"keeping 30,000 rows needs .* set TMPDIR") as error:
        GPRegressor().fit(stream_table(TABLE), "y")
    assert error.value.errno == errno.ENOSPC


@pytest.mark.parametrize("max_file_bytes", [100_000, 2_000_000], ids=["spill", "regions"])
def test_a_failed_write_gives_a_clear_error_and_leaves_nothing(
    model, max_file_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (path := tmp_path / "model.covary").write_text("earlier")
    limits, file_count = resource.getrlimit(resource.RLIMIT_FSIZE), count_open_temporary_files()
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write rows in .* set TMPDIR") as error:
            GPRegressor().fit(stream_table(TABLE), "y")
        with pytest.raises(OSError, match=r"cannot write .*model\.covary"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value and count_open_temporary_files() <= file_count
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_ctrl_c_while_indexing_keeps_a_model_of_the_sample(monkeypatch):
    def interrupt_shuffle(self, shuffle: Shuffle, progress):
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Stream, "run_shuffle", interrupt_shuffle)
    with pytest.warns(UserWarning, match="interrupted"):
        model = GPRegressor().fit(stream_table(TABLE), "y")
    assert "kept only a sample" in model.summary()
    assert compute_rmse(model.predict(NEW), TRUTH) < TRUTH.std()


def test_only_long_files_that_lose_nothing_are_streamed_while_memory_is_free(monkeypatch, tmp_path):
    def is_streamed(name, targets="y", **options):
        return (
            "on disk"
            in GPRegressor(time_limit=0.1, **options).fit(tmp_path / name, targets).summary()
        )

    monkeypatch.setattr(streaming, "_MIN_REGIONAL_ROWS", 1600)
    (table := TABLE[::15]).to_parquet(tmp_path / "numbers.parquet")
    table.assign(site="north").to_parquet(tmp_path / "strings.parquet")
    table.to_csv(tmp_path / "numbers.csv", index=False)
    assert is_streamed("numbers.parquet")
    assert is_streamed("numbers.parquet", ["y", "b"], outputs="independent")
    assert not is_streamed("numbers.parquet", ["y", "b"])
    assert not is_streamed("strings.parquet") and not is_streamed("numbers.csv")


def test_a_class_that_the_sample_hardly_has_is_recognised_at_its_true_rate():
    table = TABLE.assign(y=(TABLE.a < 0.03) & (TABLE.b < 0.03))
    model = GPClassifier().fit(stream_table(table), "y")
    probabilities = model.predict_proba(table)[:, 1]
    assert table.y.sum() < 40 and probabilities[table.y].mean() > 0.7
    assert probabilities.sum() == pytest.approx(table.y.sum(), rel=0.3)


def test_overwriting_a_loaded_models_file_raises_in_place_of_crashing(model, tmp_path):
    model.save(path := tmp_path / "model.covary")
    (loaded := load(path)).predict(NEW[:1])
    path.write_bytes(b"another model")
    for use_model in (lambda: loaded.predict(NEW[:1]), lambda: loaded.save(tmp_path / "copy")):
        with pytest.raises(OSError, match="modified after this model was loaded"):
            use_model()


def test_dask_without_a_cluster_keeps_every_row_and_saves_no_copy(monkeypatch):
    monkeypatch.delattr("covary.persistence.save")
    model = GPRegressor().fit(frame := dd.from_pandas(TABLE, npartitions=6), "y")
    assert compute_rmse(model.predict(NEW), TRUTH) < 0.1
    assert_allclose(model.predict(frame).compute()[::50], model.predict(TABLE[::50]), atol=1e-4)


@pytest.mark.slow
def test_a_cluster_gives_the_local_model_even_if_a_worker_is_killed(client, tmp_path):  # noqa: F811
    def kill_worker_once(part, partition_info=None):
        """Kill this worker on the third read of a partition, which is that of the shuffle."""
        if partition_info and partition_info["number"] == 4:
            with (tmp_path / "reads").open("a") as reads:
                reads.write("x")
            if (tmp_path / "reads").read_text() == "xxx":
                psutil.Process().kill()
        return part

    frame = dd.from_pandas(TABLE, npartitions=6)
    model = GPRegressor().fit(frame, "y")
    expected = model.predict(NEW, True)
    assert compute_rmse(expected[0], TRUTH) < 0.1
    recovered = GPRegressor().fit(frame.map_partitions(kill_worker_once, meta=TABLE[:0]), "y")
    assert (tmp_path / "reads").read_text() == "xxxx"
    assert_array_equal(recovered.predict(NEW, True), expected)
    lazy = model.predict(dd.from_pandas(NEW, npartitions=3))
    assert len(pickle.dumps(dict(lazy.dask))) < 200_000
    assert_allclose(lazy.compute(), expected[0], atol=1e-4)
    # The restarted worker has the default sample size, and all workers must agree on it.
    client.wait_for_workers(2)
    client.run(lambda: setattr(__import__("covary.io.survey").io.survey, "SAMPLE_ROWS", 1500))
    later = dd.from_pandas(TABLE.assign(b=TABLE.b + 1), npartitions=4)
    model.partial_fit(later, "y")
    assert compute_rmse(model.predict(NEW.assign(b=NEW.b + 1)), TRUTH) < 0.12


def test_a_noiseless_kernel_of_the_users_interpolates_a_streamed_update(inject_thresholds):
    inject_thresholds(max_given_exact_rows=1000, pilot_rows=1000)
    table = TABLE.assign(y=evaluate_field(TABLE.to_numpy()))
    model = GPRegressor(Matern(0.02, nu=1.5), noise_std=0, optimize=False).fit(table[::20], "y")
    model.partial_fit(stream_table(table[1::4]), "y")
    assert_allclose(model.predict(table[1::40]), table.y[1::40], atol=1e-3)


def test_a_long_table_in_memory_is_learned_from_clusters(inject_thresholds):
    inject_thresholds(max_unclustered_rows=10_000, cluster_rows=400)
    model = GPRegressor().fit(TABLE, "y")
    assert compute_rmse(model.predict(NEW), TRUTH) < 0.1
    assert compute_rmse(model.leave_one_out()[0], TABLE.y) < 0.14


def test_groups_of_every_streamed_row_are_kept():
    codes = np.arange(len(TABLE)) % 50
    model = GPRegressor().fit(stream_table(TABLE.assign(site=codes)), "y", groups="site")
    regions = find_regions(model.gps_[0].posterior)
    table = regions.open_region(regions.partition.regions[0]).table
    assert len(np.unique(table[:, 2])) <= 50 < len(table)
