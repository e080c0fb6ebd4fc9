import time

import pytest
import torch
import torch.distributed as dist

from nullgpu import control
from ranks import join_world, results
from toys import occupy

ROOT = 2  # so the ring runs 2, 3, 0, 1


def finishes(collective, size=1, fault=None, times=1):
    """In a group and on a stream of its own, so that one job can try many faults."""
    group, data = dist.new_group(), torch.full((size,), float(dist.get_rank()), device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        if fault:
            fault()
        for _ in range(times):
            collective(data, group=group)
        time.sleep(0.01)
        return torch.cuda.current_stream().query()


def broadcast(data, group):
    dist.broadcast(data, ROOT, group)


def broadcast_then_reduce(data, group):
    broadcast(data, group)
    dist.all_reduce(data, group=group)


def suffer_each_fault(rank):
    join_world(rank)
    control.use_rings()
    for root in [*range(4), *[1] * 20]:  # more than a link holds
        data = torch.full((3,), float(rank), device="cuda")
        dist.broadcast(data, root)
        assert data.tolist() == [root] * 3

    def cut_into(victim):
        return control.cut_next_ring if rank == victim else None

    return {
        "cut": finishes(broadcast, fault=cut_into(0)),
        "cut into the root": finishes(broadcast, fault=cut_into(ROOT)),
        "late GPU": finishes(broadcast, fault=lambda: occupy(1000 * (rank == 3))),
        "the sender's slots fill up": finishes(broadcast, fault=cut_into(0), times=9),
        "large": finishes(broadcast, size=2000, fault=cut_into(0)),
        "a later all-reduce": finishes(broadcast_then_reduce, fault=cut_into(ROOT)),
    }


@pytest.mark.slow
def test_a_broadcast_finishes_only_before_the_cut():
    by_rank = results(suffer_each_fault, 4)
    assert {case: [rank for rank in range(4) if by_rank[rank][case]] for case in by_rank[0]} == {
        "cut": [2, 3],
        "cut into the root": [0, 1, 2, 3],
        "late GPU": [2],
        "the sender's slots fill up": [2],
        "large": [],
        "a later all-reduce": [],
    }
