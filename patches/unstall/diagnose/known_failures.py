"""Failures that leave a signature: what each means, its fix, and the versions concerned."""

import re
from functools import lru_cache

from unstall.diagnose.evidence import Frame

FAILURES = {
    "launch_blocking": (
        "CUDA_LAUNCH_BLOCKING=1 deadlocks NCCL 2.13.4 to 2.16.5 across nodes, or with NCCL_P2P_DISABLE=1: the launch "
        "waits for proxy work that is posted only after it. torch 2.0 ships 2.14.3. Unset the variable, or use NCCL "
        "2.17.1 or later. One thread that drives several GPUs deadlocks in later versions too."
    ),
    "legacy_profiler": (
        "With use_cuda=True, the profiler of torch before about 1.9 touches every GPU, so it waits for a peer's NCCL "
        "work, which waits for this rank. Upgrade torch, set use_cuda=False, or give each process one visible GPU."
    ),
    "invalid_device_ordinal": (
        "At exit, torch 2.4.0 to 2.5.1 take the rank in a send/receive communicator's name for a GPU index: 'invalid "
        "device ordinal'. torch 2.6.0 fixes it, and destroy_process_group() does not avoid it. On older versions, use "
        "only batch_isend_irecv (Megatron: batch_p2p_comm=True, overlap_p2p_comm=False), or flush and call os._exit."
    ),
    "uneven_batches": (
        "Give every rank the same number of batches: drop or pad the tail, or shard an IterableDataset evenly."
    ),
    "skipped_gradients": (
        "DDP reduces only if backward reaches the model's parameters. Look for a training_step that returns None, a "
        "constant or a detached loss on some ranks, as for a bad batch. Skip on all ranks, or return 0 * loss."
    ),
    "local_nccl_error": (
        "The error is about the rank's own host: check dmesg, free memory, /dev/shm, the limit on open files and the "
        "network interface there. NCCL_DEBUG=WARN prints the call that failed. Exclude a host that recurs."
    ),
    "new_group": "Every rank must call new_group for every group, in the same order, even a rank that is no member.",
    "abort_failed": "The process group failed while it was being shut down.",
    "abort_hangs": (
        "ncclCommAbort can hang (seen in NCCL 2.16.5 and 2.18.1; partly fixed in 2.19.1, further in 2.26.2). So that a "
        "timeout ends the job, set NCCL_ASYNC_ERROR_HANDLING=3 on torch 2.1, or TORCH_NCCL_ASYNC_ERROR_HANDLING=3 from "
        "2.2. torchrun sets 1, which aborts first."
    ),
    "watchdog_blocked": (
        "torch's watchdog thread was itself blocked, usually in a CUDA call or on the GIL, so it could not report the "
        "timeout. Raising TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC helps only if the job was slow and not stuck."
    ),
    "lazy_loading": (
        "A rank is loading a CUDA kernel, which can wait for the GPU to drain while NCCL work there waits for this "
        "rank. Lazy loading is the default from CUDA 12.2, and torch 2.0 and 2.1 turn it on. Try "
        "CUDA_MODULE_LOADING=EAGER."
    ),
    "device_wide_wait": (
        "A rank is in cudaFree or empty_cache, which waits for the whole GPU. That deadlocks if an early receive or "
        "an asynchronous collective there needs something that this rank has yet to send. Otherwise it only shows "
        "the stall."
    ),
    "opposite_order": (
        "Make all ranks issue the collectives of all their groups in one order. NCCL before 2.26 needs that order on "
        "the GPU too; from 2.26, NCCL_LAUNCH_ORDER_IMPLICIT=1 takes it from the host's order, which must still agree."
    ),
    "collectives_differ": (
        "The check that raised this error compares each collective before it runs. Give every rank's copy of the "
        "error, since what one rank says of another's collective can be wrong."
    ),
    "garbled_object": (
        "A rank unpickled nonsense, or asked for an absurd amount of memory, in broadcast_object_list or its kin. It "
        "received another collective's data, so it need not be the rank at fault, and more memory will not help."
    ),
    "same_place_every_run": (
        "Successive runs stalled at the same sequence number. A counter that overflows does that: NCCL 2.12.7 to "
        "2.18.3, and its InfiniBand plugin before 2.4, stop after 2^31 sends on a connection. Use NCCL 2.18.5 or later "
        "(the first such wheel is 2.19.3). So does code that runs at a fixed step."
    ),
}

# Every pattern of a signature must match some frame of one thread.
_IN_STACKS = {
    "launch_blocking": [r"^cu(?:da)?LaunchKernel", r"^ncclLaunch(?:Kernel|Barrier)"],
    "legacy_profiler": [r"^_?enableProfiler|::enableProfiler|ProfilerLegacy|CUDAMethods::(?:onEachDevice|record)"],
    "abort_hangs": [r"ncclCommAbort"],
    "watchdog_blocked": [
        r"^cu(?:da)?EventQuery|^cu(?:da)?EventDestroy",
        r"ncclCommWatchdog|atchdogHandler|workCleanupLoop",
    ],
    "lazy_loading": [r"^cu(?:Module|Library)(?:Load|GetFunction|GetModule)|^cuKernelGetFunction"],
    "device_wide_wait": [r"^cudaFree$|^empty_cache$|::emptyCache"],
}


@lru_cache(maxsize=1 << 12)
def signatures_in(frames: tuple[Frame, ...]) -> tuple[str, ...]:
    functions = "\n".join(frame.function for frame in frames)
    found = [name for name, parts in _IN_STACKS.items() if all(re.search(p, functions, re.MULTILINE) for p in parts)]
    innermost = next((frame for frame in frames if frame.is_python), Frame(""))
    # The profiler of torch 2 starts from _start_trace, one call further in.
    if innermost.function == "__enter__" and innermost.file.endswith("autograd/profiler.py"):
        found.append("legacy_profiler")
    if re.search(r"(?i)start_trace|kineto|cupti", functions):
        found = [name for name in found if name != "legacy_profiler"]
    return tuple(dict.fromkeys(found))
