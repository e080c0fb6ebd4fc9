"""This environment's torch, as if it had come with another libnccl. Nothing in the environment changes."""

from pathlib import Path

from unstall.nccl.library import SONAME
from unstall.nccl.torch_build import TorchBuild


def overlay(folder: Path, libnccl: Path) -> Path:
    """A folder of links for PYTHONPATH. torch finds NCCL at ../../nvidia from its own libraries, so it finds ours."""
    build = TorchBuild.find()
    if build is None or not (build.folder.parent / "nvidia" / "nccl").is_dir():
        raise SystemExit("This needs PyPI's CUDA build of torch. Run `make env`, and use that Python.")
    _link_all(build.folder, folder / "torch", but="lib")
    _link_all(build.folder / "lib", folder / "torch" / "lib")
    _link_all(build.folder.parent / "nvidia", folder / "nvidia", but="nccl")
    (folder / "nvidia" / "nccl" / "lib").mkdir(parents=True)
    (folder / "nvidia" / "nccl" / "lib" / SONAME).symlink_to(libnccl.resolve())
    return folder


def _link_all(source: Path, copy: Path, but: str = "") -> None:
    copy.mkdir(parents=True)
    for entry in source.iterdir():
        if entry.name != but:
            (copy / entry.name).symlink_to(entry)
