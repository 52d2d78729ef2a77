import os
import signal
import tracemalloc
from types import SimpleNamespace

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

from covary import GPClassifier, GPRegressor, load
from covary.auto.thresholds import Thresholds
from covary.cli import main
from covary.core.dataset import Dataset
from covary.estimators import streaming
from covary.io import files, survey
from covary.kernels import Matern
from covary.methods import SVGP, Sparse, Vecchia
from covary.training import checkpoint
from tests import textbook

X, y = textbook.make_problem(6000)
X, y = X[np.argsort(y)], np.sort(y)  # Sorted by the target, so no block is representative.
TABLE = pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=y)
NEW = pd.DataFrame(textbook.make_problem(50, seed=1)[0], columns=["a", "b", "c"])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_ROWS", 1500)
    monkeypatch.setattr(files, "BLOCK_VALUES", 1000)
    monkeypatch.setattr(streaming, "_MIN_STREAMING_CELLS", 0)


@pytest.fixture
def data_directory(tmp_path):
    (tmp_path / "data").mkdir()
    TABLE[:4000].to_parquet(tmp_path / "data/1.parquet", row_group_size=500, index=False)
    TABLE[4000:].iloc[:, ::-1].to_csv(tmp_path / "data/2.csv.gz", index=False)
    return tmp_path / "data"


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
    ):
        client.run(lambda: setattr(__import__("covary.io.survey").io.survey, "SAMPLE_ROWS", 1500))
        yield client


def iter_batches():
    return ((X[i : i + 700], y[i : i + 700]) for i in range(0, len(y), 700))


def create_fixed_regressor(**options):
    method = Sparse(inducing_points=X[::150])
    return GPRegressor(
        Matern([1.0, 9, 3], variance=2.0), method=method, noise_std=0.2, optimize=False, **options
    )


def collect_predictions(model, with_evidence=False):
    new = NEW if hasattr(model, "feature_names_in_") else NEW.to_numpy()
    # The prior of an inferred mean is scaled to the sample, which shifts the evidence a little.
    evidence = [model.log_marginal_likelihood_] if model.mean == "zero" or with_evidence else []
    return np.append(model.predict(new, return_std=True), evidence)


@pytest.mark.parametrize("mean", ["zero", "constant", "linear"])
def test_file_and_batch_fits_match_in_memory_fit(data_directory, mean):
    in_memory = create_fixed_regressor(mean=mean).fit(X, y)
    for arguments in (
        (data_directory, "Y"),
        (iter_batches,),
        (lambda: (TABLE[i::3] for i in range(3)), "y"),
    ):
        model = create_fixed_regressor(mean=mean).fit(*arguments)
        assert "Streamed" in model.summary() and model.n_rows_ == 6000
        assert_allclose(
            collect_predictions(model), collect_predictions(in_memory), rtol=1e-8, atol=1e-9
        )
        assert model.log_marginal_likelihood_ == pytest.approx(
            in_memory.log_marginal_likelihood_, abs=0.2
        )


def test_sorted_stream_is_sampled_uniformly_and_fits_accurately():
    sampled_y = streaming.open_source(
        iter_batches, None, {}, "auto", {}, classifies=False
    ).survey.sample.y
    assert (
        len(sampled_y) == 1500
        and abs(np.histogram(sampled_y, np.quantile(y, [0, 0.25, 0.5, 0.75, 1]))[0] - 375).max()
        < 60
    )
    model = GPRegressor(method=SVGP(30, max_steps=200)).fit(iter_batches)
    assert (
        textbook.compute_rmse(
            model.predict(NEW.to_numpy()), textbook.evaluate_signal(NEW.to_numpy())
        )
        < 0.03
    )


def test_batches_may_reuse_their_arrays():
    def iter_reused_buffers():
        X_buffer, y_buffer = np.empty((500, 3)), np.empty(500)
        for i in range(0, len(y), 500):
            X_buffer[:], y_buffer[:] = X[i : i + 500], y[i : i + 500]
            yield X_buffer, y_buffer

    assert (
        abs(
            create_fixed_regressor().fit(iter_reused_buffers).sample_inputs_[:, 0].mean()
            - X[:, 0].mean()
        )
        < 0.2
    )


@pytest.mark.parametrize(
    "method", [Sparse(20, learn_inducing=False), Vecchia(8)], ids=["streamed", "in memory"]
)
def test_partitioned_directory_keeps_its_key_columns(method, tmp_path):
    site = np.where(np.arange(len(y)) % 2, "north side", "south")
    table = TABLE.assign(site=site, y=y + 9 * (site == "south"))
    table.to_parquet(tmp_path, partition_cols=["site"])
    model = GPRegressor(method=method).fit(tmp_path, "y")
    assert textbook.compute_rmse(model.predict(table), table.y) < 0.3


def test_later_files_use_column_formats_of_first_file(tmp_path):
    (tmp_path / "a.csv").write_text('x,day\n"4.143,14",13/03/2021\n"1,5",14/03/2021\n')
    (tmp_path / "b.csv").write_text("x,day\n8.393,04/03/2021\n")
    last = list(files.Files(tmp_path, files.Reading()))[-1]
    assert last.floats("x") == 8393 and last.typed("day")[0].as_py().month == 3


def test_partial_fit_and_classifier_accept_streams():
    model = create_fixed_regressor(mean="zero").fit(X[:9], y[:9]).partial_fit(iter_batches)
    assert_allclose(
        collect_predictions(model),
        collect_predictions(
            create_fixed_regressor(mean="zero").fit(np.r_[X[:9], X], np.r_[y[:9], y])
        ),
        rtol=1e-7,
    )
    classifier = GPClassifier(method=SVGP(20, max_steps=100))
    classifier.fit(lambda: ((X, np.where(y > 0, "up", "down")) for X, y in iter_batches()))
    assert classifier.score(X, np.where(y > 0, "up", "down")) > 0.93


@pytest.fixture
def low_row_thresholds(brief_learning, inject_thresholds):
    inject_thresholds(max_exact_rows=1000, point_counts=(20, 1000))


@pytest.mark.parametrize("n_common", [1, 2])
def test_class_absent_from_sample_has_low_probability(n_common, low_row_thresholds):
    sampled_y = streaming.open_source(
        iter_batches, None, {}, "auto", {}, classifies=False
    ).survey.sample.y
    labels = np.where((y > 0) & (n_common > 1), "up", "down")
    labels[np.flatnonzero(~np.isin(y, sampled_y))[0]] = "odd"
    model = GPClassifier().fit(
        lambda: ((X[i : i + 700], labels[i : i + 700]) for i in range(0, len(y), 700))
    )
    rare = model.predict_proba(X[::20])[:, list(model.classes_).index("odd")]
    assert 0 < rare.mean() < 0.01 and model.score(X[::20], labels[::20]) > 0.9


def test_sparse_default_conditions_on_every_row_of_smooth_stream(inject_thresholds, tmp_path):
    # This asserts accuracy, so it undoes `brief_learning`, which lasts for the whole module.
    inject_thresholds(
        max_exact_rows=1000, max_feature_values=5000, step_counts=Thresholds().step_counts
    )
    noisy = textbook.evaluate_signal(X) + np.random.default_rng(5).normal(0, 0.5, len(X))
    model = GPRegressor().fit(lambda: ((X[i::4], noisy[i::4]) for i in range(4)))
    assert isinstance(model.method_, Sparse) and "conditioned on all" in model.summary()
    fitted = model.gps_[0]
    in_memory = model.method_.condition(
        fitted.gp, fitted.gp.standardize_data(Dataset(X, noisy[:, None]))
    )
    assert_allclose(fitted.posterior.mean(X[:50]), in_memory.mean(X[:50]), atol=1e-6)
    assert textbook.compute_rmse(model.predict(X), textbook.evaluate_signal(X)) < 0.06
    model.save(tmp_path / "m")
    assert_allclose(load(tmp_path / "m").predict(3 * X[:50], True), model.predict(3 * X[:50], True))


def test_peak_memory_is_independent_of_row_count():
    def measure_peak_memory(repeats):
        tracemalloc.start()
        create_fixed_regressor().fit(lambda: ((X.copy(), y.copy()) for _ in range(repeats)))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(2)
    assert measure_peak_memory(100) < 1.3 * measure_peak_memory(10)


def test_auto_streams_only_data_that_exceeds_memory(data_directory, monkeypatch):
    model = GPRegressor(Matern(), optimize=False)
    assert "Streamed" not in model.fit(data_directory, "y").summary()
    monkeypatch.setattr(streaming, "get_available_bytes", lambda: 10_000)
    assert isinstance(model.fit(data_directory, "y").method_, SVGP)
    with pytest.raises(ValueError, match="Exact needs all 6,000 rows in memory"):
        model.set_params(method="exact").fit(data_directory, "y")


@pytest.mark.parametrize("corruption", ["truncated", "zeroed", "columns", "string"])
def test_error_names_invalid_file_in_directory(data_directory, corruption):
    content, path = (data_directory / "1.parquet").read_bytes(), data_directory / "3.parquet"
    if corruption in ("truncated", "zeroed"):
        path.write_bytes(
            content[:-100]
            if corruption == "truncated"
            else content[:4] + bytes(9000) + content[9004:]
        )
    else:
        mismatched = (
            TABLE.rename(columns={"a": "d"}) if corruption == "columns" else TABLE.assign(a="high")
        )
        mismatched.to_parquet(path)
    with pytest.raises(ValueError, match=r"3\.parquet"):
        create_fixed_regressor().fit(data_directory, "y")


def test_changed_or_exhausted_batches_raise():
    iterator, sizes = iter_batches(), iter(range(6000, 0, -1))
    with pytest.raises(ValueError, match="fresh iterator"):
        create_fixed_regressor().fit(lambda: iterator)
    with pytest.raises(ValueError, match="changed during the fit"):
        create_fixed_regressor().fit(lambda: [(X[: (n := next(sizes))], y[:n])])


def test_predict_file_appends_predictions_to_input_columns(data_directory, tmp_path):
    model = create_fixed_regressor().fit(data_directory, "y")
    model.predict_file(data_directory / "1.parquet", tmp_path / "out.parquet")
    out = pd.read_parquet(tmp_path / "out.parquet")
    assert out[list(TABLE)].equals(TABLE[:4000])
    assert_allclose(out["mean"], model.predict(TABLE[:4000]))


class SimulatedKill(BaseException):
    pass


@pytest.mark.parametrize(
    ("method", "likelihood", "data"),
    [
        (SVGP(15, max_steps=160, tol=0, batch_size=200), "gaussian", (iter_batches,)),
        (Sparse(6), "student_t", (iter_batches,)),
        ("vecchia", "gaussian", (X[::40], y[::40])),
        ("auto", "gaussian", (X[::12], y[::12])),
        ("auto", "gaussian", (iter_batches,)),
    ],
    ids=["svgp", "sparse", "vecchia", "default", "regions"],
)
@pytest.mark.slow
def test_a_killed_fit_resumes_to_the_same_model(method, likelihood, data, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_WRITES", 0)
    writes, write, path = [], checkpoint.Checkpoint.write, tmp_path / "progress"

    def write_and_count(self, **options):
        write(self)
        writes.append(1)
        if len(writes) == limit:
            raise SimulatedKill

    monkeypatch.setattr(checkpoint.Checkpoint, "write", write_and_count)
    model, limit = GPRegressor(method=method, likelihood=likelihood, checkpoint=path), None
    expected, total = collect_predictions(model.fit(*data), True), len(writes)
    for limit in (3, total - 2):
        writes.clear()
        with pytest.raises(SimulatedKill):
            model.fit(*data)
        with pytest.raises(ValueError, match="other data or settings"):
            GPRegressor(checkpoint=path, random_state=1).fit(*data)
        completed_writes, limit = len(writes), None
        writes.clear()
        assert_array_equal(collect_predictions(model.fit(*data), True), expected)
        assert len(writes) <= total - completed_writes + 2 and not path.exists()


def test_checkpoint_is_rejected_if_unsampled_row_changed(tmp_path, monkeypatch):
    sampled = streaming.open_source(
        iter_batches, None, {}, "auto", {}, classifies=False
    ).survey.sample.y
    corrected = X.copy()
    corrected[np.flatnonzero(~np.isin(y, sampled))[0], 1] += 1
    monkeypatch.setattr(checkpoint.Checkpoint, "remove_file", lambda self: None)
    model = create_fixed_regressor(checkpoint=tmp_path / "progress").fit(iter_batches)
    assert "Resumed" in model.fit(iter_batches).summary()
    with pytest.raises(ValueError, match="other data or settings"):
        model.fit(lambda: ((corrected[i : i + 700], y[i : i + 700]) for i in range(0, len(y), 700)))


def test_dask_fit_matches_in_memory_fit_and_predicts_lazily(client):
    in_memory, frame, array = (
        create_fixed_regressor().fit(X, y),
        dd.from_pandas(TABLE, npartitions=11),
        da.from_array(X, (1000, 2)),
    )
    for arguments in (
        (array, da.from_array(y, 999)),
        (frame[["a", "b", "c"]], frame.y),
        (frame, "y"),
    ):
        model = create_fixed_regressor().fit(*arguments)
        assert "Streamed" in model.summary()
        assert_allclose(
            collect_predictions(model), collect_predictions(in_memory), rtol=1e-8, atol=1e-9
        )
    assert_allclose(
        [result.compute() for result in model.predict(frame, True)],
        in_memory.predict(X, True),
        atol=1e-8,
    )
    assert_allclose(in_memory.predict(array).compute(), in_memory.predict(X))


def test_fit_command_accepts_scheduler_address(client, data_directory):
    command = (
        f"fit {data_directory} --target y --method sparse --inducing 8 -o {data_directory.parent}/"
    )
    for name, option in (
        ("local", "--stream"),
        ("dask", f"--scheduler {client.scheduler.address}"),
    ):
        assert (
            CliRunner()
            .invoke(main, f"{command}{name} {option}".split(), catch_exceptions=False)
            .exit_code
            == 0
        )
    distributed, local = (load(data_directory.parent / name) for name in ("dask", "local"))
    assert distributed.n_rows_ == 6000 and "Streamed" in distributed.summary()
    assert (
        textbook.compute_rmse(distributed.predict(NEW), local.predict(NEW)) < 0.01
    )  # Optimisation noise.


def test_worker_killed_during_fit_does_not_change_result(client, tmp_path):
    def kill_worker_once(part, partition_info=None):
        """Kill this worker on the second read of partition 7, which is in the final pass."""
        if partition_info and partition_info["number"] == 7:
            with (tmp_path / "reads").open("a") as reads:
                reads.write("x")
            if (tmp_path / "reads").read_text() == "xx":
                os.kill(os.getpid(), signal.SIGKILL)
        return part

    frame = dd.from_pandas(TABLE, npartitions=11)
    expected = collect_predictions(create_fixed_regressor().fit(frame, "y"))
    assert_array_equal(
        collect_predictions(
            create_fixed_regressor().fit(
                frame.map_partitions(kill_worker_once, meta=TABLE[:0]), "y"
            )
        ),
        expected,
    )
    assert (tmp_path / "reads").read_text() == "xxx"


def test_worker_version_mismatch_raises(client, monkeypatch):
    monkeypatch.setattr("covary.io.sources.metadata", SimpleNamespace(version=lambda _: "0.0.1"))
    with pytest.raises(ValueError, match=r"the client has 0\.0\.1"):
        create_fixed_regressor().fit(dd.from_pandas(TABLE, npartitions=2), "y")
