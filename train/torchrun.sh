#!/bin/bash
# On each node: NODES=2 NODE_RANK=0 MASTER_ADDR=HOST GPUS=8 MAX_RESTARTS=20 train/torchrun.sh --config-name gpt3_20b ...
set -euo pipefail
: "${NODES:=1}" "${NODE_RANK:=0}" "${GPUS:=8}" "${MASTER_ADDR:=127.0.0.1}" "${MASTER_PORT:=29500}" "${MAX_RESTARTS:=0}"
here=$(cd "$(dirname "$0")" && pwd)

export CUDA_DEVICE_MAX_CONNECTIONS=1  # Megatron's tensor parallelism relies on launch order
# Your own values win, also from NCCL's files.
default() { grep -qs "^$1=" "${NCCL_CONF_FILE:-${HOME-}/.nccl.conf}" /etc/nccl.conf || export "$1=${!1-$2}"; }
default NCCL_DEBUG WARN  # so that a link error reaches the log
# These two save GPU memory, and NeMo's launcher sets them for the same configs.
default NCCL_NVLS_ENABLE 0
default TORCH_NCCL_AVOID_RECORD_STREAMS 1

if ((MAX_RESTARTS > 0)); then
    # With fixed ranks, each node counts its own restarts, and nodes whose counts differ never meet again. The c10d
    # rendezvous restarts them together. Node 0 hosts it, and it numbers the nodes by host name.
    meeting=(--rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR:$MASTER_PORT" --rdzv-conf "is_host=$((NODE_RANK == 0))")
    ((NODES > 1)) || meeting+=(--local-addr "$MASTER_ADDR")  # its host name need not resolve
    # Recent torch otherwise keeps one store for all attempts, in which a restarted rank can find the last one's keys.
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
else
    meeting=(--node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT")
fi

export PYTHONPATH="${here%/*}/patches${PYTHONPATH:+:$PYTHONPATH}"
unstall=(unstall)
command -v unstall >/dev/null || unstall=(python -m unstall)  # a bare checkout needs no install

# --wait keeps a container alive until the last attempt has its verdict.
# cluster_type=BCP makes Lightning follow torchrun even inside a Slurm allocation.
exec "${unstall[@]}" run --wait -- \
    torchrun --nnodes "$NODES" --nproc-per-node "$GPUS" --max-restarts "$MAX_RESTARTS" "${meeting[@]}" \
    "$here/megatron_gpt_pretraining.py" "$@" trainer.num_nodes="$NODES" trainer.devices="$GPUS" ++cluster_type=BCP
