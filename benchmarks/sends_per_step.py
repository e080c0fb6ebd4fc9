"""Estimate how fast the launcher's configs approach 2^31 sends on their busiest InfiniBand connections.

Nothing is measured. The sizes follow NCCL 2.18.3's src/enqueue.cc and src/proxy.cc at their defaults, and the step time
is that of 6 x parameters x tokens operations and of the buckets' bytes, at assumed speeds.
Arguments are passed on as Hydra overrides.
"""

import math
from pathlib import Path
from typing import Any

import click

from ib_connection import LIMIT
from unstall.doctor import job_config

CONFIGS = Path(__file__).resolve().parents[1] / "conf"
# One guess at the reporter's job: about 7B parameters, at TP=4 with no pipeline.
SCALED_DOWN = [
    *("model.num_layers=32", "model.hidden_size=4096", "model.num_attention_heads=32"),
    *("model.pipeline_model_parallel_size=1", "model.virtual_pipeline_model_parallel_size=null"),
]
VOCABULARY = 50_304
MIB = 1 << 20
# Each channel has its own connection. Two is the fewest that NCCL sets up, and so the most sends on each.
CHANNELS = 2
RING_CHUNK_BYTES, SENDS_A_RING_CHUNK = 2 * MIB, 2  # the Simple protocol, which large buckets use
PEER_CHUNK_BYTES = 128 << 10


def bucket_count(model: dict[str, Any]) -> int:
    """On a rank of the first pipeline stage, which has the embedding.

    NeMo starts a new bucket for each layer, or each virtual stage, and for the rest. apex sends a part-empty one whole.
    """
    hidden, tensor = model["hidden_size"], model["tensor_model_parallel_size"]
    layers = model["num_layers"] // model["pipeline_model_parallel_size"]
    groups = model["virtual_pipeline_model_parallel_size"] or layers
    in_a_group = 12 * hidden**2 * layers / groups / tensor
    the_rest = VOCABULARY * hidden / tensor + model["encoder_seq_length"] * hidden
    in_a_bucket = model["optim"]["bucket_cap_mb"] * MIB / 4
    return groups * math.ceil(in_a_group / in_a_bucket) + math.ceil(the_rest / in_a_bucket)


def parameters(model: dict[str, Any]) -> int:
    hidden = model["hidden_size"]
    return 12 * model["num_layers"] * hidden**2 + VOCABULARY * hidden


def ring_sends(size: float, ranks: int) -> int:
    """For one reduce-scatter or all-gather of `size` bytes."""
    return (ranks - 1) * math.ceil(size / (CHANNELS * ranks * RING_CHUNK_BYTES)) * SENDS_A_RING_CHUNK


def row(name: str, overrides: list[str], tflops: float, gbits: float) -> str:
    config = job_config.read(CONFIGS / f"{name}.yaml", overrides)
    model, trainer = config["model"], config["trainer"]
    tensor, pipeline = model["tensor_model_parallel_size"], model["pipeline_model_parallel_size"]
    gpus = trainer["num_nodes"] * trainer["devices"]
    replicas = gpus // (tensor * pipeline)

    # Distributed Adam reduces each bucket in fp32, and gathers it again in bf16.
    bucket = model["optim"]["bucket_cap_mb"] * MIB
    data = bucket_count(model) * (ring_sends(bucket, replicas) + ring_sends(bucket / 2, replicas))

    activation = 2 * model["encoder_seq_length"] * model["micro_batch_size"] * model["hidden_size"]
    activation /= tensor if model["sequence_parallel"] else 1
    messages = model["global_batch_size"] // (replicas * model["micro_batch_size"])
    messages *= model["virtual_pipeline_model_parallel_size"] or 1
    piped = messages * math.ceil(activation / CHANNELS / PEER_CHUNK_BYTES) if pipeline > 1 else 0

    tokens = model["global_batch_size"] * model["encoder_seq_length"]
    computing = 6 * parameters(model) * tokens / (gpus * tflops * 1e12)
    sending = bucket_count(model) * (bucket + bucket / 2) * (replicas - 1) / replicas / (gbits * 1e9 / 8)
    seconds = max(computing, sending) if model["optim"]["overlap_grad_sync"] else computing + sending
    steps = LIMIT / max(data, piped, 1)
    reach = f"{steps:,.0f} | {trainer['max_steps']:,} | {steps * seconds / 86_400:.1f}"
    return f"{data:,} | {piped:,} | {seconds:.2f} | {reach}"


@click.command(help=__doc__)
@click.argument("overrides", nargs=-1)
@click.option(
    "--tflops", type=click.FloatRange(1), default=150, show_default=True, help="Of one GPU; 150 is an A100's."
)
@click.option("--gbits", type=click.FloatRange(1), default=200, show_default=True, help="Of one GPU's network link.")
def main(overrides: tuple[str, ...], tflops: float, gbits: float) -> None:
    print("| Job | Data-parallel | Pipeline | Step (s) | Steps to the limit | `max_steps` | Days to the limit |")
    print("|---|---|---|---|---|---|---|")
    for name in (f"gpt3_{size}" for size in ("126m", "5b", "20b", "175b")):
        print(f"| `{name}` | {row(name, list(overrides), tflops, gbits)} |")
    for nodes in (32, 64, 128):
        scaled = [*SCALED_DOWN, f"trainer.num_nodes={nodes}", *overrides]
        print(f"| Scaled down, {nodes} nodes | {row('bug_report', scaled, tflops, gbits)} |")


if __name__ == "__main__":
    main()
