"""Patches for PyTorch Lightning.

Their state lives in weak dictionaries, never on Lightning's objects, so that nothing of ours is pickled or saved.
"""

from collections.abc import Callable
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.engine import Library, Target
from unstall.ranks.store import new_attempt

LIGHTNING = Library(("pytorch_lightning", "lightning.pytorch"), ">=2.0,<2.7")
SOURCE = "https://github.com/Lightning-AI/pytorch-lightning/blob/2.0.7/src/lightning"
CONNECTOR = ".trainer.connectors.logger_connector.logger_connector:_LoggerConnector"
# Runs once for each training or validation batch, after all its hooks and before its metrics go to the loggers.
BATCH_END = f"{CONNECTOR}.on_batch_end"
CALLBACK_HOOKS = ".trainer.call:_call_callback_hooks"
BATCH_END_HOOKS = frozenset(("on_train_batch_end", "on_validation_batch_end", "on_test_batch_end"))
# Spans the whole of training or evaluation, between set-up and teardown.
RUN_STAGE = ".trainer.trainer:Trainer._run_stage"
SETUP = ".trainer.call:_call_setup_hook"
# One call of fit, validate, test or predict in a rank's own process, and the exception handling around it.
RUN = ".trainer.trainer:Trainer._run"
HANDLE_INTERRUPT = ".trainer.call:_call_and_handle_interrupt"


def at_epoch_end(connector: Any) -> bool:
    """Whether the last batch of a training or evaluation epoch is over."""
    if hasattr(connector, "_epoch_end_reached"):  # until 2.1
        return connector._epoch_end_reached
    return connector._first_loop_iter is None


def ends_a_tuner_trial(error: BaseException) -> bool:
    """Lightning's tuner leaves a run by an exception that is no error."""
    return type(error).__name__ == "_TunerExitException"


def spans_several_ranks(trainer: Any) -> bool:
    """Whether the trainer runs on all the ranks of a process group of two or more."""
    distributed = torch.distributed
    initialized = distributed.is_available() and distributed.is_initialized()
    return initialized and distributed.get_world_size() == trainer.world_size > 1


def _in_new_attempt(original: Callable[..., None], trainer: Any) -> None:
    if not spans_several_ranks(trainer):
        return original(trainer)
    with new_attempt():
        original(trainer)


# Runs just before SETUP, and holds a run's first collective: the broadcast of `trainer.log_dir`.
PROFILER_SETUP = ".trainer.trainer:Trainer._Trainer__setup_profiler"
# For each patch that uses the store. Any one of them may be the only one applied.
NEW_ATTEMPT = Target(PROFILER_SETUP, _in_new_attempt)
