"""DTensors, FSDP2 and tensor parallelism give the values of one plain model on the CPU."""

import pytest
import torch

from ranks import join_world, results

pytestmark = pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is public from torch 2.6")


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3))


def train(network, device):
    optimizer, seen = torch.optim.AdamW(network.parameters(), 0.1), []
    for batch in torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(1)):
        loss = network(batch.to(device)).square().mean()
        loss.backward()
        # One at a time, since tensor parallelism leaves some parameters plain.
        norm = torch.nn.utils.clip_grad_norm_(network[0].parameters(), 0.1)
        seen += [loss.item(), getattr(norm, "full_tensor", norm.clone)().item()]
        optimizer.step()
        optimizer.zero_grad()
    return seen


def train_sharded(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    join_world(rank)
    mesh = torch.distributed.init_device_mesh("cuda", (2,))
    sharded = model().cuda()
    for module in (sharded[0], sharded[2], sharded):
        fully_shard(module, mesh=mesh)
    split = parallelize_module(model().cuda(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return [train(network, "cuda") for network in (sharded, split)]


def test_fsdp2_and_tensor_parallelism_train_as_one_model_does():
    expected = pytest.approx(train(model(), "cpu"), rel=1e-4)
    assert results(train_sharded, 2) == [[expected] * 2] * 2
