"""Load a chosen libnccl before torch. The loader then gives torch that one, which has the soname it asks for."""

import os
import sys
from pathlib import Path

from unstall import settings
from unstall.errors import UnstallError
from unstall.nccl import library, plugin
from unstall.nccl.library import SONAME, Nccl
from unstall.nccl.torch_build import TorchBuild, nccl_in_use

VARIABLE = settings.variable_name("nccl")
PRELOADED = "LD_PRELOAD names another libnccl"
TOO_LATE = "torch, or another user of NCCL, was imported first"

_loaded: Path | None = None


def default_folder() -> Path:
    return Path(sys.prefix, "share", "unstall", "nccl")


def named() -> str:
    """The variable's text, which is empty if it is unset."""
    given = settings.from_environment("nccl")
    return given.value if given else ""


def switched_off_by() -> str | None:
    if settings.is_off():
        return "UNSTALL=off"
    return f"{VARIABLE}=off" if settings.is_off(VARIABLE) else None


def chosen() -> Path | None:
    """The library that the variable or this environment's pin names."""
    if switched_off_by():
        return None
    stored = default_folder() / SONAME
    if not (named() or stored.exists()):
        return None
    try:
        return library.open_nccl(library.locate(Path(named() or stored))).path.resolve()
    except UnstallError as error:
        if named():
            raise UnstallError(f"{VARIABLE}: {error} Name a libnccl or its folder, or unset the variable.") from None
        raise UnstallError(f"the pinned NCCL is broken: {error} Run `unstall nccl unpin`, then pin again.") from None


def misfit(path: Path, build: TorchBuild) -> str | None:
    """Why this torch must not get that library. Asked at every start, since torch may have changed under the pin."""
    if not build.links_nccl_dynamically:
        return (
            "torch links NCCL statically, so only another build of torch can change it"
            if build.own_nccl
            else ("this torch is built without NCCL")
        )
    candidate = library.open_nccl(path)
    found = library.banner(candidate)
    if found is None:
        return f"{path} does not state its version"
    version, cuda = found
    if build.own_nccl and version < build.own_nccl.version:
        return f"NCCL {version} is older than torch's own {build.own_nccl.version}, and a pin never downgrades"
    if cuda > build.cuda_major:
        return f"this NCCL {version} is built for CUDA {cuda}, and torch for CUDA {build.cuda}"
    if candidate.soname() != SONAME:
        return f"its soname is {candidate.soname()}, and torch asks for {SONAME}"
    if missing := sorted(build.nccl_symbols() - candidate.exports()):
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        return f"NCCL {version} lacks {', '.join(missing[:5])}{more}, which torch {build.version} needs"
    if build.own_nccl and (lost := plugin.lost_by_upgrade(build.own_nccl, version)):
        return (
            f"NCCL {version} cannot load the net plugin {lost.path}, whose newest interface is v{lost.interface}, and "
            "would fall back to a slower network. Install a newer plugin, or pin an older release"
        )
    return None


def load() -> None:
    """Call it before torch is imported. It does nothing if that is too late; `why_not_in_force` then says so."""
    global _loaded
    path = chosen()
    if path and named():
        os.environ[VARIABLE] = str(path)  # a relative one would be lost when Hydra changes the folder
    if path and library.loaded() is None and (build := TorchBuild.find()) and not misfit(path, build):
        library.load(path)
    if path and (in_use := library.loaded()) and in_use.path == path:
        _loaded = path


def is_loaded(nccl: Nccl) -> bool:
    """Whether that library is the pin. It reads no file, so it cannot fail in mid-job."""
    return nccl.path == _loaded


def why_not_in_force(build: TorchBuild) -> str | None:
    """Once torch is loaded: why it does not use the pin. None if it does, or if there is no pin."""
    path, in_use = chosen(), nccl_in_use(build)
    if path is None or (in_use and in_use.path == path):
        return None
    if reason := misfit(path, build):
        return reason
    if "libnccl" in os.environ.get("LD_PRELOAD", ""):
        return PRELOADED
    return TOO_LATE
