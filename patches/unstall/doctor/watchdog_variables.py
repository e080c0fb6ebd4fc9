"""The variables that steer torch's NCCL watchdog and flight recorder. Their names changed in 2.2 and again in 2.8."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from packaging.version import Version

from unstall.doctor.finding import Finding

SOURCE = "https://github.com/pytorch/pytorch/blob/main/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"
# Each setting's spellings, oldest first, with the first torch that reads each. Later releases read the old ones too.
_RENAMED = {
    "async": {"NCCL_ASYNC_ERROR_HANDLING": "1.7", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2.2"},
    "blocking": {"NCCL_BLOCKING_WAIT": "1.4", "TORCH_NCCL_BLOCKING_WAIT": "2.2"},
    "desync": {"NCCL_DESYNC_DEBUG": "1.11", "TORCH_NCCL_DESYNC_DEBUG": "2.2"},
    "timing": {"NCCL_ENABLE_TIMING": "2.1", "TORCH_NCCL_ENABLE_TIMING": "2.2"},
    "recorder": {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2.2", "TORCH_FR_BUFFER_SIZE": "2.8"},
    "cpp_stack": {"TORCH_NCCL_TRACE_CPP_STACK": "2.2", "TORCH_FR_CPP_STACK": "2.8"},
}
_SINCE = {
    "2.1": "AVOID_RECORD_STREAMS",
    "2.2": "ENABLE_MONITORING HEARTBEAT_TIMEOUT_SEC DUMP_ON_TIMEOUT DEBUG_INFO_TEMP_FILE",
    "2.3": "COORD_CHECK_MILSEC WAIT_TIMEOUT_DUMP_MILSEC DEBUG_INFO_PIPE_FILE",
    "2.4": "NAN_CHECK RETHROW_CUDA_ERRORS HIGH_PRIORITY",
    "2.5": "LOG_CPP_STACK_ON_UNCLEAN_SHUTDOWN CUDA_EVENT_CACHE",
    "2.7": "PROPAGATE_ERROR",
    "2.10": "EXTRA_DUMP_ON_EXEC",
}
_FIRST_READ = {name: Version(first) for names in _RENAMED.values() for name, first in names.items()} | {
    f"TORCH_NCCL_{name}": Version(first) for first, names in _SINCE.items() for name in names.split()
}
_YES, _NO = ("1", "y", "yes", "t", "true"), ("0", "n", "no", "f", "false")
_NUMBERS = ("_SIZE", "_SEC", "_MILSEC", "_ERROR_HANDLING")
_RECORDER_ENTRIES = "2000"  # torch's own default from 2.11


def safe_defaults(torch: Version, is_snapshot: bool = False) -> dict[str, str]:
    """What to add to this process's environment. A setting that the user made, under any spelling, is left alone."""
    mine = {name: value for name, value in os.environ.items() if not _comes_from_torchrun(name)}

    def is_set(setting: str) -> bool:
        return any(name in mine for name in _RENAMED[setting])

    defaults: dict[str, str] = {}
    if not is_set("async") and not _is_on("blocking", torch, mine):
        # 1 first aborts the communicators, which can itself hang. 3 just ends the process.
        defaults |= dict.fromkeys(_spellings("async", torch, is_snapshot), "3" if torch >= Version("2.1") else "1")
    if torch >= Version("2.2") and not is_set("recorder"):
        defaults |= dict.fromkeys(_spellings("recorder", torch, is_snapshot), _RECORDER_ENTRIES)
    # The dump polls rank 0's store, also while ranks leave, so it is left off where the exit is already fragile.
    if torch >= Version("2.6") and "TORCH_NCCL_DUMP_ON_TIMEOUT" not in mine:
        defaults["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "1"
    return defaults


def findings(torch: Version, environment: Mapping[str, str], is_snapshot: bool = False) -> Iterator[Finding]:
    if is_snapshot:
        yield from _maybe_unread(torch, environment)
    for name, value in sorted(environment.items()):
        if finding := _misnamed(name, value, torch, environment) or _bad_value(name, value, torch):
            yield finding

    name, mode = _in_effect("async", torch, environment)
    if _is_on("blocking", torch, environment):
        blocking = _in_effect("blocking", torch, environment)[0]
        what = f"{blocking} makes the host wait for every collective, and switches asynchronous error handling off."
        yield Finding("blocking_wait", "warning", what, "At every step.", f"unset {blocking}", SOURCE)
    elif mode in ("0", "2"):
        what = f"With {name}={mode}, a collective that fails or times out does not end the process."
        when = "When a rank or a link fails: the job then holds its GPUs until someone notices."
        yield Finding("async_errors_off", "error" if mode == "0" else "warning", what, when, f"unset {name}", SOURCE)

    name, entries = _in_effect("recorder", torch, environment)
    if entries == "0":
        what = f"{name}=0 switches the flight recorder off."
        when = "After a timeout, nothing says which collective each rank was in."
        yield Finding("recorder_off", "warning", what, when, f"unset {name}", SOURCE)


def _misnamed(name: str, value: str, torch: Version, environment: Mapping[str, str]) -> Finding | None:
    if not re.match("(PY)?TORCH_|NCCL_", name) or (name in _FIRST_READ and _FIRST_READ[name] <= torch):
        return None
    meant = name if name in _FIRST_READ else _near_miss(name)
    if meant is None:
        return None
    spellings = next((names for names in _RENAMED.values() if meant in names), [meant])
    readable = [spelling for spelling in spellings if _FIRST_READ[spelling] <= torch]
    if meant == name and any(spelling in environment for spelling in readable):
        return None  # both spellings are set, so that one script suits several releases
    what, when = f"torch {torch} does not read {name}.", "Always: the setting has no effect."
    if not readable:
        fix = f"unset {name}. The feature, {meant}, needs torch {_FIRST_READ[meant]}"
        return Finding("unread_variable", "warning", what, when, fix, SOURCE)
    return Finding("unread_variable", "warning", what, when, f"unset {name}; export {readable[-1]}={value}", SOURCE)


def _near_miss(name: str) -> str | None:
    """Compared without prefixes, which all the names share, and strictly: torch has variables that we do not list."""
    stems = {_stem(known): known for known in _FIRST_READ}
    close = difflib.get_close_matches(_stem(name), stems, n=1, cutoff=0.88)
    return stems[close[0]] if close else None


def _stem(name: str) -> str:
    return re.sub("^((PY)?TORCH_)?(NCCL_|FR_)?", "", name)


def _bad_value(name: str, value: str, torch: Version) -> Finding | None:
    if name not in _FIRST_READ or name.endswith("_FILE"):
        return None
    if name in _RENAMED["async"]:
        allowed = ("0", "1", "2", "3") if torch >= Version("2.1") else ("0", "1", "2")
        fits, expected = value.strip() in allowed, f"one of {', '.join(allowed)}"
    elif name.endswith(_NUMBERS):
        fits, expected = value.strip().isdigit(), "a whole number"
    else:
        fits, expected = value.lower() in (_YES + _NO if torch >= Version("2.2") else ("0", "1")), "0 or 1"
    if fits:
        return None
    what = f"{name} is {value!r}, and torch {torch} expects {expected}."
    when = "As the first process group is made: torch then fails, or misreads it."
    return Finding("bad_variable", "warning", what, when, f"unset {name}", SOURCE)


def _spellings(setting: str, torch: Version, is_snapshot: bool) -> list[str]:
    """The newest alone, since torch warns of an old one. A snapshot may predate its release's rename, and gets both."""
    names = [name for name in _RENAMED[setting] if _FIRST_READ[name] <= torch]
    return names[-2:] if is_snapshot and _FIRST_READ[names[-1]].release == torch.release[:2] else names[-1:]


def _maybe_unread(torch: Version, environment: Mapping[str, str]) -> Iterator[Finding]:
    for setting in _RENAMED:
        if _in_effect(setting, torch, environment)[0]:
            *older, newest = _spellings(setting, torch, is_snapshot=True)
            if older and older[0] not in environment:
                what = f"This torch is a snapshot from before {torch}, and may not yet read {newest}."
                fix = f"export {older[0]}={environment[newest]}"
                yield Finding("unread_variable", "warning", what, "If so, the setting has no effect.", fix, SOURCE)


def _in_effect(setting: str, torch: Version, environment: Mapping[str, str]) -> tuple[str, str]:
    names = [name for name in _RENAMED[setting] if _FIRST_READ[name] <= torch and name in environment]
    return (names[-1], environment[names[-1]].strip()) if names else ("", "")


def _is_on(setting: str, torch: Version, environment: Mapping[str, str]) -> bool:
    return _in_effect(setting, torch, environment)[1].lower() in _YES


def _comes_from_torchrun(name: str) -> bool:
    """torchrun gives its workers mode 1 unless it was started with a value. Its own environment tells which."""
    if name not in _RENAMED["async"] or os.environ[name] != "1" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    try:
        inherited = Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0")
    except OSError:
        return False
    return not any(entry.startswith(f"{name}=".encode()) for entry in inherited)
