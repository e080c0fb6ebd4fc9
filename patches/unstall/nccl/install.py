"""Fetch a fixed NCCL, prove that torch runs on it, and only then put it in the pin's folder."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

from packaging.version import Version

from unstall.errors import UnstallError
from unstall.nccl import defects, library, pin
from unstall.nccl.library import SONAME
from unstall.nccl.torch_build import TorchBuild

_TRIAL = """\
import sys
sys.path[:0] = sys.argv[1:]
from unstall.nccl import library, pin
pin.load()
import torch
print(library.loaded().path)
"""


def install(folder: Path, source: Path | None, wanted: Version | None) -> tuple[Version, bool]:
    """The version that jobs now get, and whether this call installed it."""
    build = TorchBuild.find()
    if build is None or build.backend is None:
        raise UnstallError(f"{sys.executable} has no CUDA build of torch. Run this with the Python that runs the job.")
    if not build.links_nccl_dynamically:
        raise UnstallError(f"cannot pin: {pin.misfit(build.backend.path, build)}.")
    own, pinned = build.own_nccl.version if build.own_nccl else None, _working_pin(folder, build)
    if source is None and wanted is None:
        wanted = defects.recommended(pinned or own)
        if (current := pinned or own) and current >= wanted:
            return current, False
    if wanted and (newest := pinned or own) and wanted < newest:
        raise UnstallError(f"NCCL {wanted} is older than the {newest} that jobs get now, and a pin never downgrades.")

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".incoming-") as scratch:
            candidate = Path(scratch, SONAME)
            if source is None:
                download(f"nvidia-nccl-cu{build.cuda_major}=={wanted}", candidate)
            else:
                _copy(source.expanduser(), candidate)
            version = _vet(candidate, build, pinned)
            candidate.chmod(0o755)  # the job may run as another user
            candidate.replace(folder / SONAME)  # a running job keeps the file that it has mapped
    except OSError as error:
        raise UnstallError(
            f"cannot write to {folder} ({error.strerror}). Use `--into FOLDER`, and export {pin.VARIABLE}=FOLDER."
        ) from None
    return version, True


def remove(folder: Path) -> bool:
    """Returns whether anything changed."""
    path = folder / SONAME
    if not os.path.lexists(path):
        return False
    try:
        path.unlink()
    except OSError as error:
        raise UnstallError(f"cannot remove {path} ({error.strerror}). Set {pin.VARIABLE}=off instead.") from None
    return True


def _working_pin(folder: Path, build: TorchBuild) -> Version | None:
    try:
        found = None if pin.misfit(folder / SONAME, build) else library.banner(library.open_nccl(folder / SONAME))
    except UnstallError:  # none, or a broken one that is about to be replaced
        return None
    return found[0] if found else None


def download(requirement: str, candidate: Path) -> None:
    unpacked = candidate.with_name("wheel")
    command = [*_installer(), "--quiet", "--no-deps", "--only-binary", ":all:", "--target", str(unpacked), requirement]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise UnstallError(
            f"cannot fetch {requirement}:\n{result.stderr.strip()[-600:]}\nWith no network here, run "
            f"`pip download --no-deps {requirement}` elsewhere, and give the wheel to `--from`."
        )
    shutil.copyfile(library.locate(unpacked), candidate)  # not a move: uv links its files to its cache


def _installer() -> list[str]:
    """An environment that uv made has no pip, but any pip can fetch this wheel."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    if pip := shutil.which("pip3") or shutil.which("pip"):
        return [pip, "install"]
    raise UnstallError("neither pip nor uv is installed. Download the wheel elsewhere, and give it to `--from`.")


def _copy(source: Path, candidate: Path) -> None:
    if not (source.is_file() and (source.suffix == ".whl" or zipfile.is_zipfile(source))):
        shutil.copyfile(library.open_nccl(library.locate(source)).path, candidate)
        return
    try:
        with zipfile.ZipFile(source) as wheel:
            member = next((name for name in wheel.namelist() if Path(name).name == SONAME), None)
            if member is None:
                raise UnstallError(f"{source} holds no {SONAME}. Give an nvidia-nccl wheel.")
            with wheel.open(member) as packed, open(candidate, "wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise UnstallError(f"{source} is cut short or damaged. Copy or download it again.") from None


def _vet(candidate: Path, build: TorchBuild, pinned: Version | None) -> Version:
    found = library.banner(library.open_nccl(candidate))
    if (reason := pin.misfit(candidate, build)) or found is None:
        raise UnstallError(f"cannot pin: {reason}.")
    version = found[0]
    if pinned and version < pinned:
        raise UnstallError(
            f"NCCL {version} is older than the pinned {pinned}, and a pin never downgrades. Unpin first."
        )
    for defect in defects.checked_in(version):
        if defect.level_with(defects.setups_present()) == "error":
            raise UnstallError(
                f"cannot pin NCCL {version}, which has a known defect. {defect.what} NCCL {defect.fixed} fixes it."
            )

    environment = os.environ | {pin.VARIABLE: str(candidate), "UNSTALL": "on"}
    command = [sys.executable, "-c", _TRIAL, str(Path(__file__).resolve().parents[2])]
    trial = subprocess.run(command, env=environment, capture_output=True, text=True)
    if trial.returncode:
        raise UnstallError(f"cannot pin: torch does not start on NCCL {version}.\n{trial.stderr.strip()[-600:]}")
    if (in_use := trial.stdout.splitlines()[-1]) != str(candidate.resolve()):
        raise UnstallError(f"cannot pin: {shlex.quote(in_use)} is loaded first. Take it out of LD_PRELOAD.")
    return version
