"""At a training epoch's end, the bar reads the epoch's metrics on rank 0 only, and the first read reduces them. The
other ranks reduce them later, so any collective of theirs in between pairs with the wrong one.

Every rank now reads them where the bar does.
"""

import inspect
from collections.abc import Callable
from typing import Any

from unstall.engine import Patch, Target
from unstall.fixes.lightning import LIGHTNING, SOURCE, spans_several_ranks


def _on_train_epoch_end(original: Callable[..., None], bar: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if bar.refresh_rate > 0 and _reads_metrics(bar) and spans_several_ranks(trainer):
        _ = trainer._logger_connector.metrics
    original(bar, trainer, *args, **kwargs)


def _reads_metrics(bar: Any) -> bool:
    """A subclass may show none. Calling it to find out would make each rank's loggers choose a version."""
    code = getattr(inspect.unwrap(bar.get_metrics), "__code__", None)
    return code is None or any(name.endswith("metrics") for name in code.co_names)


PATCH = Patch(
    name="bar_reduction",
    layer="remove_causes",
    why="At an epoch's end, the progress bar starts to reduce the epoch's metrics on rank 0 alone.",
    does="Has every rank reduce an epoch's metrics where rank 0's bar does.",
    library=LIGHTNING,
    targets=(
        Target(".callbacks.progress.tqdm_progress:TQDMProgressBar.on_train_epoch_end", _on_train_epoch_end),
        Target(".callbacks.progress.rich_progress:RichProgressBar.on_train_epoch_end", _on_train_epoch_end),
    ),
    upstream=f"{SOURCE}/pytorch/callbacks/progress/tqdm_progress.py#L262",
    drop_when="Lightning reduces them before its epoch-end hooks",
)
