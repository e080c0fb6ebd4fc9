"""What the job needs from this Python environment."""

import importlib
import importlib.util
import os
import sys
import sysconfig

from unstall.errors import UnstallError

_GET_NEMO = "Use a NeMo 1.21 container, or run `make env` in the unstall checkout and use .venvs/nemo-1.21/bin/python."


def require_nemo() -> None:
    if importlib.util.find_spec("nemo") is None:
        raise UnstallError(f"NeMo is not installed for {sys.executable}. {_GET_NEMO}")


def allow_import_without_gpu() -> None:
    """megatron-core 0.15 compiles a kernel as it is imported, and fails if it finds no GPU to compile for."""
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "8.0")


def require_megatron() -> None:
    """NeMo hides these import errors, and later blames the wrong package."""
    for module in ("apex.transformer", "amp_C", "transformer_engine", "megatron.core"):
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UnstallError(
                f"NeMo's GPT model needs {module}, which does not import ({error}). "
                "Use a NeMo container, or build apex and Transformer Engine as NeMo's README describes."
            ) from None


def build_helpers_for_this_python() -> None:
    """NeMo compiles its dataset helper for the `python3` on PATH, which is another Python unless ours is activated."""
    if importlib.util.find_spec("pybind11") is None or "LIBEXT=" in os.environ.get("MAKEFLAGS", ""):
        return
    folders = (sysconfig.get_path("include"), importlib.import_module("pybind11").get_include())
    # The quotes are for the shell, and the backslashes for make.
    includes = " ".join(f"-I'{folder}'" for folder in folders).replace(" ", "\\ ")
    os.environ["MAKEFLAGS"] = f"LIBEXT={sysconfig.get_config_var('EXT_SUFFIX')} CPPFLAGS={includes}"
