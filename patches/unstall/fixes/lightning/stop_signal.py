"""NeMo's preemption callbacks listen only once training has started, and only in the ranks. A signal during the sanity
check ends its rank alone. One sent to every process, as Slurm's is, kills the data workers and with them the job.

We listen from the start of the run, and have data workers ignore the signal. Their rank ends them with another.
"""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing import resource_tracker
from typing import Any
from weakref import WeakSet

from unstall.engine import Patch, Target, engine
from unstall.fixes.lightning import LIGHTNING, RUN_STAGE, step_vote
from unstall.fixes.nemo import SOURCE

_voters: dict[str, Patch] = {}  # a preemption callback's module -> the patch that makes it vote
_signalled: WeakSet[Any] = WeakSet()
_listening_for: set[int] = set()


def register(module: str, patch: Patch) -> None:
    _voters[module] = patch


def listen(callback: Any) -> None:
    """The handler stays: Slurm and torchrun may each send a signal, and the second must not end this rank early."""
    signal.signal(callback.sig, lambda *_: _signalled.add(callback))


def any_rank_was_signalled(trainer: Any, callback: Any) -> bool:
    return step_vote.any_rank_said_yes(trainer, callback, callback._interrupted or callback in _signalled)


def _votes_on_signal(callback: Any) -> bool:
    patches = (_voters.get(cls.__module__) for cls in type(callback).__mro__)
    return any(patch and engine.status(patch).state == "applied" for patch in patches)


def _run_stage(original: Callable[..., Any], trainer: Any) -> Any:
    can_listen = threading.current_thread() is threading.main_thread()
    if not (can_listen and trainer.state.fn == "fit" and step_vote.spans_nccl_world(trainer)):
        return original(trainer)
    callbacks = [callback for callback in trainer.callbacks if _votes_on_signal(callback)]
    earlier_handlers = {callback.sig: signal.getsignal(callback.sig) for callback in callbacks}
    for callback in callbacks:
        _signalled.discard(callback)
        listen(callback)
    _listening_for.update(earlier_handlers)
    try:
        return original(trainer)
    finally:
        _listening_for.clear()
        for number, handler in earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _start_workers(original: Callable[..., None], iterator: Any, loader: Any) -> None:
    if not _listening_for:
        return original(iterator, loader)
    if (loader.multiprocessing_context or multiprocessing).get_start_method() != "fork":
        resource_tracker.ensure_running()  # starting it would unblock the signal
    users_init, signals = loader.worker_init_fn, frozenset(_listening_for)
    loader.worker_init_fn = functools.partial(_init_worker, signals, users_init)
    # A worker inherits the mask, so it is covered while it imports.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*signals, signal.SIGRTMAX})
    try:
        original(iterator, loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        loader.worker_init_fn = users_init
    for worker in iterator._workers:  # the rank must still be able to end them
        worker._popen.terminate = functools.partial(worker._popen._send_signal, signal.SIGRTMAX)


def _init_worker(signals: frozenset[int], users_init: Callable[[int], None] | None, worker: int) -> None:
    def exit_when_the_rank_says() -> None:
        signal.sigwait({signal.SIGRTMAX})
        os._exit(0)  # as PyTorch's own handler does

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGRTMAX})
    threading.Thread(target=exit_when_the_rank_says, daemon=True).start()
    for number in signals:
        signal.signal(number, lambda *_: None)  # not SIG_IGN or the mask, which a program that it starts would inherit
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    if users_init is not None:
        users_init(worker)


PATCH = Patch(
    name="stop_signal",
    layer="survive",
    why="SIGTERM during the sanity check, or to the data workers too, ends a NeMo job with no checkpoint.",
    does="Listens for SIGTERM from a run's start, and keeps it from the data workers.",
    library=LIGHTNING,
    targets=(
        Target(RUN_STAGE, _run_stage),
        Target("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter.__init__", _start_workers),
    ),
    upstream=f"{SOURCE}/utils/callbacks/preemption.py",
    drop_when="NeMo covers both",
    requires=(step_vote.PATCH,),
)
