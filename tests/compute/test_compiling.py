import re
import runpy
import signal
import threading

import numpy as np
import pytest
from numba import config
from numba.core.caching import IndexDataCacheFile

from covary.compute import compiling
from covary.compute.compiling import build_compiler

SOURCE = """
def double_value(x):
    return 2 * x

def run_slow_loop(x):
    for i in range(3_000_000):
        x[i % 2] = (x[0] + x[1]) ** 0.3
    return x + 1, x + 2
"""


@pytest.fixture
def compile_function(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    (tmp_path / "loops.py").write_text(SOURCE)
    functions = runpy.run_path(tmp_path / "loops.py", run_name=__name__)
    return lambda name, **options: build_compiler(**options)(functions[name])


def test_code_compiles_without_a_cache_directory():
    assert build_compiler()(eval("lambda x: 2 * x"))(21) == 42


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_corrupt_cache_file_is_replaced(suffix, compile_function, tmp_path):
    compile_function("double_value")(1)
    [file] = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:20])
    assert compile_function("double_value")(21) == 42 and file.stat().st_size > 20


def test_an_edit_to_a_helper_in_another_file_invalidates_the_cache(
    compile_function, tmp_path, monkeypatch
):
    monkeypatch.setattr(compiling, "SOURCE_DIRECTORY", tmp_path)
    miss_counts = []
    for source in ("A = 1", "A = 1", "A = 2"):
        (tmp_path / "helper.py").write_text(source)
        compiling.hash_sources.cache_clear()
        double_value = compile_function("double_value", allocates=False)
        assert double_value(21) == 42
        miss_counts.append(len(double_value.stats.cache_misses))
    assert miss_counts == [1, 0, 1]


def test_all_compiled_code_is_in_the_directory_that_the_cache_hashes():
    paths = compiling.SOURCE_DIRECTORY.parent.rglob("*.py")
    compiled = [
        path
        for path in paths
        if re.search(r"import.*\bbuild_compiler\b|from numba", path.read_text())
    ]
    assert compiled and all(path.is_relative_to(compiling.SOURCE_DIRECTORY) for path in compiled)


def test_a_cache_write_error_is_ignored(compile_function, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", raise_disk_full)
    assert compile_function("double_value")(21) == 42


def test_sigint_inside_compiled_code_raises_keyboard_interrupt(compile_function):
    run_slow_loop = compile_function("run_slow_loop")
    run_slow_loop(np.ones(2))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()
        for _ in range(500):
            run_slow_loop(np.ones(2))
