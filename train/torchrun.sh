#!/bin/bash
# On each node: NODES=2 NODE_RANK=0 MASTER_ADDR=HOST GPUS=8 train/torchrun.sh --config-name gpt3_20b ...
set -euo pipefail
: "${NODES:=1}" "${NODE_RANK:=0}" "${GPUS:=8}" "${MASTER_ADDR:=127.0.0.1}" "${MASTER_PORT:=29500}"

export CUDA_DEVICE_MAX_CONNECTIONS=1  # Megatron's tensor parallelism relies on launch order

# cluster_type=BCP makes Lightning follow torchrun even inside a Slurm allocation.
exec torchrun --nnodes "$NODES" --node-rank "$NODE_RANK" --nproc-per-node "$GPUS" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" \
    "$(dirname "$0")/megatron_gpt_pretraining.py" "$@" \
    trainer.num_nodes="$NODES" trainer.devices="$GPUS" ++cluster_type=BCP
