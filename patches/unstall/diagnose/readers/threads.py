"""Chooses, among the threads of a dump, the one that trains. The others look alike on every rank."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from unstall.diagnose.evidence import Frame, Source
from unstall.frames.owner import printed_path

_TRAINS = {"_run_stage", "_fit_impl", "training_step", "train_step", "pretrain", "_inner_training_loop", "train_func"}
_MAIN = {"<module>", "Py_RunMain", "Py_BytesMain", "__libc_start_main", "__libc_start_call_main", "spawn_main"}
_BACKGROUND = {"_bootstrap_inner", "start_thread", "clone", "clone3", "__clone", "__clone3", "thread_run"}
_SERVANT_FILES = re.compile(
    r"resource_tracker\.py|compile_worker|wandb/sdk/service|wandb/__main__|concurrent/futures/process"
)
_LAUNCHERS = (
    "distributed/launcher/api.py",
    "elastic/agent/server/api.py",
    "distributed/run.py",
    "distributed/launch.py",
    "deepspeed/launcher/launch.py",
    "deepspeed/launcher/runner.py",
    "accelerate/commands/launch.py",
)
_HELPER_PROGRAMS = re.compile(
    r"(?:^|/)bin/(?:wandb|pip[\d.]*|conda|mamba|tensorboard|hf|huggingface-cli|jupyter[\w-]*|mlflow|aws|gsutil|gpustat)$"
    r"|^wandb/(?:__main__|sdk/internal/|sdk/service/)"
)
_CLEANS_UP = {"_run_finalizers", "__del__", "_feed", "_serve", "_exitfunc"}
_STARTS_A_RANK = {"_wrap", "_wrapping_function"}


@dataclass
class Thread:
    source: Source
    name: str = ""
    state: str = ""
    frames: list[Frame] = field(default_factory=list)

    def is_surely_main(self) -> bool:
        return self.name == "MainThread" or any(frame.function in _MAIN for frame in self.frames[-8:])

    def claim(self) -> int:
        """How likely it is to be the thread that trains, from 0 (it is not) to 3."""
        functions = {frame.function for frame in self.frames}
        if functions & _TRAINS:
            return 3
        if functions and self.is_surely_main():
            return 2
        return int(bool(functions) and not self.name and not functions & _BACKGROUND)


@lru_cache(maxsize=1 << 14)
def frame_at(function: str, file: str, line: str | int | None) -> Frame:
    """One object for equal frames, with py-spy's `Queue.get` cut to the `get` that other tools print."""
    frame = Frame("??" if function.startswith("0x") else function.strip()[:160], printed_path(file), int(line or 0))
    return frame._replace(function=frame.function.rpartition(".")[2]) if frame.is_python else frame


def py_spy_state(is_active: bool, owns_gil: bool) -> str:
    return "idle" if not is_active else "active+gil" if owns_gil else "active"


def is_launcher(frames: tuple[Frame, ...]) -> bool:
    return any(
        frame.file.endswith(_LAUNCHERS)
        or (frame.function == "join" and frame.file.endswith("multiprocessing/spawn.py"))
        for frame in frames
    )


def is_helper(frames: tuple[Frame, ...]) -> bool:
    """A tool that a batch script runs beside the job, a service that a library starts, or a clean-up routine."""
    is_clean_up = bool(frames) and frames[-1].function in _CLEANS_UP
    return is_clean_up or any(_HELPER_PROGRAMS.search(frame.file) for frame in frames[-4:])


def is_no_rank(frames: tuple[Frame, ...]) -> bool:
    """A launcher or a helper. A forked worker shows its parent's frames below its own, so only its own count."""
    for frame in frames:
        if frame.function in _STARTS_A_RANK and "multiprocessing" in frame.file:
            return False
        if frame.function == "_worker_loop" or (frame.function == "_launch" and "popen_fork" in frame.file):
            return True
    return is_launcher(frames) or any(_SERVANT_FILES.search(frame.file) for frame in frames[-6:])
