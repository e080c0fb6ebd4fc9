"""The state of every patch in this process."""

import importlib
import importlib.util
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType

import wrapt

from unstall.engine.binding import Binding, Slot
from unstall.engine.fit import misfit
from unstall.engine.patch import Patch, PatchStatus
from unstall.engine.settings import Settings
from unstall.errors import UnstallError

_log = logging.getLogger("unstall")


class PatchSet:
    def __init__(self) -> None:
        self.settings = Settings()
        self._patches: Sequence[Patch] = ()
        self._settled: dict[str, PatchStatus] = {}
        self._bindings: list[Binding] = []
        self._watched: set[str] = set()
        self._imported: set[str] = set()

    def apply(self, patches: Sequence[Patch], settings: Settings) -> None:
        """`patches` lists each patch after those that it requires."""
        if (patches, settings) == (self._patches, self.settings):
            return
        self.revert()
        self._patches, self.settings = patches, settings
        for patch in patches:
            if patch.name not in settings.switched_off:
                self._watch(patch)
        self._settle()
        for status in self.statuses():
            if status.name in settings.demanded and status.state not in ("applied", "off"):
                self.revert()
                raise UnstallError(f"patch {status.name} cannot be applied: {status.reason}")

    def revert(self) -> None:
        while self._bindings:
            self._bindings.pop().undo()
        self._patches, self._settled, self.settings = (), {}, Settings()

    def statuses(self) -> list[PatchStatus]:
        return [self.status(patch) for patch in self._patches]

    def status(self, patch: Patch) -> PatchStatus:
        if not self._patches:
            return PatchStatus(patch.name, "off", "unstall.apply() is not in force")
        if patch.name in self._settled:
            return self._settled[patch.name]
        if patch.name in self.settings.switched_off:
            return PatchStatus(patch.name, "off", self.settings.switched_off[patch.name])
        for needed in map(self.status, patch.requires):
            if needed.state != "applied":
                return PatchStatus(patch.name, needed.state, f"needs {needed.name}: {needed.reason}")
        package = patch.library.package
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            return PatchStatus(patch.name, "skipped", f"{package} is not installed")
        missing = ", ".join(sorted(_modules(patch) - self._imported))
        return PatchStatus(patch.name, "waiting", f"{missing} is not imported yet")

    def _watch(self, patch: Patch) -> None:
        for module in sorted(_modules(patch) - self._watched):
            self._watched.add(module)
            wrapt.register_post_import_hook(self._on_import, module)
        if patch.name in self.settings.demanded:
            for module in sorted(_modules(patch)):
                with suppress(ImportError):  # apply() reports the patch's state
                    importlib.import_module(module)

    def _on_import(self, module: ModuleType) -> None:
        self._imported.add(module.__name__)
        self._settle()

    def _settle(self) -> None:
        for patch in self._patches:
            ready = _modules(patch) <= self._imported and all(self.status(p).state == "applied" for p in patch.requires)
            if ready and self.status(patch).state == "waiting":
                self._settled[patch.name] = self._bind(patch)

    def _bind(self, patch: Patch) -> PatchStatus:
        # Every target is checked before the first is touched, so no patch is ever half applied.
        if reason := misfit(patch):
            _log.warning("unstall: skipping patch %s: %s", patch.name, reason)
            return PatchStatus(patch.name, "skipped", reason)
        self._bindings += [Binding(Slot.find(t.path), t.wrapper) for t in patch.targets if t.wrapper]
        return PatchStatus(patch.name, "applied")


def _modules(patch: Patch) -> set[str]:
    # The package too: it has its version only once its own import has finished.
    return {patch.library.package, *(target.module for target in patch.targets)}


engine = PatchSet()
