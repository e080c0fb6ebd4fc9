"""Snapshots of a job too large to run: ranks in tensor, data and pipeline groups, of which one has stuck."""

from collections.abc import Iterator

from unstall.frames.frame import Frame
from unstall.watch import record
from unstall.watch.monitor.snapshot import History, Snapshot, call
from unstall.watch.record import Phase

_OUTER = tuple(Frame(f"level_{depth}", "pytorch_lightning/loops/fit_loop.py", depth) for depth in range(70))
WAITS = (Frame("synchronize", "torch/cuda/streams.py", 219), *_OUTER)
WORKS = (Frame("training_step", "my_model.py", 12), *_OUTER)
_ISSUED = 5000
_KEPT = 400


def snapshot(rank: int, world: int, stack: tuple[Frame, ...] = WAITS, phase: Phase = Phase.STEP) -> Snapshot:
    fields = [0] * 32
    fields[record.PHASE], fields[record.RUNS_BEGUN] = phase, 1
    fields[record.STEP] = fields[record.BATCHES_DONE] = fields[record.DEVICE_DONE] = 100
    fields[record.BATCHES_BEGUN] = 101
    made = Snapshot(rank, world, f"node{rank // 8}", f"monitor{rank // 8}", fields, quiet=20, answered=True)
    made.stack, made.has_device, made.device = stack, True, {"done": 100, "busy": stack is WAITS}
    made.versions = {"backend": "nccl", "nccl": "2.18.1", "torch": "2.1.2"}
    return made


def history(members: range | list[int], issued: int, operation: str = "ALLREDUCE") -> History:
    site = (Frame("forward", "megatron/core/tensor_parallel/mappings.py", 20),)
    calls = tuple(call(operation, f"{number % 7} bfloat16", site) for number in range(issued - _KEPT + 1, issued + 1))
    return History(members, issued, issued - _KEPT + 1, calls)


def nodes(tensor: int, data: int, pipeline: int, stuck: int) -> Iterator[list[Snapshot]]:
    """Eight ranks at a time. Its tensor group waits for the stuck rank, its stage for them, and the rest for that."""
    world, stage_size = tensor * data * pipeline, tensor * data
    for first in range(0, world, 8):
        ranks = []
        for rank in range(first, min(first + 8, world)):
            made = snapshot(rank, world, WORKS if rank == stuck else WAITS)
            row, stage, column = rank // tensor * tensor, rank // stage_size * stage_size, rank % tensor
            in_row, in_stage = row <= stuck < row + tensor, stage <= stuck < stage + stage_size
            made.histories = {
                f"tensor{row}": history(range(row, row + tensor), _ISSUED - (rank == stuck)),
                f"data{stage + column}": history(range(stage + column, stage + stage_size, tensor), _ISSUED - in_row),
                f"pipe{rank % stage_size}": history(range(rank % stage_size, world, stage_size), _ISSUED - in_stage),
                "0": history(range(world), _ISSUED),
            }
            ranks.append(made)
        yield ranks
