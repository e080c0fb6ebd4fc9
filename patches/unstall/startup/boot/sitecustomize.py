"""With this folder on PYTHONPATH, Python runs this file as it starts. Nothing needs to be installed or writable."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_BOOT = os.path.dirname(os.path.abspath(__file__))
_BESIDE_UNSTALL = os.path.dirname(os.path.dirname(os.path.dirname(_BOOT)))


class _Dependencies:
    """Asked last, so the environment's own packages win. It offers ours alone, since this may be a site-packages."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        return PathFinder.find_spec(name, [_BESIDE_UNSTALL]) if name in ("packaging", "tqdm", "wrapt") else None


def _import_from(name: str, folders: "list[str]") -> None:
    spec = PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        module = sys.modules[name] = type(sys)(name)  # importlib.util would cost more than all the rest
        vars(module).update(__spec__=spec, __loader__=spec.loader, __file__=spec.origin, __package__=spec.parent)
        if spec.submodule_search_locations is not None:
            module.__path__ = spec.submodule_search_locations
        spec.loader.exec_module(module)


sys.meta_path.append(_Dependencies)
if "unstall" not in sys.modules:
    _import_from("unstall", [_BESIDE_UNSTALL])
__import__("unstall.startup.hook", fromlist=["arm"]).arm()

# Then the sitecustomize that this one hides, if there is one.
_position = next((index for index, folder in enumerate(sys.path) if os.path.abspath(folder) == _BOOT), len(sys.path))
_import_from("sitecustomize", sys.path[_position + 1 :])
