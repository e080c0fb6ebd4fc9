"""The loaded native library."""

import ctypes

from nullgpu.errors import NullGpuError

_library: ctypes.CDLL | None = None


def load() -> None:
    """Put the library's symbols ahead of CUDA's and NCCL's. This works only before torch is imported."""
    from nullgpu.build import library_path

    global _library
    # PyDLL keeps the GIL: our own entry points never block, and some are called for every operator.
    _library = ctypes.PyDLL(str(library_path()), mode=ctypes.RTLD_GLOBAL)
    _library.nullgpu_set_kernel_seconds.argtypes = [ctypes.c_double]
    _library.nullgpu_set_grace_seconds.argtypes = [ctypes.c_double]


def native() -> ctypes.CDLL:
    if _library is None:
        raise NullGpuError("no GPUs are being emulated. Start the program with `nullgpu --`, and import torch first.")
    return _library
