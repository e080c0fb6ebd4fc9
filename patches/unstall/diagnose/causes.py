"""The common causes of a job's end, as one table: the signs of each, what to do about it, and where that is documented.

Signs are searched in the lines that show a verdict, from a saved log or from the watchdog. The first fitting row wins.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from unstall.diagnose.verdict import Kind

_FAILURES = (Kind.RANK_CRASHED_FIRST, Kind.LAUNCH_FAILURE, Kind.NETWORK_OR_NCCL)
_TORCH = "https://pytorch.org/docs/stable/"
_NCCL = "https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/troubleshooting.html"
_SBATCH = "https://slurm.schedmd.com/sbatch.html"


class Cause(NamedTuple):
    name: str
    signs: str
    """A regular expression. Its named groups fill the braces in `advice`."""
    advice: str
    source: str
    kinds: tuple[Kind, ...] = _FAILURES
    """The verdicts that it can explain."""
    stops_the_launch: bool = False
    """Before the first step, it means that the job never formed."""
    is_local: bool = False
    """NCCL reports it, but it comes from the rank's own host and not from a peer or the fabric."""


CAUSES = (
    Cause(
        "bad_flag",
        r"error: (?:unrecognized arguments|the following arguments are required|argument \S+:|ambiguous option)"
        r"|not used by the HfArgumentParser|Could not override '|No such option|Unknown command line flag",
        "Correct the argument that the message names: this version of the program does not take it, or needs another. "
        "In a batch script, look for an empty variable, or a space after a line's closing backslash.",
        "https://docs.python.org/3/library/argparse.html#invalid-arguments",
        stops_the_launch=True,
    ),
    Cause(
        "no_program",
        r"can't open file|execve\(\):|exit code 127|python[\d.]*: No module named",
        "The command or script was not found. Check its path, the working folder and the environment on every node, "
        "and that the container mounts them.",
        "https://www.gnu.org/software/bash/manual/html_node/Exit-Status.html",
        stops_the_launch=True,
    ),
    Cause(
        "no_resources",
        r"Unable to (?:create step|allocate resources)|not enough slots|does not match the number of (?:tasks|nodes)",
        "The launch asks for other nodes, tasks or GPUs than the allocation has. Make the two agree.",
        _SBATCH,
        stops_the_launch=True,
    ),
    Cause(
        "port_in_use",
        r"EADDRINUSE|[Aa]ddress already in use|server socket has failed to listen",
        "The rendezvous port is taken, by another job or by what is left of an earlier run. End that, or choose "
        "another port (MASTER_PORT, --master-port). Start one launcher on each node, not one for each GPU.",
        _TORCH + "elastic/run.html",
        stops_the_launch=True,
    ),
    Cause(
        "no_rank_variables",
        r"environment variable \w+ expected, but not set|KeyError: '(?:LOCAL_RANK|RANK|WORLD_SIZE)'",
        "The program expects a launcher's variables. Start it with torchrun, or set RANK, LOCAL_RANK, WORLD_SIZE, "
        "MASTER_ADDR and MASTER_PORT.",
        _TORCH + "distributed.html#environment-variable-initialization",
        stops_the_launch=True,
    ),
    Cause(
        "shared_gpu",
        r"Duplicate GPU detected",
        "Two ranks use one GPU. Call torch.cuda.set_device(local_rank) before the first collective, and start no more "
        "ranks on a node than CUDA_VISIBLE_DEVICES shows.",
        "https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/usage/communicators.html",
        stops_the_launch=True,
        is_local=True,
    ),
    Cause(
        "nccl_shared_memory",
        r"while (?:creating|attaching to) shared memory segment|failed to extend /dev/shm|posix_fallocate failed",
        "/dev/shm is too small for NCCL. Start the container with --shm-size=8g or --ipc=host; on Kubernetes, mount an "
        "emptyDir with medium: Memory there.",
        _NCCL,
        stops_the_launch=True,
        is_local=True,
    ),
    Cause(
        "no_interface",
        r"Bootstrap ?: no socket interface found|Unable to find (?:address for|interface)",
        "The network interface does not exist on that node. Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to one that "
        "`ip addr` lists on every node.",
        _NCCL,
        stops_the_launch=True,
        is_local=True,
    ),
    Cause(
        "nccl_misused",
        r"ncclInvalidUsage|NCCL [Ee]rror.{0,200}invalid usage",
        "The usual misuse of NCCL is two ranks on one GPU: call torch.cuda.set_device(local_rank) before the first "
        "collective. NCCL_DEBUG=WARN prints what it refused.",
        _NCCL,
        kinds=(Kind.NETWORK_OR_NCCL,),
    ),
    Cause(
        "unreachable_store",
        r"(?:trying to connect to|failed to connect to any network address of) \((?P<host>[^,]+), (?P<port>\d+)\)",
        "Nothing answered at {host}, port {port}. Check that this is the first node's address as the others see it, "
        "that the job started there, and that no firewall blocks the port.",
        _TORCH + "elastic/rendezvous.html",
        kinds=(Kind.LAUNCH_FAILURE,),
    ),
    Cause(
        "worker_shared_memory",
        r"insufficient shared memory|out of shared memory|signal: Bus error|unable to write to file </torch_|SIGBUS"
        r"|unable to allocate shared memory",
        "/dev/shm is probably too small for the data workers' batches. Raise it (--shm-size, --ipc=host), or lower "
        "num_workers. A mapped file that was changed or became unreachable also gives a bus error.",
        "https://github.com/pytorch/pytorch#docker-image",
    ),
    Cause(
        "host_memory",
        r"SIGKILL|signal: Killed|\bKilled\b|oom[-_]kill|Out Of Memory$|running low on memory|\bMemoryError|bad_alloc"
        r"|can(?:'t|not) allocate memory|Cannot allocate memory|memory limit|TERM_MEMLIMIT|died with no Python error",
        "The usual cause is that the node ran out of host memory: see dmesg or sacct. Ask for more (--mem), or use "
        "less: fewer data workers, less offloading, and no full copy of the data or the checkpoint in each rank.",
        "https://docs.kernel.org/admin-guide/mm/concepts.html#oom-killer",
    ),
    Cause(
        "nccl_gpu_memory",
        r"Cuda failure.{0,8}'out of memory'|Failed to CUDA calloc",
        "NCCL found no free GPU memory for its buffers, which lie outside torch's cache. Leave it room: use a smaller "
        "batch or memory fraction, and look for other processes on that GPU with nvidia-smi.",
        _NCCL,
        is_local=True,
    ),
    Cause(
        "gpu_memory",
        r"(?:CUDA|HIP|[Ee]rror:) out of memory|OutOfMemoryError|_STATUS_ALLOC_FAILED|Free memory on device"
        r"|No available memory for the cache",
        "The GPU ran out of memory. Lower the batch size for each GPU and accumulate gradients, shorten the sequences, "
        "recompute activations, or shard the model further. Check with nvidia-smi that nothing else uses that GPU.",
        _TORCH + "notes/cuda.html#memory-management",
    ),
    Cause(
        "gpu_hardware",
        r"ECC error|uncorrectable NVLink|fallen off the bus|GPU is lost"
        r"|Xid.{0,40}: (?:48|6[234]|7[49]|9[45]|119|120)\b",
        "This is a hardware fault, with no code to fix. Resume without that node (sbatch --exclude), and give its "
        "operators the Xid lines of dmesg and the output of `nvidia-smi -q`.",
        "https://docs.nvidia.com/deploy/xid-errors/",
    ),
    Cause(
        "bad_kernel",
        r"device-side assert|illegal memory access|misaligned address|Xid.{0,40}: (?:13|31|43)\b",
        "A kernel failed, usually on an index out of range, such as a label or a token id. The traceback shows only "
        "where that was noticed: repeat the batch on one GPU, or on the CPU. If it follows one GPU, suspect that GPU.",
        _TORCH + "notes/cuda.html#asynchronous-execution",
    ),
    Cause(
        "too_few_gpus",
        r"invalid device ordinal|[Nn]o CUDA GPUs are available|no GPUs found|But your machine only has",
        "At start-up, this means more ranks than visible GPUs. Compare the ranks on each node with the GPUs that the "
        "job was given, and with CUDA_VISIBLE_DEVICES.",
        _TORCH + "elastic/run.html",
    ),
    Cause(
        "wrong_build",
        r"no kernel image is available|kernel image is invalid|driver on your system is too old|undefined symbol"
        r"|driver version is insufficient",
        "A compiled package does not fit this GPU, driver or torch. Install builds that were made for them.",
        "https://docs.nvidia.com/deploy/cuda-compatibility/",
    ),
    Cause(
        "full_disk",
        r"No space left on device|[Qq]uota exceeded|PytorchStreamWriter failed writing|unexpected pos \d+ vs",
        "A write failed, most likely because the disk or the quota has no space left. Free some, or keep fewer "
        "checkpoints. A checkpoint that was being written is broken: delete it, and resume from the one before.",
        "https://github.com/pytorch/pytorch/blob/main/caffe2/serialize/inline_container.cc",
    ),
    Cause(
        "broken_checkpoint",
        r"PytorchStreamReader failed|while deserializing header|pickle data was truncated",
        "The checkpoint is cut short, as after a full disk or a kill during the save. Check the free space, and resume "
        "from the checkpoint before it, or fetch the file again.",
        "https://github.com/pytorch/pytorch/blob/main/caffe2/serialize/inline_container.cc",
    ),
    Cause(
        "data_ran_out",
        r"\bStopIteration\b|no samples left to consume",
        "The data ran out before the last step. Train for fewer steps, add data, or start the loader again at its end. "
        "After a resume, check the count of consumed samples.",
        _TORCH + "data.html",
    ),
    Cause(
        "cache_not_shared",
        r"(?:FileNotFoundError|No such file).{0,300}(?:index[-_]?(?:cache|map)|_(?:idx|index)\.npy|cache-\w+\.arrow)",
        "Rank 0 builds this cache and the others only read it, so every node must see it. Put it on a file system that "
        "all nodes share, or build it on each node beforehand.",
        "https://github.com/NVIDIA/Megatron-LM/blob/main/megatron/core/datasets/readme.md",
    ),
    Cause(
        "missing_package",
        r"ModuleNotFoundError|ImportError",
        "A package is missing, or has another version than the code expects. Check that the job activates the right "
        "environment on every node.",
        "https://docs.python.org/3/library/exceptions.html#ImportError",
    ),
    Cause(
        "unused_parameters",
        r"Expected to have finished reduction|parameters that were not used in producing",
        "Some parameters got no gradient. Freeze or remove them, or give DDP find_unused_parameters=True.",
        _TORCH + "generated/torch.nn.parallel.DistributedDataParallel.html",
    ),
    Cause(
        "slow_preprocessing",
        r"\d/\d+ \[\d|examples \[\d",
        "Preprocessing on one rank outlasts the timeout of the barrier at which the others wait. Do it beforehand in a "
        "job of its own and load the result, or raise the process group's timeout.",
        "https://huggingface.co/docs/datasets/process",
        kinds=(Kind.DATASET_INDEX_BUILD,),
    ),
    Cause(
        "time_limit",
        r"TIME LIMIT|walltime|TERM_RUNLIMIT",
        "Resume from the last checkpoint. Ask for a longer time limit, or save before it and requeue "
        "(sbatch --signal, --requeue).",
        _SBATCH,
        kinds=(Kind.ENDED_BY_SCHEDULER,),
    ),
    Cause(
        "silent_until_the_limit",
        r"^The job .{0,80}ended by its time limit",
        "A longer time limit will not help a job that hangs. Run it with `unstall run`, which reports a stall as it "
        "happens, with every rank's stack.",
        _SBATCH,
        kinds=(Kind.INSUFFICIENT_EVIDENCE,),
    ),
    Cause(
        "hangup",
        r"SIGHUP|Received 1 death signal|got signal: 1$",
        "SIGHUP comes when the terminal closes, and nohup does not shield torchrun from it. Start the job in tmux or "
        "with setsid, and resume from the last checkpoint.",
        "https://github.com/pytorch/pytorch/blob/main/torch/distributed/elastic/multiprocessing/api.py",
        kinds=(Kind.ENDED_BY_SCHEDULER,),
    ),
    Cause(
        "lost_node",
        r"Node failure on (?P<node>[\w.,\[\]-]+)",
        "Resume from the last checkpoint without {node} (sbatch --exclude={node}), and tell the cluster's operators.",
        _SBATCH,
        kinds=(Kind.NODE_FAILURE,),
    ),
)

LOCAL_TO_NCCL = "|".join(cause.signs for cause in CAUSES if cause.is_local)


def cause_in(texts: Iterable[str], kind: Kind) -> Cause | None:
    """Return the cause that the first telling text shows, with its advice filled in."""
    for text in texts:
        for cause in CAUSES:
            match = re.search(cause.signs, text) if kind in cause.kinds else None
            if match:
                return cause._replace(advice=cause.advice.format_map(match.groupdict()))
    return None
