"""Estimate how fast the launcher's configs approach 2^31 sends on their busiest InfiniBand connections.

Nothing is measured. The sizes follow NCCL 2.18.3's src/enqueue.cc and src/proxy.cc at their defaults, and the step time
is 6 x parameters x tokens at an assumed speed. Arguments are passed on as Hydra overrides.
"""

import math
import sys
from pathlib import Path
from typing import Any

from ib_connection import LIMIT
from unstall.doctor import job_config

CONFIGS = Path(__file__).resolve().parents[1] / "conf"
FLOPS_A_GPU = 150e12
VOCABULARY = 50_304
MIB = 1 << 20
# Each channel has its own connection. Two is the fewest that NCCL sets up, and so the most sends on each.
CHANNELS = 2
RING_CHUNK_BYTES, SENDS_A_RING_CHUNK = 2 * MIB, 2  # the Simple protocol, which large buckets use
PEER_CHUNK_BYTES = 128 << 10


def parameters(model: dict[str, Any]) -> int:
    hidden = model["hidden_size"]
    return 12 * model["num_layers"] * hidden**2 + VOCABULARY * hidden


def ring_sends(size: float, ranks: int) -> int:
    """For one reduce-scatter or all-gather of `size` bytes."""
    return (ranks - 1) * math.ceil(size / (CHANNELS * ranks * RING_CHUNK_BYTES)) * SENDS_A_RING_CHUNK


def row(name: str, overrides: list[str]) -> str:
    config = job_config.read(CONFIGS / f"{name}.yaml", overrides)
    model, trainer = config["model"], config["trainer"]
    tensor, pipeline = model["tensor_model_parallel_size"], model["pipeline_model_parallel_size"]
    gpus = trainer["num_nodes"] * trainer["devices"]
    replicas = gpus // (tensor * pipeline)

    # Distributed Adam reduces each bucket in fp32, and gathers it again in bf16.
    bucket = model["optim"]["bucket_cap_mb"] * MIB
    buckets = math.ceil(4 * parameters(model) / (tensor * pipeline) / bucket)
    data = buckets * (ring_sends(bucket, replicas) + ring_sends(bucket / 2, replicas))

    activation = 2 * model["encoder_seq_length"] * model["micro_batch_size"] * model["hidden_size"]
    activation /= tensor if model["sequence_parallel"] else 1
    messages = model["global_batch_size"] // (replicas * model["micro_batch_size"])
    messages *= model["virtual_pipeline_model_parallel_size"] or 1
    piped = messages * math.ceil(activation / CHANNELS / PEER_CHUNK_BYTES) if pipeline > 1 else 0

    seconds = 6 * parameters(model) * model["global_batch_size"] * model["encoder_seq_length"] / (gpus * FLOPS_A_GPU)
    steps = LIMIT / max(data, piped, 1)
    reach = f"{steps:,.0f} | {trainer['max_steps']:,} | {steps * seconds / 86_400:.1f}"
    return f"| `{name}` | {data:,} | {piped:,} | {seconds:.2f} | {reach} |"


def main() -> None:
    print("| Config | Data-parallel | Pipeline | Step (s) | Steps to the limit | `max_steps` | Days to the limit |")
    print("|---|---|---|---|---|---|---|")
    for size in ("126m", "5b", "20b", "175b"):
        print(row(f"gpt3_{size}", sys.argv[1:]))


if __name__ == "__main__":
    main()
