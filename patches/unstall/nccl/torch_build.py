"""What the installed torch was built with, read from its files. Importing it would be too late for a pin."""

import ast
import importlib.util
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.version import Version

from unstall.errors import UnstallError
from unstall.nccl import library
from unstall.nccl.elf import SharedLibrary
from unstall.nccl.library import SONAME, Nccl


@dataclass(frozen=True)
class TorchBuild:
    folder: Path
    version: Version
    """Without its suffix: NVIDIA's containers carry builds such as 2.1.0a0+29c30b1."""
    cuda: str | None
    is_snapshot: bool = False
    """Built before that release, as NVIDIA's are, so it may lack what the release added."""

    @classmethod
    def find(cls) -> "TorchBuild | None":
        # PathFinder first, because a full search would set off our own start-up hook.
        spec = PathFinder.find_spec("torch")
        if not (spec and spec.origin):
            spec = importlib.util.find_spec("torch")
        if not (spec and spec.origin and (file := Path(spec.origin).with_name("version.py")).is_file()):
            return None
        values = dict(re.findall(r"^(__version__|cuda)\b[^=\n]*= *(.+)$", file.read_text(), re.MULTILINE))
        version = Version(ast.literal_eval(values["__version__"]))
        cuda = ast.literal_eval(values.get("cuda", "None"))
        return cls(file.parent, Version(version.base_version), cuda, version.is_prerelease)

    @property
    def cuda_major(self) -> int:
        return int((self.cuda or "0").partition(".")[0])

    @cached_property
    def backend(self) -> SharedLibrary | None:
        """The library that calls NCCL."""
        path = self.folder / "lib" / "libtorch_cuda.so"
        return SharedLibrary(path) if self.cuda and path.is_file() else None

    @property
    def links_nccl_dynamically(self) -> bool:
        return self.backend is not None and SONAME in self.backend.needed()

    def nccl_symbols(self) -> set[str]:
        return {name for name in self.backend.imports() if re.match("p?nccl", name)} if self.backend else set()

    @cached_property
    def own_nccl(self) -> Nccl | None:
        """The NCCL that torch gets with no pin."""
        if self.backend is None:
            return None
        path = self._shared_nccl(self.backend.path) if self.links_nccl_dynamically else self.backend.path
        found = library.banner(SharedLibrary(path)) if path else None
        return Nccl(found[0], path.resolve(), not self.links_nccl_dynamically) if path and found else None

    @staticmethod
    def _shared_nccl(backend: Path) -> Path | None:
        try:
            listing = subprocess.run(["ldd", str(backend)], capture_output=True, text=True).stdout
        except OSError as error:
            raise UnstallError(f"cannot run ldd to find torch's NCCL: {error.strerror}.") from None
        if found := re.search(r"(/[^\n]*libnccl\.so[.\d]*) \(0x", listing):
            return Path(found[1])
        # Where the loader finds none, torch looks for NVIDIA's wheel along sys.path.
        return next((path for folder in sys.path if (path := Path(folder, "nvidia/nccl/lib", SONAME)).is_file()), None)


def nccl_in_use(build: TorchBuild | None) -> Nccl | None:
    """The NCCL behind a torch that is already loaded."""
    if build is None:
        return None
    return library.loaded() if build.links_nccl_dynamically else build.own_nccl
