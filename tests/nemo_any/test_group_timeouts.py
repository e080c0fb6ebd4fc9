from datetime import timedelta

import pytest
import torch

import unstall
from ranks import results


def megatrons_timeouts(rank, seconds, skip):
    import nemo  # noqa: F401
    from megatron.core import parallel_state

    unstall.apply(skip=skip)
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl", **{"timeout": timedelta(seconds=seconds)} if seconds else {})
    parallel_state.initialize_model_parallel(2)
    names = ("tensor_model", "pipeline_model", "data")
    groups = (getattr(parallel_state, f"get_{name}_parallel_group")() for name in names)
    timeouts = {group._get_backend(torch.device("cuda")).options._timeout.total_seconds() for group in groups}
    torch.distributed.barrier()
    return timeouts


@pytest.mark.parametrize(
    ("seconds", "skip", "expected"), [(450, [], 450), (450, ["group_timeouts"], 1800), (None, [], 1800)]
)
def test_the_jobs_timeout_reaches_megatrons_groups(seconds, skip, expected):
    assert results(megatrons_timeouts, 2, seconds, skip) == [{expected}] * 2
