import math

import torch
from megatron.core import parallel_state
from nemo.lightning.megatron_parallel import MaskedTokenLossReduction

import nullgpu
import unstall
from ranks import join_world, results

# For each case, each rank's microbatches as (loss sum, tokens).
CASES = [
    ([(3.1, 7), (0.3, 2)], [(9.7, 5), (1.1, 1)]),
    ([(math.nan, 0), (0.3, 2)], [(0.0, 0), (math.inf, 0)]),
    ([(0.0, 0)], [(0.0, 0)]),
    ([(math.nan, 3)], [(1.0, 1)]),
]


def reduce_each(rank):
    join_world(rank)
    parallel_state.initialize_model_parallel()
    found = []
    for _ in ("stock", "patched"):
        cases = [[{"loss_sum_and_ub_size": torch.tensor(row).cuda()} for row in case[rank]] for case in CASES]
        with nullgpu.record_waits() as waits:
            losses = [MaskedTokenLossReduction().reduce(case) for case in cases]
        found.append((repr([loss.item() for loss in losses]), bool(waits)))
        unstall.apply(only=["token_count"])
    return found


def test_empty_microbatches_are_left_out_without_a_wait():
    for (stock, stock_waited), (patched, waited) in results(reduce_each, 2):
        assert (patched, stock_waited, waited) == (stock, True, False)
