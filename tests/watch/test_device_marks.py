"""Device marks: what they read on a GPU, that they cost no wait and do not grow, and the verdicts that follow."""

import gc
import os
import threading
import time
import weakref

import pytest
import torch
from torch import distributed

import nullgpu
from ranks import join_world, launch, results
from toys import occupy
from unstall.device import capture, runtime
from unstall.device.marks import POOL_SIZE, DeviceMarks, Progress
from unstall.ranks import hook
from unstall.watch.inside.collective_marks import CollectiveMarks
from unstall.watch.inside.device_progress import DeviceProgress

NOT_REACHED, RUNNING, BLOCKING, FINISHED = Progress


def progress(marks):
    return [reading.progress for reading in marks.read()]


def around_a_long_kernel(rank):
    marks = DeviceMarks(0)
    marks.issued(marks.arrive("group", 1), None)
    torch.cuda.synchronize()
    stuck_inside = marks.arrive("group", 2)
    freed = occupy(3)  # stands for the collective's own kernel
    marks.issued(stuck_inside, None)
    marks.issued(marks.arrive("group", 3), None)
    with torch.cuda.stream(torch.cuda.Stream()):
        marks.issued(marks.arrive("side", 1), None)
    time.sleep(0.2)
    while_stuck = progress(marks)
    freed.synchronize()
    torch.cuda.synchronize()
    return while_stuck, progress(marks)


@pytest.mark.portable
def test_marks_show_where_each_stream_stands_under_a_stuck_kernel():
    assert results(around_a_long_kernel, 1) == [([FINISHED, BLOCKING, NOT_REACHED, FINISHED], [FINISHED] * 4)]


def mark_during_a_capture(rank):
    marks, graph, value = DeviceMarks(0), torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph):
        value += 1
        mark = marks.arrive("group", 1)
    return mark, marks.has_missed_some, capture.is_capturing()


@pytest.mark.portable
def test_nothing_is_marked_during_a_graph_capture():
    assert results(mark_during_a_capture, 1) == [(None, True, False)]


def fall_behind_the_pool(rank):
    marks = DeviceMarks(0)
    occupy(1000)
    for sequence in range(POOL_SIZE + 1):
        marks.issued(marks.arrive("group", sequence), None)
    return marks.read()


def test_marks_that_do_not_reach_back_to_the_gpu_say_nothing():
    assert results(fall_behind_the_pool, 1) == [None]


def many_collectives(rank):
    os.environ["TORCH_NCCL_CUDA_EVENT_CACHE"] = "0"  # or newer releases keep all that they ever had in flight
    join_world(rank)
    CollectiveMarks(rank)
    distributed.all_reduce(torch.ones(1, device="cuda"))
    most_events = nullgpu.control.live_events() + POOL_SIZE // 4
    with nullgpu.record_waits() as waits:
        for _ in range(POOL_SIZE):
            distributed.all_reduce(torch.empty(1, device="cuda"))
            work = distributed.all_reduce(torch.empty(1, device="cuda"), async_op=True)
            work.wait()
    deadline = time.monotonic() + 30
    while nullgpu.control.live_events() >= most_events and time.monotonic() < deadline:
        time.sleep(0.1)  # torch's own watchdog lets go of its events
    last_work = weakref.ref(work)
    del work
    gc.collect()
    return len(waits), nullgpu.control.live_events() < most_events, last_work()


def test_marks_add_no_wait_do_not_grow_and_hold_no_work():
    assert results(many_collectives, 2) == [(0, True, None)] * 2


def issue(how):
    tensor, peer = torch.ones(4, device="cuda"), 1 - distributed.get_rank()
    if how == "blocking":
        distributed.all_reduce(tensor)
    elif how == "sends and receives":
        calls = [
            distributed.P2POp(distributed.isend, tensor, peer),
            distributed.P2POp(distributed.irecv, +tensor, peer),
        ]
        for work in distributed.batch_isend_irecv(calls):
            work.wait()
    else:  # as apex's distributed Adam does
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            with distributed._coalescing_manager(device=tensor.device, async_ops=True) as coalesced:
                for _ in range(2):
                    distributed.all_gather_into_tensor(torch.ones(8, device="cuda"), tensor)
            coalesced.wait()
        torch.cuda.current_stream().wait_stream(side)


def look_after_a_fault(rank, how, fault):
    join_world(rank)
    marks = CollectiveMarks(rank)
    issue(how)
    if rank == 1:
        occupy(1000) if fault == "kernel" else nullgpu.wedge_next_collective()
    issue(how)
    time.sleep(0.2)
    seen = marks.look()
    return {entered["blocks"] for entered in seen["entered"]}, seen["next"] is not None, seen["sees_all"]


@pytest.mark.parametrize("how", ["blocking", "sends and receives", "coalesced on a side stream"])
@pytest.mark.parametrize("fault", ["kernel", "collective"])
def test_a_gpu_that_has_not_arrived_is_told_from_one_that_waits(how, fault):
    inside, before_it = ({True}, False, True), (set(), True, True)
    outcomes = launch(look_after_a_fault, 2, how, fault)
    assert [each.value for each in outcomes] == [inside, before_it if fault == "kernel" else inside], outcomes


def stick_between_a_call_and_its_wait(rank):
    join_world(rank)
    marks = CollectiveMarks(rank)
    work = distributed.all_reduce(torch.ones(1, device="cuda"), async_op=True)
    occupy(1000)
    work.wait()
    time.sleep(0.2)
    return [entered["blocks"] for entered in marks.look()["entered"]]


def test_a_kernel_that_sticks_before_a_wait_does_not_look_like_a_stuck_collective():
    assert [outcome.value for outcome in launch(stick_between_a_call_and_its_wait, 2)] == [[False]] * 2


def stick_on_a_side_stream(rank):
    join_world(rank)
    marks, device = CollectiveMarks(rank), DeviceProgress(torch.device("cuda", rank), 0)
    issue("blocking")
    torch.cuda.synchronize()
    before = device.look(marks)["busy"]
    with torch.cuda.stream(torch.cuda.Stream()):
        if rank == 1:
            occupy(1000)
        issue("blocking")
    time.sleep(0.2)
    return before, device.look(marks)["busy"]


def test_a_gpu_that_waits_only_on_a_side_stream_is_not_idle_so_its_host_is_not_blamed():
    assert [outcome.value for outcome in launch(stick_on_a_side_stream, 2)] == [(False, True)] * 2


def make_calls_that_torch_counts_its_own_way(rank):
    if rank == 0:  # as NeMo 2's progress printer does
        distributed.all_gather_into_tensor(torch.empty(0, device="cuda"), torch.empty(0, device="cuda"))
    uneven = [torch.ones(size, device="cuda") for size in (1, 2)]
    distributed.all_gather(uneven, uneven[rank].clone())
    for how in ("sends and receives", "coalesced on a side stream"):
        issue(how)
    distributed.barrier()


def broadcast_from_native_code():
    distributed._broadcast_coalesced(distributed.group.WORLD, [torch.ones(1, device="cuda")], 1024, 0)


def issue_from_native_code(rank, backend):
    torch.cuda.set_device(rank)
    distributed.init_process_group(backend)
    marks, seen = CollectiveMarks(rank), {}
    issue("blocking")
    make_calls_that_torch_counts_its_own_way(rank)
    seen["calls from Python"] = marks.look()["sees_all"]
    broadcast_from_native_code()
    make_calls_that_torch_counts_its_own_way(rank)
    seen["one from C++ among them"] = marks.look()["sees_all"]
    marks.unmarked.end_batch(1)
    seen["the host has ended that batch"] = marks.look(batches_done=0)["sees_all"]
    seen["so has the GPU"] = marks.look(batches_done=1)["sees_all"]
    distributed.all_reduce(torch.ones(1, device="cuda"), async_op=True).get_future().wait()
    seen["a wait for a future"] = marks.look(batches_done=1)["sees_all"]
    return [when for when, sees_all in seen.items() if sees_all]


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_only_a_collective_that_bypasses_the_marks_is_noticed_and_only_until_it_is_over(backend):
    assert results(issue_from_native_code, 2, backend) == [["calls from Python", "so has the GPU"]] * 2


def train_with_ddp(rank):
    join_world(rank)
    layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)), torch.nn.BatchNorm1d(4)).cuda()
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1e-5)
    marks, seen = CollectiveMarks(rank), {}

    def look_from_the_backward_pass(_):
        torch.cuda.synchronize()
        seen["next, with an idle GPU"] = marks.look(batches_done=2, is_busy=False)["next"]
        seen["has not arrived"] = bool(marks.look(batches_done=2, is_busy=False)["first_not_reached"])

    for batch in (1, 2, 3):  # the second rebuilds the buckets
        loss = model(torch.ones(2, 4, device="cuda")).sum()
        if batch == 3:
            loss.register_hook(look_from_the_backward_pass)
        channel = hook.channel_of(model.process_group)
        channel.calls += 1
        with marks.around_gradients(model.process_group, channel, loss):
            loss.backward()
        seen[batch] = marks.look(batches_done=batch - 1)["sees_all"]
        marks.unmarked.end_batch(batch)
    broadcast_from_native_code()
    return seen | {"one from C++": marks.look(batches_done=3)["sees_all"]}


def test_ddps_group_is_watched_for_other_calls_and_a_host_that_stops_in_its_pass_is_no_stuck_gpu():
    in_the_pass = {"next, with an idle GPU": None, "has not arrived": True}
    assert results(train_with_ddp, 2) == [{1: True, 2: False, 3: True, "one from C++": False, **in_the_pass}] * 2


def ask_while_the_host_synchronizes(rank):
    join_world(rank)
    marks, answers = CollectiveMarks(rank), []
    distributed.all_reduce(torch.ones(1, device="cuda"))

    def ask():
        time.sleep(0.5)
        answers.append(DeviceProgress(torch.device("cuda", rank), 0).look(marks)["busy"])
        nullgpu.finish_queued_work()

    threading.Thread(target=ask).start()
    with torch.cuda.stream(torch.cuda.Stream()):
        occupy(60)
    occupy(60)
    torch.cuda.synchronize()
    return answers, runtime.is_idle(torch.cuda.current_stream())


def test_the_gpu_can_be_asked_while_the_host_is_in_a_device_wide_synchronize():
    assert results(ask_while_the_host_synchronizes, 2) == [([True], True)] * 2
