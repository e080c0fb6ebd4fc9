"""Every preflight check, on a process that has loaded its NCCL. `unstall doctor` and the training script share them."""

import os
from collections.abc import Iterator

from packaging.version import Version

from unstall.doctor import job_checks, nccl_release, net_plugin, watchdog_variables
from unstall.doctor.finding import Finding, pin_command
from unstall.doctor.job_checks import Config
from unstall.nccl import defects, pin
from unstall.nccl.defects import LEVELS
from unstall.nccl.library import Nccl
from unstall.nccl.torch_build import TorchBuild


def run(build: TorchBuild | None, nccl: Nccl | None, config: Config | None, may_bypass: bool) -> list[Finding]:
    """The findings, worst first."""
    found: list[Finding | None] = []
    if nccl:
        setups = defects.setups_present(cuda_graphs=job_checks.uses_cuda_graphs(config or {}))
        found += [*nccl_release.findings(nccl.version, setups, nccl.static), net_plugin.check(nccl, may_bypass)[0]]
    if build:
        found += watchdog_variables.findings(build.version, os.environ, build.is_snapshot)
        found += torch_defects(build.version, config or {})
    if config:
        found += job_checks.findings(config)
    return worst_first(found)


def worst_first(findings: list[Finding | None]) -> list[Finding]:
    return sorted(filter(None, findings), key=lambda finding: LEVELS.index(finding.level))


def idle_pin(build: TorchBuild) -> Finding | None:
    reason = pin.why_not_in_force(build)
    if reason is None:
        return None
    fix = {
        pin.TOO_LATE: "put `unstall run --` before the command, or run `unstall apply` once",
        pin.PRELOADED: "unset LD_PRELOAD",
    }.get(reason, f"unset {pin.VARIABLE}; unstall nccl unpin; {pin_command()}")
    what = f"The pinned NCCL, {pin.chosen()}, is not in force: {reason}."
    return Finding("pin_not_in_force", "warning", what, "For the whole life of this process.", fix)


def torch_defects(torch: Version, config: Config) -> Iterator[Finding]:
    if Version("2.4") <= torch < Version("2.6"):
        yield Finding(
            "abort_at_exit",
            "warning" if job_checks.uses_unbatched_sends(config) else "note",
            f"torch {torch} takes a rank for a device index as it shuts down, and fails with `invalid device ordinal`.",
            "At exit, after an unbatched send or receive between ranks at or above the node's GPU count.",
            "put `unstall run --` before the command, for its orderly_exit patch; or pip install 'torch>=2.6'",
            "https://github.com/pytorch/pytorch/issues/146021",
        )
    if torch < Version("1.9"):
        yield Finding(
            "legacy_profiler",
            "error" if job_checks.get(config, "trainer.profiler") == "pytorch" else "note",
            f"The CUDA profiler of torch {torch} makes a context on every GPU, and deadlocks with a peer's collective.",
            "When a multi-GPU job profiles with use_cuda=True.",
            "pip install 'torch>=1.9'; or profile with use_cuda=False",
            "https://github.com/pytorch/pytorch/issues/48987",
        )
