"""Numba compilation, with an on-disk cache where one is writable."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm
from numba import njit
from numba.core.caching import FunctionCache
from numba.core.compiler import Compiler

# Every compiled function, and every helper or formula that one inlines, is under this directory.
SOURCE_DIRECTORY = Path(__file__).parent


@cache
def hash_sources(directory: Path) -> str:
    """Return a digest of the Python files under `directory`."""
    sources = (path.read_bytes() for path in sorted(directory.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


class _OptionalCache(FunctionCache):
    """Numba's cache, which recompiles after an edit to a helper, and never raises.

    Numba checks only the file that defines a function, and raises on a damaged file or a full disk.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)  # type: ignore[no-untyped-call]
        index = self._cache_file
        index._source_stamp = index._source_stamp, hash_sources(SOURCE_DIRECTORY)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)  # type: ignore[no-untyped-call]
        except Exception:  # Unpickling a damaged file can raise anything.
            with suppress(OSError):
                self.flush()  # type: ignore[no-untyped-call]
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]


class _SinglePassCompiler(Compiler):
    """Skips LLVM's function passes, which the module passes repeat, and so compiles sooner."""

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = state.targetctx.codegen().create_library(state.func_id.func_qualname)
        state.library.enable_object_caching()
        state.library._optimize_functions = lambda module: None
        return super().define_pipelines()  # type: ignore[no-untyped-call]


class _SimdCompiler(_SinglePassCompiler):
    """Runs only LLVM's clean-up passes. On explicit SIMD, the others add only compile time."""

    def define_pipelines(self) -> Any:
        pipelines, library = super().define_pipelines(), self.state.library
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_new_gvn_pass()
        passes.add_loop_rotate_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        library._optimize_final_module = lambda: passes.run(
            library._final_module, library.codegen._pass_builder()
        )
        return pipelines


def build_compiler(
    *fastmath: str, allocates: bool = True, is_simd: bool = False
) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator for loops that release the GIL, with some of LLVM's fast-math flags.

    A function with `allocates=False` creates no array, and has no reference counting in its loops.
    With `is_simd` too, LLVM neither vectorises nor unrolls its loops, and inlines no call.
    """
    pipeline_class = _SimdCompiler if is_simd else _SinglePassCompiler
    options: Any = {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": set(fastmath),
        "no_cfunc_wrapper": True,
        "_nrt": allocates,
        "pipeline_class": Compiler if allocates else pipeline_class,
    }

    def compile_function(function: Callable[..., Any]) -> Any:
        dispatcher = njit(**options)(function)
        with suppress(RuntimeError):  # Numba finds no writable directory.
            dispatcher._cache = _OptionalCache(function)
        if not allocates:
            return dispatcher

        @wraps(function)
        def call_dispatcher(*arguments: Any) -> Any:
            try:
                return dispatcher(*arguments)
            except SystemError as error:
                # Returning an array runs Python code, and Numba does not expect Ctrl-C there.
                cause: BaseException | None = error
                while isinstance(cause, SystemError):
                    cause = cause.__cause__
                if isinstance(cause, KeyboardInterrupt):
                    raise cause from None
                raise

        return call_dispatcher

    return compile_function
