"""The part of the evidence that comes from below the ranks: NCCL's warnings, and the nodes' ports and GPUs."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class LinkEnd:
    """Each field is empty where it is not known."""

    host: str = ""
    port: str = ""  # such as mlx5_3:1, or only the adapter
    address: str = ""


@dataclass(slots=True)
class LinkError:
    """A completion error, with both ends of the link as far as its text and the nodes' addresses give them."""

    status: int  # an ibv_wc_status
    near: LinkEnd
    far: LinkEnd
    # By group: the collectives that the rank had issued when it first saw the error.
    issued: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True)
class NcclWarning:
    rank: int
    text: str
    batches_since: int  # begun after the rank first saw it, and finished by the GPU
    link: LinkError | None = None


@dataclass(slots=True)
class Port:
    """One that has been active during the job."""

    name: str
    state: str
    is_down: bool
    rises: dict[str, int] = field(default_factory=dict)  # of its error counters during the job, at the least
    saturated: list[str] = field(default_factory=list)  # counters that are at their maximum, and count no more


@dataclass(slots=True)
class GpuFaults:
    """What the driver has reported about a rank's GPU during the job."""

    rank: int
    bus_id: str
    is_lost: bool = False
    xids: list[int] = field(default_factory=list)
    ecc_errors: dict[str, int] = field(default_factory=dict)  # "corrected" and "uncorrected"


@dataclass(slots=True)
class Machine:
    """One node. Only ports and GPUs with something to tell are listed."""

    host: str
    warnings: list[NcclWarning] = field(default_factory=list)
    active_ports: int = 0
    ports: list[Port] = field(default_factory=list)
    gpus: list[GpuFaults] = field(default_factory=list)
    stuck_sources: list[str] = field(default_factory=list)  # "InfiniBand" or "NVML", if a read has not returned
