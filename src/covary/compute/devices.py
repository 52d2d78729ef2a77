"""Selection and validation of the device that a job runs on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy import torch

from covary.compute.dispatch import activate_namespace
lazy from covary.compute.torch import Namespace


@contextmanager
def use_device(name: str) -> Iterator[None]:
    """Run a job on "cpu", on "cuda" or "cuda:N", or on "torch-cpu": PyTorch without a GPU."""
    device = None if name == "cpu" else _open_device(name)
    memory_error_type = device.OutOfMemoryError if device else ()
    try:
        with activate_namespace(device):
            yield
    except memory_error_type as error:
        raise MemoryError(
            f"device={name!r} ran out of memory; use fewer inducing points or neighbours, a "
            "smaller batch_size, or device='cpu'"
        ) from error


def _open_device(name: str) -> Any:
    kind, colon, index = str(name).partition(":")
    if name != "torch-cpu" and not (kind == "cuda" and (index.isdigit() or not colon)):
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'torch-cpu', not {name!r}")
    try:
        version = torch.__version__  # The first use resolves the lazy import.
    except ImportError:
        raise ValueError(
            f"device={name!r} needs PyTorch; install the extra, covary[cuda]"
        ) from None
    if kind == "cuda" and int(index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device={name!r} is not available: PyTorch {version} sees {count} CUDA "
            "devices; use device='cpu'"
        )
    if kind == "cuda":
        return Namespace(torch.device(kind, int(index or torch.cuda.current_device())))
    return Namespace(torch.device("cpu"))
