from collections.abc import Sequence
from typing import Any

from apex.transformer.microbatches import ConstantNumMicroBatches, RampupBatchsizeNumMicroBatches

_GLOBAL_NUM_MICROBATCHES_CALCULATOR: Any = None


def setup_microbatch_calculator(
    rank: int,
    rampup_batch_size: Sequence[int] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> None:
    global _GLOBAL_NUM_MICROBATCHES_CALCULATOR
    sizes = (global_batch_size, micro_batch_size, data_parallel_size)
    if rampup_batch_size is None:
        _GLOBAL_NUM_MICROBATCHES_CALCULATOR = ConstantNumMicroBatches(*sizes)
    else:
        start, increment, samples = map(int, rampup_batch_size)
        _GLOBAL_NUM_MICROBATCHES_CALCULATOR = RampupBatchsizeNumMicroBatches(start, increment, samples, *sizes)


_reconfigure_microbatch_calculator = setup_microbatch_calculator


def get_num_microbatches() -> int:
    return _GLOBAL_NUM_MICROBATCHES_CALCULATOR.num_micro_batches


def get_micro_batch_size() -> int:
    return _GLOBAL_NUM_MICROBATCHES_CALCULATOR.micro_batch_size


def get_current_global_batch_size() -> int:
    return _GLOBAL_NUM_MICROBATCHES_CALCULATOR.current_global_batch_size
