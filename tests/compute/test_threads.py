import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from covary.compute import blas_threads, threads
from covary.compute.threads import (
    get_worker_count,
    map_parallel,
    split_rows,
    sum_parallel,
    use_threads,
)


def test_results_are_ordered_and_sums_include_every_item():
    with use_threads(3):
        assert map_parallel(lambda i: i * i, range(10)) == [i * i for i in range(10)]
        assert sum_parallel(lambda s: [s.stop - s.start, 1], split_rows(1000, 130)) == [1000, 9]


def test_an_outer_limit_is_respected_and_restored():
    with threadpool_limits(1), use_threads():
        assert get_worker_count() == 1
        assert set(map_parallel(lambda _: threading.get_ident(), range(4))) == {
            threading.get_ident()
        }
    initial_limits = [library["num_threads"] for library in threadpool_info()]
    with pytest.raises(ZeroDivisionError), use_threads(2):
        map_parallel(lambda i: 1 / (i - 1), range(6))
    assert [library["num_threads"] for library in threadpool_info()] == initial_limits


def get_blas_limits():
    return {
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


def run_on_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def get_limits_in_job():
    with use_threads(2):
        return get_blas_limits(), get_worker_count()


def test_a_job_releases_ownership_of_the_blas_limit():
    def get_limits_under_user_limit():
        with threadpool_limits(1):
            return get_blas_limits()

    assert get_limits_in_job() == run_on_thread(get_limits_in_job) == ({1}, 2)
    assert run_on_thread(get_limits_under_user_limit) == {1}


def test_overlapping_jobs_restore_the_limit_whichever_ends_last():
    initial_limits, entered, first_ended = get_blas_limits(), threading.Event(), threading.Event()

    def run_second_job():
        with use_threads():
            entered.set()
            first_ended.wait()
            return get_blas_limits()

    with ThreadPoolExecutor(1) as pool:
        with use_threads():
            second_job = pool.submit(run_second_job)
            entered.wait()
        first_ended.set()
        assert second_job.result() == {1} and get_blas_limits() == initial_limits


def test_workers_never_call_a_multithreaded_blas():
    with threadpool_limits(2):
        limits, count = run_on_thread(get_limits_in_job)
    assert limits == {1} or count == 1


def test_a_thread_local_limit_is_set_on_every_worker(monkeypatch):
    class ThreadLocalLibrary(threading.local):
        count = 8

        def get_num_threads(self):
            return self.count

        def set_num_threads(self, count):
            self.count = count

    library, libraries = ThreadLocalLibrary(), blas_threads._get_libraries()
    monkeypatch.setattr(
        blas_threads, "_get_libraries", lambda: libraries._replace(per_thread=[library])
    )
    monkeypatch.setattr(threads, "_get_pool", threads._get_pool.__wrapped__)
    with use_threads(2):
        assert map_parallel(lambda _: library.count, range(2)) == [1, 1]
    assert library.count == 8


def test_nested_calls_divide_the_workers_and_never_deadlock():
    def sum_squares(count):
        return get_worker_count(), sum(map_parallel(lambda i: i * i, range(count)))

    with use_threads(64):
        assert map_parallel(sum_squares, [50] * 4) == [(16, 40_425)] * 4


def test_the_default_count_respects_a_cpu_quota(monkeypatch):
    monkeypatch.setattr(blas_threads, "_count_cpus", blas_threads._count_cpus.__wrapped__)
    monkeypatch.setattr(blas_threads.joblib, "cpu_count", lambda: 1)
    with threadpool_limits(2), use_threads():
        assert get_worker_count() == 1


@pytest.mark.parametrize(("limit", "expected"), [("3", 3), ("", 8)])
def test_a_blas_with_no_api_is_limited_by_its_environment_variable(limit, expected, monkeypatch):
    libraries = blas_threads._get_libraries()._replace(per_thread=[], shared=[])
    monkeypatch.setattr(blas_threads, "_get_libraries", lambda: libraries)
    monkeypatch.setattr(blas_threads, "_count_cpus", lambda _: 8)
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", limit)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with use_threads():
        assert get_worker_count() == expected
