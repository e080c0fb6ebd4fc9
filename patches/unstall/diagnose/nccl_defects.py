"""Defects of released NCCL versions that hang a job or corrupt its data, from NCCL's history and release notes."""

from typing import NamedTuple

Version = tuple[int, ...]


class Defect(NamedTuple):
    first: str  # "" where the first affected version is not established
    fixed: str
    effect: str

    def describe(self) -> str:
        return f"{self.effect} ({f'from {self.first}, ' if self.first else ''}fixed in {self.fixed})"


SEND_COUNTER = Defect(
    "2.12.7", "2.18.5", "InfiniBand and RoCE stop sending, with no error, after 2^31 sends on one connection"
)
LAUNCH_BLOCKING = Defect("2.13.4", "2.17.1", "CUDA_LAUNCH_BLOCKING=1 hangs any job that uses the network")
DEFECTS = (
    SEND_COUNTER,
    LAUNCH_BLOCKING,
    Defect("2.18.1", "2.19.1", "a network error is never reported, so it becomes a silent hang"),
    Defect("2.28.9", "2.29.3", "on aarch64, proxy slots leak until a rank spins for ever"),
    Defect("2.29.7", "2.30.7", "a PXN connection made at run time hangs"),
    Defect("2.16.5", "2.26.2", "ncclCommAbort can hang, so a timeout does not end the job; partly fixed in 2.19.1"),
    Defect("2.18.1", "2.18.3", "Tree with LL128 corrupts data with one NIC a GPU; NCCL_PROTO=^LL128 avoids it"),
    Defect("2.18.1", "2.18.3", "CollNet hangs with bf16 and fewer NICs than GPUs"),
    Defect("2.18.0", "2.18.6", "a race in connection setup raises an error"),
    Defect("2.19.1", "2.19.3", "a race in connection setup raises an error"),
    Defect("2.13.4", "2.21.5", "several communicators in one group call may not all be launched"),
    Defect("2.12.7", "2.18.1", "irregular send and receive patterns hang across nodes"),
    Defect("2.13.4", "2.22.3", "CUDA-graph capture upsets a work counter, which may hang"),
    Defect("2.12.7", "2.28.9", "a race with the proxy thread hangs at large scale, probably not on x86"),
    Defect("2.18.1", "2.26.2", "grouped split communicators that share resources hang"),
    Defect("2.27.3", "2.31.2", "the opt-in symmetric-memory kernels corrupt data"),
    Defect("2.10.3", "2.12.7", "data is corrupted when an NVLink is down"),
    Defect("", "2.8.3", "LL128 hangs after 2^31 steps"),
    Defect("", "2.12.12", "cube-mesh topologies hang"),
    Defect("", "2.15.5", "threaded start-up, graph captures and LL128 on two H100s hang; unaligned LL128 corrupts"),
    Defect("", "2.20.3", "all-to-all connection setup hangs"),
    Defect("", "2.21.5", "start-up hangs when crossNic differs among ranks, or messages are reordered"),
    Defect("", "2.24.3", "a non-blocking send or receive reports success too early"),
    Defect("", "2.26.2", "mixed CPU or GPU types pick different algorithms"),
    Defect("", "2.26.2", "an error from a network plugin becomes a hang"),
    Defect("", "2.27.3", "all-to-all over multi-node NVLink hangs above 80 ranks; ncclCommSplit corrupts host memory"),
    Defect("", "2.29.2", "GB200 and GB300 hang with CX8 and GPUDirect off"),
    Defect("", "2.31.2", "PXN start-up races with teardown"),
)
# What PyPI's Linux wheels of torch bring. Containers bring their own.
_WHEELS = {"2.0": "2.14.3", "2.1": "2.18.1", "2.2": "2.19.3", "2.3": "2.20.5", "2.4": "2.20.5", "2.5": "2.21.5"}
_WHEELS |= {"2.6": "2.21.5", "2.7": "2.26.2", "2.8": "2.27.3", "2.9": "2.27.5", "2.10": "2.27.5", "2.11": "2.28.9"}
_WHEELS |= {"2.12": "2.29.7", "2.13": "2.29.7", "2.14": "2.30.7", "2.15": "2.30.7", "2.16": "2.32.3"}


def parse(version: str) -> Version:
    return tuple(int(part) for part in version.split(".") if part.isdecimal())


def version_in(settings: dict[str, str]) -> str | None:
    """The version that NCCL printed, or else the one in the wheel of the torch version that was printed."""
    return settings.get("nccl") or _WHEELS.get(".".join(settings.get("torch", "").split(".")[:2]))


def affects(defect: Defect, version: str) -> bool:
    return parse(defect.first) <= parse(version) < parse(defect.fixed)
