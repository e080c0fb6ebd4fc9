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
    may_come_later: bool = False
    """It stops the launch only if the ranks have not met."""
    is_local: bool = False
    """NCCL reports it, but it comes from the rank's own host and not from a peer or the fabric."""


CAUSES = (
    Cause(
        "bad_flag",
        r"error: (?:unrecognized arguments|the following arguments are required|argument \S+:|ambiguous option)"
        r"|not used by the HfArgumentParser|Could not override '|No such option|Unknown command line flag"
        r"|In '\S+': Could not find '",
        "Correct the argument that the message names: this version of the program does not take it, or needs another. "
        "In a batch script, look for an empty variable, or a space after a line's closing backslash.",
        "https://docs.python.org/3/library/argparse.html#invalid-arguments",
        stops_the_launch=True,
    ),
    Cause(
        "no_program",
        r"can't open file|execve\(\):|exit code:? 127|python[\d.]*: (?:No module named|not found)|command not found",
        "The command or script was not found. Check its path, the working folder and the environment on every node, "
        "and that the container mounts them.",
        "https://www.gnu.org/software/bash/manual/html_node/Exit-Status.html",
        stops_the_launch=True,
    ),
    Cause(
        "no_resources",
        r"Unable to (?:create step|allocate resources)|not enough slots|does not match the number of (?:tasks|nodes)"
        r"|srun: fatal:|You set `(?:devices|num_nodes)=\d+` in Lightning|less than total desired GPUs",
        "The launch asks for other nodes, tasks or GPUs than the allocation has. Make the two agree.",
        _SBATCH,
        stops_the_launch=True,
    ),
    Cause(
        "tasks_not_started",
        r"Task launch for \S+ failed|error: pyxis:",
        "Slurm could not start the tasks or their container. Check the image and its mounts. If one node is named, "
        "submit again without it (sbatch --exclude).",
        "https://slurm.schedmd.com/troubleshoot.html",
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
        "no_network_plugin",
        r"Error: network \w+ not found",
        "NCCL_NET names a network that NCCL cannot load on that node. Unset it, or give the container the network's "
        "plugin and devices.",
        _NCCL,
        stops_the_launch=True,
        is_local=True,
    ),
    Cause(
        "locked_memory",
        r"Call to ibv_(?:reg_\w+|create_[cq]\w) failed",
        "InfiniBand could not pin memory on that host. Lift the limit on locked memory: `ulimit -l unlimited` in the "
        "job, or --ulimit memlock=-1 for the container.",
        _NCCL,
        stops_the_launch=True,
        is_local=True,
    ),
    Cause(
        "no_peer_access",
        r"Cuda failure.{0,8}'peer (?:access is not supported|mapping resources)",
        "These GPUs cannot reach each other's memory. Set NCCL_P2P_DISABLE=1, or use a later NCCL.",
        _NCCL,
        stops_the_launch=True,
        is_local=True,
    ),
    Cause(
        "driver_unfit_for_nccl",
        r"Cuda failure.{0,8}'CUDA driver version is insufficient|nvmlInit\w*\(\) failed",
        "NCCL cannot use this node's driver. Check that nvidia-smi runs there, and install the NCCL that was built "
        "for the CUDA version that it shows.",
        "https://docs.nvidia.com/deploy/cuda-compatibility/",
        stops_the_launch=True,
        is_local=True,
    ),
    Cause(
        "unreachable_peer",
        r"Connect to (?P<address>[\w.:%]+)<\d+>",
        "NCCL could not connect to {address}. If that node's ranks were alive, NCCL chose a network that the nodes do "
        "not share, or a firewall is in the way: set NCCL_SOCKET_IFNAME to the right interface on every node.",
        _NCCL,
        kinds=(Kind.NETWORK_OR_NCCL,),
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
        r"|can(?:'t|not) allocate memory|Cannot allocate memory|memory limit|TERM_MEMLIMIT|died with no Python error"
        r"|Actor(?:Died|Unavailable)Error|job killed: v?mem|(?:code|status)\W+137\b",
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
        "kv_cache",
        r"No available memory for the cache|larger than the (?:available KV cache|maximum number of tokens that can)",
        "The GPU has too little memory left for vLLM's KV cache. Lower max_model_len, raise gpu_memory_utilization, or "
        "spread the model over more GPUs.",
        "https://github.com/vllm-project/vllm/issues/19407",
    ),
    Cause(
        "gpu_memory",
        r"(?:CUDA|HIP|[Ee]rror:) out of memory|OutOfMemoryError|_STATUS_ALLOC_FAILED|Free memory on device"
        r"|OOM when allocating|RESOURCE_EXHAUSTED",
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
        r"device-side assert|illegal memory access|misaligned address|Xid.{0,40}: (?:13|31|43)\b"
        r"|\] Assertion `|unspecified launch failure|illegal instruction was|Memory access fault by GPU",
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
        stops_the_launch=True,
        may_come_later=True,
    ),
    Cause(
        "gpu_unavailable",
        r"busy or unavailable|system not yet initialized|CUDA (?:unknown error|driver initialization failed)"
        r"|Found no NVIDIA driver|Unexpected error from cudaGetDeviceCount",
        "CUDA could not open the GPU. Run nvidia-smi on that node: another process may hold the GPU in exclusive mode, "
        "or the driver may be down. If it recurs, exclude the node and tell its operators.",
        "https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html",
    ),
    Cause(
        "wrong_build",
        r"no kernel image is available|kernel image is invalid|driver on your system is too old|undefined symbol"
        r"|driver version is insufficient|(?:GLIBC|GLIBCXX|CXXABI)_[\d.]+' not found",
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
        r"PytorchStreamReader failed|while deserializing header"
        r"|(?:pickle data was truncated|Ran out of input) at \S*serialization",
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
        stops_the_launch=True,
        may_come_later=True,
    ),
    Cause(
        "unused_parameters",
        r"Expected to have finished reduction|parameters that were not used in producing",
        "Some parameters got no gradient. Freeze or remove them, or give DDP find_unused_parameters=True.",
        _TORCH + "generated/torch.nn.parallel.DistributedDataParallel.html",
    ),
    Cause(
        "models_differ",
        r"DDP expects same model across all ranks",
        "The ranks built different models. Look for a layer, or a frozen parameter, that depends on the rank or on its "
        "data.",
        _TORCH + "notes/ddp.html",
    ),
    Cause(
        "sizes_do_not_divide",
        r"(?:[Ss]ize|[Hh]eads|[Ll]ayers|^\w+Error: \d+|: \d+)\b.{0,60} (?:not|be) divisible by",
        "The sizes in the message must divide. Change the number of ranks, the parallel sizes or the batch size.",
        "https://github.com/NVIDIA/Megatron-LM/blob/main/megatron/core/parallel_state.py",
    ),
    Cause(
        "loss_diverged",
        r"found NaN in|[Ll]oss (?:is|became|was) (?:nan|NaN|inf)|NaN loss|loss scale already at minimum",
        "The loss or the gradients stopped being finite. Resume from an earlier checkpoint with a lower learning rate, "
        "or in bf16 in place of fp16, and check that batch. If it follows one GPU, suspect that GPU.",
        _TORCH + "amp.html#gradient-scaling",
    ),
    Cause(
        "checkpoint_does_not_fit",
        r"in loading state_dict|Missing key in checkpoint",
        "The checkpoint was saved from another model or config. Compare the keys and shapes that the message lists.",
        _TORCH + "generated/torch.nn.Module.html#torch.nn.Module.load_state_dict",
    ),
    Cause(
        "weights_only",
        r"Weights only load failed",
        "From torch 2.6, torch.load refuses a checkpoint that holds other objects than tensors. Allow their classes "
        "with torch.serialization.add_safe_globals, or pass weights_only=False if you trust the file.",
        _TORCH + "notes/serialization.html",
    ),
    Cause(
        "extension_not_built",
        r"Error building extension|CUDA_HOME (?:does not exist|environment variable is not set)|Ninja is required"
        r"|CUDAMismatchException",
        "An extension could not be compiled: the compiler's own error is further up. The nodes need ninja, and a CUDA "
        "toolkit (CUDA_HOME) of torch's version. Build it once before the launch.",
        _TORCH + "cpp_extension.html",
    ),
    Cause(
        "no_login",
        r"GatedRepoError|gated repo|40[13] Client Error|api_key not configured|No API key configured",
        "A service refused the job. Check the name that was asked for, and give the job its token (HF_TOKEN, "
        "WANDB_API_KEY) on every node.",
        "https://huggingface.co/docs/huggingface_hub/package_reference/environment_variables",
    ),
    Cause(
        "no_download",
        r"couldn't connect to 'http|HTTPS?ConnectionPool|LocalEntryNotFoundError|urlopen error|Couldn't reach",
        "A download failed, and compute nodes often have no internet. Fetch the files beforehand into a folder that "
        "all nodes share, and work offline (HF_HUB_OFFLINE=1).",
        "https://huggingface.co/docs/huggingface_hub/package_reference/environment_variables",
    ),
    Cause(
        "open_files",
        r"Too many open files|received 0 items of ancdata",
        "The process ran out of file descriptors. Raise `ulimit -n`, or use fewer data workers.",
        _TORCH + "multiprocessing.html#sharing-strategies",
    ),
    Cause(
        "storage_failed",
        r"Stale file handle|Errno 5\] Input/output error|transport endpoint shutdown|endpoint is not connected",
        "The file system failed on that node, or a file was replaced while it was open. Check the mount, and resume "
        "from the last checkpoint.",
        "https://man7.org/linux/man-pages/man3/errno.3.html",
    ),
    Cause(
        "wrong_path",
        r"FileNotFoundError|PermissionError|Read-only file system|HFValidationError",
        "A path is missing, or may not be used. Check it from the job's working folder on that node, and that the "
        "container mounts it. If an earlier step should have written it, look there.",
        "https://docs.python.org/3/library/exceptions.html#os-exceptions",
    ),
    Cause(
        "native_crash",
        r"SIGSEGV|Segmentation fault|Caught signal 11|(?:code|status)\W+139\b",
        "Native code crashed. PYTHONFAULTHANDLER=1 prints the Python line that called it. Suspect a compiled package "
        "that was built for another torch or CUDA, or the node if it recurs there.",
        "https://docs.python.org/3/library/faulthandler.html",
    ),
    Cause(
        "worker_died",
        r"DataLoader worker .{0,80}exited unexpectedly",
        "A data worker died, most often for lack of host memory or of /dev/shm. Use fewer workers. num_workers=0 shows "
        "any error of the dataset's own.",
        _TORCH + "data.html",
    ),
    Cause(
        "launcher_failed",
        r"the launcher raised",
        "No rank was started. Check the launcher's own arguments, its config, and the variables in them.",
        _TORCH + "elastic/run.html",
        stops_the_launch=True,
    ),
    Cause(
        "first_collective",
        r"WorkNCCL\(SeqNum=[12], ",
        "This is a first collective of its group, so these GPUs may never have reached each other. Run nccl-tests on "
        "them. Within a node, try NCCL_P2P_DISABLE=1, and check ACS and the IOMMU. Across nodes, check "
        "NCCL_SOCKET_IFNAME and the firewall. NCCL_DEBUG=INFO shows the path that NCCL chose.",
        _NCCL,
        kinds=(Kind.DEVICE_STALL_CAUSE_UNKNOWN, Kind.SEQUENCE_MISMATCH),
    ),
    Cause(
        "peer_went_first",
        r"Connection (?:closed|reset) by|remote process exited|ncclRemoteError|RendezvousConnectionError",
        "These processes lost a peer, which usually had failed first. Give the output of the other nodes too, and look "
        "in sacct and dmesg for a kill there.",
        _TORCH + "elastic/errors.html",
        kinds=(Kind.INSUFFICIENT_EVIDENCE,),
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
        "time_limit_with_no_step",
        r"^The job was ended by its time limit\. The input shows no training step",
        "Look at the job's other output. If it was moving, resume from the last checkpoint with a longer time limit. "
        "If it was not, more time will not help: run it with `unstall run`, which reports a stall as it happens.",
        _SBATCH,
        kinds=(Kind.ENDED_BY_SCHEDULER,),
    ),
    Cause(
        "time_limit",
        r"^The job was ended by its time limit",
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
        "left_behind",
        r"^The time limit came after",
        "If rank 0 needs the others, more time will not help: give every rank the same work, and end with a barrier. "
        "If it works alone, ask for a longer time limit.",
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
