import os
import time

import pytest
import torch
import torch.distributed as dist

import nullgpu
from ranks import join_world, launch, results
from toys import occupy

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.uint8]
SEVERAL_CHUNKS = 200_003


def data(rank, size, dtype=torch.float32):
    return (torch.rand(size, generator=torch.Generator().manual_seed(rank)) * 20).to(dtype)


def every_collective(rank):
    join_world(rank)
    checked = 0

    def check(found, expected):
        nonlocal checked
        assert torch.equal(found.cpu(), expected), (checked, found, expected)
        checked += 1

    for dtype, size in [*((dtype, 300) for dtype in DTYPES), (torch.float32, SEVERAL_CHUNKS * 3)]:
        inputs = [data(peer, size, dtype) for peer in range(3)]
        wide = [tensor.float() if tensor.element_size() == 2 else tensor for tensor in inputs]
        total = sum(wide).to(dtype)
        for op, expected in [(dist.ReduceOp.SUM, total), (dist.ReduceOp.MAX, torch.stack(wide).amax(0).to(dtype))]:
            dist.all_reduce(mine := inputs[rank].cuda(), op)
            check(mine, expected)
        dist.reduce(mine := inputs[rank].cuda(), dst=1)
        check(mine, total if rank == 1 else inputs[rank])
        dist.broadcast(mine := inputs[rank].cuda(), src=2)
        check(mine, inputs[2])
        dist.reduce_scatter_tensor(part := mine.new_empty(size // 3), inputs[rank].cuda())
        check(part, total.chunk(3)[rank])
        gathered = mine.new_empty(3, size)
        dist.all_gather(list(gathered), inputs[rank].cuda())
        check(gathered, torch.stack(inputs))
        gathered.zero_()
        dist.gather(inputs[rank].cuda(), list(gathered) if rank == 1 else None, dst=1)
        check(gathered, torch.stack(inputs) * (rank == 1))
        dist.all_to_all_single(mine, inputs[rank].cuda())
        check(mine, torch.cat([theirs.chunk(3)[rank] for theirs in inputs]))
    dist.all_reduce(mine := torch.full((1,), rank + 1.0, device="cuda"), dist._make_nccl_premul_sum(0.5))
    check(mine, torch.tensor([3.0]))
    return checked


def test_collectives_give_the_right_values():
    assert results(every_collective, 3) == [65] * 3


def gather_in_groups(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    found = []
    for members in ([0, 2], [1, 2], [1], [0, 1, 2]):
        group = dist.new_group(members)
        if rank in members:
            gathered = torch.empty(len(members), dtype=torch.int64, device="cuda")
            dist.all_gather(list(gathered.split(1)), torch.tensor([rank], device="cuda"), group)
            found.append(gathered.tolist())
    return found


@pytest.mark.skipif(torch.__version__ < "2.3", reason="init_process_group takes no device_id")
def test_groups_that_are_split_from_the_world():
    assert results(gather_in_groups, 3) == [
        [[0, 2], [0, 1, 2]],
        [[1, 2], [1], [0, 1, 2]],
        [[0, 2], [1, 2], [0, 1, 2]],
    ]


def pass_round_a_ring(rank):
    join_world(rank)
    mine, received = data(rank, SEVERAL_CHUNKS).cuda(), torch.empty(SEVERAL_CHUNKS, device="cuda")
    # Every rank lists its receive first, which works only if a group's transfers advance together.
    transfers = [dist.P2POp(dist.irecv, received, (rank - 1) % 3), dist.P2POp(dist.isend, mine, (rank + 1) % 3)]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    if rank == 0:
        dist.send(mine, 1)
    if rank == 1:
        dist.recv(mine, 0)
    return received.tolist(), mine.tolist()


def test_send_and_receive():
    sent = [data(rank, SEVERAL_CHUNKS).tolist() for rank in range(3)]
    assert results(pass_round_a_ring, 3) == [(sent[2], sent[0]), (sent[0], sent[0]), (sent[1], sent[2])]


def all_reduce_and_look(rank, trouble):
    join_world(rank)
    value = torch.ones(1, device="cuda")
    trouble(rank)
    dist.all_reduce(value)
    time.sleep(0.3)
    return "finished" if torch.cuda.current_stream().query() else "stuck"


def late_peer(rank):
    time.sleep(1.5 * rank)


def late_peer_with_grace(rank):
    nullgpu.set_grace(0.05)
    late_peer(rank)


def wedge_one_rank(rank):
    if rank == 1:
        nullgpu.wedge_next_collective()


def busy_peer(rank):
    occupy(1000 * rank)


def dead_peer(rank):
    if rank == 1:
        os._exit(3)


def other_size(rank):
    dist.all_reduce(torch.ones(rank + 1, device="cuda"))


@pytest.mark.parametrize(
    ("trouble", "state"), [(late_peer, "finished"), (wedge_one_rank, "stuck"), (busy_peer, "stuck")]
)
def test_the_host_returns_and_the_stream_tells_the_truth(trouble, state):
    assert results(all_reduce_and_look, 2, trouble) == [state, state]


def test_a_peer_that_arrives_after_the_grace_period_dies():
    punctual, late = launch(all_reduce_and_look, 2, late_peer_with_grace)
    assert punctual.value == "stuck"
    assert late.exit_code != 0
    assert "after a peer's grace period" in late.output


@pytest.mark.parametrize(
    ("trouble", "message"), [(dead_peer, "rank 1 of this communicator has exited"), (other_size, "AllReduce(count=2")]
)
def test_a_collective_that_cannot_finish_is_an_error(trouble, message):
    survivor, _ = launch(all_reduce_and_look, 2, trouble)
    assert survivor.exit_code != 0
    assert message in survivor.output
