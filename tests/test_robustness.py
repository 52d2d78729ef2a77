"""Random problems, size limits, corrupt files, concurrency, pickling and interrupted saves."""

import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import joblib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from benchmarks.reliability import check_awkward_problem, covered
from covary import Campaign, Forecaster, GPClassifier, GPRegressor, load, methods
from covary.io.reading import read_sheet
from covary.io.writing import write_blocks
from covary.training.checkpoint import Checkpoint
from tests import textbook
from tests.estimators.test_model_file import rewrite_model_file

X, y = textbook.make_problem(150)
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs setrlimit and SIGKILL")


@pytest.mark.parametrize("seed", range(48))
@pytest.mark.slow
def test_random_degenerate_problem_fits(seed):
    check_awkward_problem(seed)


@pytest.mark.parametrize("n_rows", [15, 40, 120])
@pytest.mark.slow
def test_intervals_are_calibrated_on_small_samples_from_known_gps(n_rows):
    seed_count = 60 if n_rows < 20 else 30
    assert 0.91 < np.mean([covered(seed, n_rows) for seed in range(seed_count)]) < 0.97


OVERSIZED_INPUT_SCRIPT = """
import resource, zipfile
import numpy as np, pyarrow, pytest
from covary import *
from covary.cli import main
from click.testing import CliRunner

pyarrow.set_memory_pool(pyarrow.system_memory_pool())  # The default reserves address space.
with zipfile.ZipFile("bomb", "w", zipfile.ZIP_DEFLATED) as bomb:
    bomb.writestr("covary.npy", bytes(10**7))
open("large.toml", "w").write("#" * 2**21)
open("deep.toml", "w").write("a = " + "[" * 10**5)
# Cells are one byte, as Arrow reserves address space for a whole block in each column.
lines = (f"c{i}" for i in range(10_002)), "1" * 10_002, "2" * 10_002
open("wide.csv", "w").write("\\n".join(map(",".join, lines)))
X = np.random.default_rng(0).normal(size=(10**6, 2))
model = GPRegressor().fit(X[:9], X[:9, 0])
forecaster = Forecaster().fit(np.arange(20), X[:20, 0])
open("narrow.csv", "w").write("a,b\\n1,2\\n3,4")
CliRunner().invoke(main, "fit narrow.csv --target c -o m")  # Starts the reader's threads.

used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(0)[:2])) + 30,) * 2)
print(CliRunner().invoke(main, "fit wide.csv --target c0 -o m").stderr)
for message, run_case in {
    "10,001 columns": lambda: GPRegressor().fit(np.ones((5, 10_001)), np.arange(5)),
    "201 classes": lambda: GPClassifier().fit(X[:2010], np.arange(2010) % 201),
    "exact GP on 1,000,000 rows": lambda: GPRegressor(method="exact").fit(X, X[:, 0]),
    "Sparse with 900,000": lambda: GPRegressor(method=methods.Sparse(900_000)).fit(X, X[:, 0]),
    "SVGP with 900,000": lambda: GPRegressor(method=methods.SVGP(900_000)).fit(X, X[:, 0]),
    "Vecchia with 90,000": lambda: GPRegressor(method=methods.Vecchia(90_000)).fit(X, X[:, 0]),
    "over 250 terms": lambda: kernels.Harmonics(count=251),
    "covariance of 1,000,000 rows": lambda: model.predict(X, return_cov=True),
    "draws of 9 rows": lambda: model.sample(X[:9], 10**13),
    "kernel matrix needs": lambda: kernels.RBF()(X),
    "depth must be": lambda: kernels.NNGP(1001),
    "horizon must be": lambda: forecaster.forecast(10**7 + 1),
    "number of runs": lambda: Campaign({"x": (0, 1)}).ask(5001),
    "1 to 500 variables": lambda: Campaign({f"x{i}": (0, 1) for i in range(501)}),
    "over 1,048,576 bytes": lambda: Campaign("large.toml"),
    "cannot read the space file": lambda: Campaign("deep.toml"),
    "unpacks too large": lambda: load("bomb"),
}.items():
    with pytest.raises((ValueError, MemoryError), match=message):
        run_case()
"""


@requires_linux
@pytest.mark.slow
def test_oversized_input_is_rejected_within_memory_and_cpu_limits(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", OVERSIZED_INPUT_SCRIPT], cwd=tmp_path, capture_output=True
    )
    assert b"there are 10,001 columns" in process.stdout, process.stderr.decode()
    assert process.returncode == 0, process.stderr.decode()


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    import pyarrow as pa

    data_directory = tmp_path_factory.mktemp("files")
    table = pa.table({"a": ["1,5", "2", "", "7"] * 3, "when": ["1 Mar 2021"] * 12, "y": y[:12]})
    for suffix in ("csv", "xlsx", "parquet"):
        write_blocks([table], data_directory / f"table.{suffix}")
    (data_directory / "space.toml").write_text(
        't = { min = 1, max = 9.5, step = 2 }\ns = ["a", 2, true]'
    )
    GPRegressor().fit(pd.DataFrame({"a": X[:20, 0], "b": [*"pqrs"] * 5}), y[:20]).save(
        data_directory / "m"
    )
    return data_directory


BYTE_EDITS = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 9),
        st.binary(max_size=3) | st.text('",;\t\r\n\0-.e19[]{}=é', max_size=5).map(str.encode),
    ),
    min_size=1,
    max_size=4,
)


def write_mutated_copy(source_path, edits):
    content, path = (
        bytearray(source_path.read_bytes()),
        source_path.with_name(f"mutated {source_path.name}"),
    )
    for relative_offset, length, replacement in edits:
        content[
            int(relative_offset * len(content)) : int(relative_offset * len(content)) + length
        ] = replacement
    path.write_bytes(content)
    return path


@settings(max_examples=200)
@given(relative_offset=st.floats(0, 0.999), byte=st.binary(min_size=1, max_size=1))
def test_mutated_checkpoint_is_restored_intact_or_rejected(data_directory, relative_offset, byte):
    (data_directory / "progress").unlink(missing_ok=True)
    checkpoint = Checkpoint(data_directory / "progress", "a fit")
    checkpoint.open_entry().write(theta=y)
    checkpoint.write()
    try:
        saved = (
            Checkpoint(
                write_mutated_copy(data_directory / "progress", [(relative_offset, 1, byte)]),
                "a fit",
            )
            .open_entry()
            .saved
        )
    except ValueError as error:
        assert "checkpoint" in str(error)
    else:
        assert np.array_equal(saved["theta"], y)


@pytest.mark.parametrize("name", ["table.csv", "table.xlsx", "table.parquet", "space.toml"])
@settings(max_examples=120)
@given(edits=BYTE_EDITS)
def test_mutated_file_is_parsed_or_rejected(data_directory, name, edits):
    path = write_mutated_copy(data_directory / name, edits)
    try:
        if name == "space.toml":
            assert len(Campaign(path).ask()) == 1
        else:
            raw_table = read_sheet(path)
            assert len(raw_table.typed_table(raw_table.names)) == len(raw_table)
    except ValueError as error:
        assert any(keyword in str(error) for keyword in ("mutated", "column"))


def iter_json_entries(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from iter_json_entries(node[key])


@settings(max_examples=150)
@given(
    relative_offset=st.floats(0, 0.999),
    value=st.sampled_from([None, -1, 10**30, "dataset", [], {}, {"array": "array0"}, {"tuple": 1}]),
)
def test_mutated_model_header_is_loaded_or_rejected(data_directory, relative_offset, value):
    def replace_entry(text, _):
        entries = list(iter_json_entries(header := json.loads(text)))
        node, key = entries[int(relative_offset * len(entries))]
        node[key] = value
        return json.dumps(header)

    try:
        model = load(
            rewrite_model_file(data_directory / "m", data_directory / "mutated", replace_entry)
        )
    except ValueError as error:
        assert "cannot open" in str(error)
    else:
        # The checksums are valid, so load may succeed. Then predict must raise or be finite.
        moments, X_new = None, pd.DataFrame({"a": X[:5, 0], "b": "p"})
        with suppress(
            ValueError, TypeError, AttributeError, LookupError, ArithmeticError, AssertionError
        ):
            moments = model.predict(X_new, return_std=True)
        assert moments is None or (np.shape(moments)[:2] == (2, 5) and np.isfinite(moments).all())


def stack_predictions(model):
    if isinstance(model, Forecaster):
        return np.array(list(model.forecast(300).values()))
    return np.array(list(model.predict_columns(np.tile(X, (20, 1))).values()), dtype=float)


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda: GPRegressor().fit(X, y),
        lambda: GPRegressor(method="vecchia").fit(X, y),
        lambda: GPRegressor(method=methods.SVGP(20, max_steps=30)).fit(X, y),
        lambda: GPClassifier().fit(X, y > 0),
        lambda: Forecaster().fit(np.arange(150), y.cumsum()),
    ],
    ids=["exact", "vecchia", "svgp", "classifier", "forecaster"],
)
def test_model_survives_joblib_round_trip_and_concurrent_prediction(fit_model, tmp_path):
    model, pickled = fit_model(), io.BytesIO()
    expected = stack_predictions(model)
    joblib.dump(model, pickled)
    # A loaded model factorises lazily, so the threads race on its first prediction.
    model.save(tmp_path / "m")
    copies = [joblib.load(io.BytesIO(pickled.getvalue())), *[load(tmp_path / "m")] * 7]
    with ThreadPoolExecutor(8) as pool:
        for actual in pool.map(stack_predictions, copies):
            assert_allclose(actual, expected, atol=1e-9)


def test_read_only_memory_mapped_pickle_predicts(tmp_path):
    model = GPRegressor().fit(X, y)
    joblib.dump(model, tmp_path / "m")
    assert_allclose(
        stack_predictions(joblib.load(tmp_path / "m", mmap_mode="r")), stack_predictions(model)
    )


@requires_linux
@pytest.mark.parametrize(
    "fault",
    [
        "os.fsync = lambda _: os.kill(os.getpid(), 9)",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))",
    ],
    ids=["kill", "full disk"],
)
def test_interrupted_save_leaves_existing_file_intact(fault, data_directory):
    original_bytes = (data_directory / "m").read_bytes()
    script = (
        f"import os, resource, covary; m = covary.load('m'); m.verbose = 1; {fault}; m.save('m')"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=data_directory, capture_output=True
    )
    assert process.returncode == -9 or b"File too large" in process.stderr
    assert (data_directory / "m").read_bytes() == original_bytes
