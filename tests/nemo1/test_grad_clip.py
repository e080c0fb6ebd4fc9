import math

import pytest
import torch
from megatron.core import parallel_state
from nemo.collections.nlp.models.language_modeling import megatron_base_model

import nullgpu
import unstall
from ranks import join_world, results

# The gradients' scale, and a value planted in one of rank 1's.
CASES = {
    "small": (1e-3, None),
    "zero": (0.0, None),
    "nan": (5.0, math.nan),
    "inf": (5.0, math.inf),
    "overflowing_norm": (1e25, None),
    **{f"large{index}": (1.37**index, None) for index in range(20)},
}


def parameters(rank, scale, planted):
    generator = torch.Generator().manual_seed(rank)
    made = [torch.nn.Parameter(torch.zeros(50, device="cuda")) for _ in range(4)]
    for parameter in made[:3]:
        parameter.grad = (torch.randn(50, generator=generator) * scale).cuda()
    made[0].tensor_model_parallel = made[1].tensor_model_parallel = True  # the third is a duplicate on rank 1
    made[1].shared = True
    if rank == 1 and planted is not None:
        made[0].grad[7] = planted
    return made


def clip_every_case(rank):
    join_world(rank)
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    found = {}
    for side in ("stock", "patched"):
        if side == "patched":
            unstall.apply(only=["grad_clip"])
        for name, case in CASES.items():
            clipped = parameters(rank, *case)
            before = torch.cat([parameter.grad for parameter in clipped[:3]])
            with nullgpu.record_waits() as waits:
                norm = megatron_base_model.clip_grad_norm_fp32(parameters=clipped, max_norm=0.7)
            after = torch.cat([parameter.grad for parameter in clipped[:3]])
            found[side, name] = {
                "waits": len(waits),
                "values": repr([torch.as_tensor(norm).item(), after.tolist()]),
                "scaled": repr(before.tolist()) != repr(after.tolist()),
            }
    return found


@pytest.fixture(scope="module")
def two_ranks():
    return results(clip_every_case, 2)


@pytest.mark.parametrize("name", CASES)
def test_clipping_gives_stocks_bits_without_its_waits(two_ranks, name):
    for rank in two_ranks:
        stock, patched = rank["stock", name], rank["patched", name]
        assert patched["values"] == stock["values"]
        assert patched["scaled"] == (name not in ("small", "zero", "nan"))
        assert (stock["waits"] >= 4, patched["waits"]) == (True, 0)
