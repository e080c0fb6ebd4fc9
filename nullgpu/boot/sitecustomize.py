"""Python runs this at start-up, because `nullgpu` puts its folder first on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

_BOOT = os.path.dirname(os.path.abspath(__file__))


def _import_from(name: str, folders: list[str]) -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


# By path: the command may be another environment's Python, in which nullgpu is not installed.
_import_from("nullgpu", [os.path.dirname(os.path.dirname(_BOOT))])
importlib.import_module("nullgpu.activate").install()
# Then the sitecustomize that this one hides, if there is one.
_position = next((index for index, folder in enumerate(sys.path) if os.path.abspath(folder) == _BOOT), len(sys.path))
_import_from("sitecustomize", sys.path[_position + 1 :])
