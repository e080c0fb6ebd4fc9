#!/bin/bash
# On each node: NODES=2 NODE_RANK=0 MASTER_ADDR=HOST GPUS=8 MAX_RESTARTS=20 train/torchrun.sh --config-name gpt3_20b ...
set -euo pipefail
: "${NODES:=1}" "${NODE_RANK:=0}" "${GPUS:=8}" "${MASTER_ADDR:=127.0.0.1}" "${MASTER_PORT:=29500}" "${MAX_RESTARTS:=0}"

export CUDA_DEVICE_MAX_CONNECTIONS=1  # Megatron's tensor parallelism relies on launch order
# So that a link error reaches the log. Your own level wins, also from NCCL's files.
grep -qs '^NCCL_DEBUG=' "${NCCL_CONF_FILE:-${HOME-}/.nccl.conf}" /etc/nccl.conf || export NCCL_DEBUG="${NCCL_DEBUG-WARN}"

# With fixed ranks, each node counts its own restarts, and nodes whose counts differ never meet again. The c10d
# rendezvous restarts them together. Node 0 hosts it, and it numbers the nodes by host name.
if ((NODES > 1 && MAX_RESTARTS > 0)); then
    meeting=(--rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR:$MASTER_PORT" --rdzv-conf "is_host=$((NODE_RANK == 0))")
else
    meeting=(--node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT")
fi

# cluster_type=BCP makes Lightning follow torchrun even inside a Slurm allocation.
exec torchrun --nnodes "$NODES" --nproc-per-node "$GPUS" --max-restarts "$MAX_RESTARTS" "${meeting[@]}" \
    "$(dirname "$0")/megatron_gpt_pretraining.py" "$@" \
    trainer.num_nodes="$NODES" trainer.devices="$GPUS" ++cluster_type=BCP
