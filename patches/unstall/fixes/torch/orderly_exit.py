"""Tearing NCCL down can fail a run that has finished. NCCL's abort can hang, and torch 2.4.0 to 2.5.1 take a rank for a
device index in theirs. It happens in `destroy_process_group`, or else in the groups' destructors as Python exits.

`destroy_process_group` now runs with a time limit, and its failure is a warning. At exit we stop the profilers, flush
the logs, and keep the destructors from running: the operating system frees all that they would.
"""

import atexit
import sys
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from unstall import settings
from unstall.device.lazy_torch import torch
from unstall.engine import Patch, Target, engine
from unstall.fixes.torch import NEW_GROUP, TORCH, is_nccl
from unstall.messages import warn
from unstall.ranks import leaving
from unstall.ranks.store import Barrier, attempt_store

_groups: "weakref.WeakKeyDictionary[Any, timedelta]" = weakref.WeakKeyDictionary()  # each with its timeout
_given_up = False


def teardown_limit() -> float:
    return settings.given("teardown_seconds", None, 60).seconds()


def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    made = original(*args, **kwargs)
    if is_nccl(args, kwargs) and isinstance(made[0], torch.distributed.ProcessGroup):
        if not _groups:
            teardown_limit()  # a mistake in it should show now, and not after the run
            atexit.unregister(_at_exit)
            atexit.register(_at_exit)
        _groups[made[0]] = kwargs.get("timeout") or torch.distributed.constants.default_pg_timeout
    return made


def _at_exit() -> None:
    if engine.status(PATCH).state == "applied":
        leaving.stop_profilers()
        leaving.flush_logs()
        if not _meets_in_a_file():
            leaving.keep_alive(_groups)


def _meets_in_a_file() -> bool:
    """Only the store's destructor removes that file, and a stale one breaks the next run."""
    if not torch.distributed.is_initialized():
        return False
    store = torch.distributed.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return isinstance(store, torch.distributed.FileStore)


def _destroy(original: Callable[..., None], group: Any = None) -> None:
    global _given_up
    distributed = torch.distributed
    if not (_groups and distributed.is_initialized() and group in (None, distributed.group.WORLD)):
        return original(group)
    if _given_up:
        return
    if not threading.main_thread().is_alive():  # Lightning calls it as Python exits
        leaving.stop_profilers()
    leaving.flush_logs()
    if problem := _run_bounded(lambda: _tear_down(original)):
        _given_up = True
        leaving.keep_alive(_groups)
        leaving.skip_native_cleanup()
        warn(f"destroy_process_group {problem}. The exit code is not affected.")


def _tear_down(destroy: Callable[[], None]) -> None:
    if torch.__version__ < "2.2":
        _abort_communicators()
    destroy()


def _abort_communicators() -> None:
    """torch 2.1 would do so in the destructors, holding the GIL, so that no thread could keep the time."""
    for group in list(_groups):
        backend = group._get_backend(torch.device("cuda"))
        if hasattr(backend, "_abort") and hasattr(group, "_wait_for_pending_works"):
            group._wait_for_pending_works()  # or the watchdog takes the abort for a failure of work that it still lists
            backend._abort()


def _run_bounded(teardown: Callable[[], None]) -> str | None:
    """What went wrong, if anything."""
    errors: list[BaseException] = []
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    # A peer that is still working may need this rank's queued collectives, so the clock waits for it. A rank that is
    # dying of an exception owes nobody anything.
    unwinding = sys.exc_info()[1]
    dying = hasattr(sys, "last_value") or not (unwinding is None or isinstance(unwinding, SystemExit))
    everyone_is_leaving = (lambda: True) if dying else _announce_leaving()

    def run() -> None:
        try:
            torch.cuda.set_device(device)  # a new thread would start on GPU 0
            teardown()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="unstall-teardown", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # some releases of Python 3.12 start no threads at exit
        run()
    else:
        _wait(thread, everyone_is_leaving)
    if thread.is_alive():
        return f"did not finish in {teardown_limit():g} s, and was left behind"
    return f"failed ({(str(errors[0]).strip() or repr(errors[0])).splitlines()[0]})" if errors else None


def _wait(thread: threading.Thread, everyone_is_leaving: Callable[[], bool]) -> None:
    # No queued collective outlives its group's timeout, and a peer may have left without telling us.
    deadline = time.monotonic() + max(_groups.values(), default=timedelta()).total_seconds()
    thread.join(1)
    while thread.is_alive() and time.monotonic() < deadline and not everyone_is_leaving():
        thread.join(1)
    thread.join(teardown_limit())


def _announce_leaving() -> Callable[[], bool]:
    """Return a function that says whether all ranks have done so."""
    barrier = Barrier(attempt_store("leaving"), torch.distributed.get_world_size())

    def everyone_is_leaving() -> bool:
        try:
            return barrier.is_complete()
        except RuntimeError:  # the store's host has left
            return True

    try:
        barrier.announce()
    except RuntimeError:
        return lambda: True
    return everyone_is_leaving


PATCH = Patch(
    name="orderly_exit",
    layer="survive",
    why="A hang or abort in NCCL's teardown fails a finished run.",
    does="Bounds NCCL's teardown, and keeps the program's own exit status.",
    library=TORCH,
    targets=(
        Target(NEW_GROUP, _new_group),
        Target(".distributed:destroy_process_group", _destroy),
    ),
    upstream="https://github.com/pytorch/pytorch/issues/146021",
    drop_when="torch bounds its own teardown",
)
