"""unstall.ranks: the ProcessGroup hook, the store's barrier and the vote."""

import gc
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

from ranks import results
from unstall.ranks import hook
from unstall.ranks.store import Barrier, Store
from unstall.ranks.vote import Vote


def subscribe_and_communicate(rank):
    def observer(group, method, channel):
        def before(args):
            seen.append((method.operation, channel.members, channel.calls))
            return lambda work: seen.append(work.wait())

        return before

    def refuses_broadcasts(group, method, channel):
        return (lambda args: 1 / 0) if method.name == "broadcast" else None

    distributed, seen, tensor = torch.distributed, [], torch.ones(1)
    distributed.init_process_group("gloo")
    stock = vars(distributed.ProcessGroup)["allreduce"]
    hook.subscribe(observer)
    hook.subscribe(refuses_broadcasts, first=True)
    for _ in range(2):
        distributed.all_reduce(tensor)
    try:
        distributed.broadcast(tensor, 0)
    except ZeroDivisionError:
        seen.append("refused")
    hook.unsubscribe(observer)
    (distributed.send if rank else distributed.recv)(tensor, 1 - rank)
    counts = {channel.members: channel.calls for channel in hook.channels.values()}
    distributed.barrier(group := distributed.new_group())
    distributed.destroy_process_group(group)
    group = weakref.ref(group)
    gc.collect()
    is_freed = group() is None
    hook.unsubscribe(refuses_broadcasts)
    return seen, counts, is_freed, vars(distributed.ProcessGroup)["allreduce"] is stock


def test_subscribers_see_a_call_and_its_work_and_the_last_to_leave_removes_the_hook():
    seen = [("ALLREDUCE", (0, 1), 0), True, ("ALLREDUCE", (0, 1), 1), True, "refused"]
    assert results(subscribe_and_communicate, 2) == [(seen, {(0, 1): 2, (1, 0): 1}, True, True)] * 2


def test_all_ranks_get_one_answer_from_a_barrier_however_late_the_last_comes():
    def outcomes(index, delays, timeout):
        def arrive(delay):
            time.sleep(delay)
            return Barrier(Store(torch_store, str(index)), len(delays)).arrive(timeout)

        return set(ranks.map(arrive, delays))

    torch_store, chance = torch.distributed.HashStore(), random.Random(0)
    with ThreadPoolExecutor(3) as ranks:
        assert outcomes("in time", [0, 0, 0.02], timeout=60) == {True}
        assert Barrier(Store(torch_store, "late"), 2).arrive(0) is False
        assert Barrier(Store(torch_store, "late"), 2).arrive(60) is False
        for index in range(100):
            assert len(outcomes(index, [0, 0, chance.uniform(0, 0.004)], timeout=0.002)) == 1


def vote(rank):
    torch.distributed.init_process_group("gloo")
    cast = Vote({"one": rank == 1, "none": False, "highest": torch.tensor(5 - rank)}, torch.device("cpu"))
    return cast.carried("one"), cast.carried("none"), cast.highest("highest"), cast.carried("not put")


def test_a_votes_result_is_the_highest_answer():
    assert results(vote, 2) == [(True, False, 5, False)] * 2
