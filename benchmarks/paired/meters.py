"""What to measure inside a rank. turns.py says how a meter runs."""

import re
import statistics
import time
from collections import Counter, defaultdict
from typing import Any

import torch

import nullgpu
from nullgpu import control
from paired import machine
from paired.turns import Steps, skip
from unstall.trace.sync_recorder import SyncRecorder
from unstall.watch.inside import session

_FOLDERS = re.compile(r".*(-packages/|/(?=(patches|benchmarks|nullgpu)/))")


def step_time(steps: int, module: Any) -> Steps:
    """Seconds a step, of all this process's threads and on the wall."""
    yield  # the first step of a turn has no earlier one to finish
    torch.cuda.synchronize()
    cpu, wall = time.process_time(), time.perf_counter()
    yield from skip(steps)
    cpu = time.process_time() - cpu
    torch.cuda.synchronize()
    return {"cpu": cpu / steps, "wall": (time.perf_counter() - wall) / steps}


def step_time_without_marks(steps: int, module: Any) -> Steps:
    """The same, with the watchdog's device marks off. Stock has none, and runs as ever."""
    if session.recorder is None:
        return (yield from step_time(steps, module))
    session.recorder.mark_collectives_on(None)
    seconds = yield from step_time(steps, module)
    session.recorder.mark_collectives_on(module.device.index)
    return seconds


def syncs(steps: int, module: Any) -> Steps:
    """Waits for the current step's work, a step, by call site."""
    return (syncs_seen_by_nullgpu if machine.emulated() else syncs_seen_by_torch)(steps, module)


def syncs_seen_by_nullgpu(steps: int, module: Any) -> Steps:
    with nullgpu.record_waits() as waits:
        for _ in range(steps):
            nullgpu.next_step()
            yield
    return per_step(Counter(wait.site for wait in waits if wait.steps_old == 0), steps)


def syncs_seen_by_torch(steps: int, module: Any) -> Steps:
    recorder = SyncRecorder()
    for _ in range(steps):
        with recorder.step():
            yield
    return per_step(Counter(f"{site.file}:{site.line}" for site in recorder.counts.elements()), steps)


def per_step(sites: Counter[str], steps: int) -> dict[str, float]:
    """Sites lose the part of their path that belongs to this machine."""
    return {_FOLDERS.sub("", site): count / steps for site, count in sites.most_common()}


def log_cost(calls: int, module: Any) -> Steps:
    """The median CPU seconds of a `self.log` call, by kind of value. The device is idle, so stock never waits."""
    on_device = torch.ones((), device=module.device)
    seconds = defaultdict(list)
    for kind in ("number", "device tensor", "sync_dist"):
        for call in range(calls):
            value = call / 7 if kind == "number" else on_device
            start = time.thread_time()
            module.log(f"cost of {kind}", value, sync_dist=kind == "sync_dist", batch_size=1)
            seconds[kind].append(time.thread_time() - start)
    yield
    return {kind: statistics.median(each) for kind, each in seconds.items()}


def use_cpu_clock(module: Any) -> Steps:
    control.use_cpu_clock()
    yield


def busy_time(kernel_seconds: float, steps: int, module: Any) -> Steps:
    """Seconds a step: the emulated device's work, the same with its idle time, and the host's CPU time."""
    nullgpu.set_kernel_time(kernel_seconds)
    control.take_busy_time()  # starts the count before work is queued that it would miss
    yield from skip(2)  # the queue fills, and the ranks fall into step
    control.take_busy_time()
    cpu = time.process_time()
    yield from skip(steps)
    busy, elapsed = control.take_busy_time()
    nullgpu.set_kernel_time(0)
    return {"busy": busy / steps, "elapsed": elapsed / steps, "cpu": (time.process_time() - cpu) / steps}
